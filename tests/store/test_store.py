import json
import pickle
import shutil
import struct
from pathlib import Path

import numpy as np
import pytest
import torch
import xxhash
from helpers import (
    article_lengths,
    articles_of,
    counting_articles,
    counting_store,
    files_of,
    flip,
    lists,
    posix_only,
    run,
)
from hypothesis import given

from fastai_lmfast import LMPreLoader, StoreError, TokenStore


def checksum(manifest):
    body = {key: value for key, value in manifest.items() if key != "checksum"}
    return xxhash.xxh3_64_hexdigest(json.dumps(body, sort_keys=True, separators=(",", ":")).encode())


def rewrite(folder, files=(), **fields):
    "Change a store as another writer might, following only the format's page."
    manifest = {**json.loads((folder / "manifest.json").read_text()), **fields}
    for name, data in dict(files).items():
        (folder / name).write_bytes(data)
        manifest["files"][name] = {"size": len(data), "xxh3": xxhash.xxh3_64_hexdigest(data)}
    (folder / "manifest.json").write_text(json.dumps({**manifest, "checksum": checksum(manifest)}))


@given(article_lengths)
def test_articles_come_back(lengths):
    store = counting_store(lengths)
    assert articles_of(store) == counting_articles(lengths)
    assert (store.lengths.tolist(), store.n_tokens) == (lengths, sum(lengths))
    store.verify()


def test_the_bytes_are_those_of_the_format_page():
    files = files_of(TokenStore.from_ids([[5, 6], [], [7]], "s").path)
    assert files["tokens.bin"] == b"\5\0\6\0\7\0"
    assert files["offsets.bin"] == struct.pack("<4q", 0, 2, 2, 3)
    keys = [xxhash.xxh3_64_intdigest(struct.pack(f"<{len(a)}q", *a)) for a in ([5, 6], [], [7])]
    assert files["keys.bin"] == struct.pack("<3Q", *keys)
    manifest = json.loads(files["manifest.json"])
    assert manifest["checksum"] == checksum(manifest)
    assert (manifest["version"], manifest["dtype"], manifest["n_ids"]) == (1, "uint16", 8)


@pytest.mark.parametrize(("largest", "width"), [(65535, 2), (65536, 4), (2**32 - 1, 4)])
def test_ids_at_the_edge_of_16_bits(largest, width):
    store = TokenStore.from_ids([np.ones(2**20 + 5, int), [65535, largest, 0]], "s")
    assert store[1].tolist() == [65535, largest, 0]
    assert Path("s/tokens.bin").stat().st_size == width * store.n_tokens
    assert lists(LMPreLoader(store[1:], 1, 2)) == [[[[65535, largest]], [[largest, 0]]]]
    store.verify()


def test_offsets_past_2_to_the_31():
    folder, far = TokenStore.from_ids([[9], [9]], "s").path, 2**31 + 5
    with open(folder / "tokens.bin", "wb") as file:  # sparse
        file.seek(2 * far)
        file.write(struct.pack("<4H", 1, 2, 3, 4))
    files = json.loads((folder / "manifest.json").read_text())["files"]
    files["tokens.bin"]["size"] = 2 * (far + 4)
    rewrite(folder, {"offsets.bin": struct.pack("<3q", 0, far, far + 4)}, n_tokens=far + 4)
    manifest = json.loads((folder / "manifest.json").read_text())
    manifest["files"]["tokens.bin"] = files["tokens.bin"]
    (folder / "manifest.json").write_text(json.dumps({**manifest, "checksum": checksum(manifest)}))
    store = TokenStore.open(folder)
    assert (store[1].tolist(), store.lengths.tolist()) == ([1, 2, 3, 4], [far, 4])
    assert lists(LMPreLoader(store[1:], 1, 3)) == [[[[1, 2, 3]], [[2, 3, 4]]]]
    assert LMPreLoader(store, 1, 8)[-1][1].tolist() == [[0, 0, 0, 0, 1, 2, 3, 4]]


@pytest.mark.parametrize(
    ("articles", "error", "message"),
    [
        ([[1], [2, -1]], ValueError, "-1 in article 1 is negative"),
        ([[1.5]], ValueError, "1.5 in article 0 is not a whole"),
        ([[float("nan")]], ValueError, "not a whole"),
        ([[], [3]], ValueError, "3 in article 1 is outside the vocabulary"),
        ([[2**70]], ValueError, "outside the vocabulary"),
        (["ab"], TypeError, "Article 0"),
        ([1, 2], TypeError, "Article 0"),
        ([[[1]]], TypeError, "flat"),
        ([[True]], TypeError, "whole numbers"),
    ],
)
def test_wrong_ids_are_refused_and_leave_nothing(articles, error, message):
    with pytest.raises(error, match=message):
        TokenStore.from_ids(articles, "out/s", vocab=["a", "b", "c"])
    assert list(Path("out").iterdir()) == []


def test_any_kind_of_sequence_will_do():
    def reusing_a_buffer():
        buffer = np.zeros(1, int)
        for buffer[0] in range(2):
            yield buffer

    articles = [torch.tensor([1]), np.array([2], np.uint8), (3.0,), range(4, 5), iter([5])]
    assert articles_of(TokenStore.from_ids(articles)) == [[1], [2], [3], [4], [5]]
    assert articles_of(TokenStore.from_ids(reusing_a_buffer())) == [[0], [1]]


@pytest.mark.parametrize("name", ["tokens.bin", "offsets.bin", "keys.bin", "preprocessor.json", "manifest.json"])
@pytest.mark.parametrize("harm", ["truncate", "remove"])
def test_a_missing_or_short_file_is_found_on_opening(name, harm):
    path = TokenStore.from_ids([[1, 0], [1]], "s", vocab=["a", "b"]).path / name
    data = path.read_bytes()
    path.unlink()
    if harm == "truncate":
        path.write_bytes(data[:-3])
    with pytest.raises(StoreError, match=name):
        TokenStore.open("s")


@pytest.mark.parametrize("name", ["manifest.json", "offsets.bin", "preprocessor.json"])
def test_no_flipped_bit_in_the_structure_gives_a_wrong_store(name):
    path = TokenStore.from_ids([[1, 0], [1]], "s", vocab=["a", "b"]).path / name
    for at in range(path.stat().st_size):
        flip(path, at)
        with pytest.raises(StoreError):
            TokenStore.open("s")
        flip(path, at)


@pytest.mark.parametrize("offsets", [(0, 3, 2, 3), (1, 2, 2, 3), (0, 2, 2, 9), (0, -1, 2, 3)])
def test_wrong_offsets_with_a_right_checksum_never_reach_the_kernel(offsets):
    rewrite(counting_store([2, 0, 1], "s").path, {"offsets.bin": struct.pack("<4q", *offsets)})
    with pytest.raises(StoreError, match="does not rise"):
        TokenStore.open("s")


def test_a_newer_version_asks_for_an_upgrade():
    rewrite(counting_store([3], "s").path, version=3)
    with pytest.raises(StoreError, match=r"version 3.*Upgrade"):
        TokenStore.open("s")


@pytest.mark.parametrize("name", ["tokens.bin", "keys.bin"])
def test_verify_finds_a_flipped_bit(name):
    flip(counting_store([5, 5], "s").path / name, 6)
    with pytest.raises(StoreError, match=name):
        TokenStore.open("s").verify()


def test_only_a_store_is_ever_replaced():
    old = counting_store([3], "s")
    new = TokenStore.from_ids([[7, 7]], "s")
    assert (articles_of(old), articles_of(new)) == ([[0, 1, 2]], [[7, 7]])
    Path("mine").mkdir()
    for path in Path("s/notes.txt"), Path("mine/manifest.json"), Path("file"):
        path.write_text("{}")
        with pytest.raises(StoreError, match="Choose another path"):
            TokenStore.from_ids([[1]], path.parts[0])
        assert path.read_text() == "{}"


def test_replacing_works_without_an_atomic_swap(monkeypatch):
    monkeypatch.setattr("fastai_lmfast.common.files._exchange", lambda a, b: False)
    counting_store([3], "out/s")
    assert articles_of(TokenStore.from_ids([[7]], "out/s")) == [[7]]
    assert [path.name for path in Path("out").iterdir()] == ["s"]


KILLED = """
    import os
    from fastai_lmfast import TokenStore
    TokenStore.from_ids((os.kill(os.getpid(), 9) if i == 5 else range(10**6) for i in range(9)), "out/s")
"""
DISK_FULL = """
    import resource
    from fastai_lmfast import StoreError, TokenStore
    resource.setrlimit(resource.RLIMIT_FSIZE, (10**5, 10**5))
    try:
        TokenStore.from_ids([range(10**6)], "out/s")
    except StoreError as e:
        print(e)
"""


@posix_only("resource limits")
def test_a_killed_or_failed_write_harms_nothing():
    before = files_of(counting_store([3], "out/s").path)
    run(KILLED, status=-9)
    assert "Free some space" in run(DISK_FULL)
    assert files_of("out/s") == before
    assert [path.name for path in Path("out").iterdir()] == ["s"]  # the second writer swept up after the first


def test_views():
    store = counting_store([1, 2, 3, 4])
    assert store.select([3, -4, 3]).select([2, 1]).indices.tolist() == [3, 0]
    assert store.select([True, False, False, True]).lengths.tolist() == [1, 4]
    assert (len(store.select([])), store[::-2].n_tokens) == (0, 6)
    assert np.shares_memory(store.select([2])[0], store[2])
    with pytest.raises(ValueError, match="no article 4"):
        store.select([4])
    with pytest.raises(TypeError, match="whole numbers"):
        store.select([0.5])


@pytest.mark.parametrize(("n", "pct", "seed"), [(10, 0.2, 0), (101, 0.33, 42), (5, 0, 1)])
def test_the_split_is_fastais_and_leaves_the_global_generator_alone(n, pct, seed):
    from fastai.data.transforms import RandomSplitter

    expected, state = RandomSplitter(pct, seed)(range(n)), torch.get_rng_state()
    assert [part.indices.tolist() for part in counting_store([1] * n).split(pct, seed)] == list(map(list, expected))
    assert torch.equal(state, torch.get_rng_state())


def test_a_view_pickles_as_its_recipe_and_never_meets_another_store():
    view = counting_store([2] * 20_000, "s").split(0.3, 5)[0].fraction(0.5)[10:]
    pickled = pickle.dumps(view)
    assert len(pickled) < 1000
    assert pickle.loads(pickled).indices.tolist() == view.indices.tolist()
    counting_store([3] * 20_000, "s")
    with pytest.raises(StoreError, match="rebuilt"):
        pickle.loads(pickled)
    shutil.rmtree("s")
    with pytest.raises(StoreError, match="every node shares"):
        pickle.loads(pickled)


def test_a_summary_keeps_text_as_text():
    store = TokenStore.from_ids([[1, 2, 0, 0]], vocab=["xxunk", "<script>", "\x1b[2J"])
    assert "&lt;script&gt; \\x1b[2J" in store._repr_html_()
    assert "50.00%" in store._repr_html_()
    assert store.plot_lengths().get_xlabel() == "tokens in an article"
