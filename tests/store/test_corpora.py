"""Shards, URLs, growing, mixing, and other tools' token files."""

import bz2
import gzip
import json
import lzma
import os
import pickle
import struct
import threading
import time
from collections import Counter
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import fsspec
import numpy as np
import pytest
from helpers import articles_of, flip, posix_only, random_store, sentences, zstd
from hypothesis import given, settings
from hypothesis import strategies as st

from fastai_lmfast import FastLMDataLoaders, LMFastError, SourceError, TokenStore, build_store, read_articles

PACKERS = {"": bytes, ".gz": gzip.compress, ".bz2": bz2.compress, ".xz": lzma.compress, ".zst": zstd.compress}


TEXTS = sentences(10)


def write_shards(folder):
    for i, (ending, pack) in enumerate(PACKERS.items()):
        lines = "".join(json.dumps({"text": text}) + "\n" for text in TEXTS[2 * i : 2 * i + 2])
        with fsspec.open(f"{folder}/{i}.jsonl{ending}", "wb", auto_mkdir=True) as file:
            file.write(pack(lines.encode()))


def test_shards_by_folder_glob_and_url(tmp_path):
    for folder in "shards", (memory := f"memory://{tmp_path.name}"):
        write_shards(folder)
    for source in "shards", "shards/*.jsonl*", f"file://{tmp_path}/shards", memory, f"{memory}/*":
        assert list(read_articles(source)) == TEXTS, source
    assert build_store(memory).identity == build_store("shards").identity


@pytest.fixture
def server(tmp_path):
    fetched = Counter()

    class Handler(SimpleHTTPRequestHandler):
        def log_message(self, *args):
            fetched[self.path] += self.command == "GET"

    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory=tmp_path)) as httpd:
        threading.Thread(target=httpd.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{httpd.server_port}", fetched
        httpd.shutdown()


def test_a_remote_file_is_fetched_once_a_build(server):
    pytest.importorskip("aiohttp")
    url, fetched = server
    write_shards("shards")
    assert len(build_store(f"{url}/shards/1.jsonl.gz?download=1")) == 2
    assert fetched == {"/shards/1.jsonl.gz?download=1": 1}
    assert list(read_articles(f"{url}/shards/*.jsonl*")) == TEXTS
    assert fetched["/shards/3.jsonl.xz"] == 1
    with pytest.raises(SourceError, match=r"Can't read .*gone.txt"):
        build_store(f"{url}/gone.txt")


@pytest.mark.parametrize("ending", [".gz", ".bz2", ".xz", ".zst"])
def test_every_codec_has_the_limit_on_growth(ending, monkeypatch):
    monkeypatch.setattr("fastai_lmfast.read.decoding.FREE_GROWTH", 10**6)
    Path("t.txt").write_bytes(PACKERS[ending](b"a\n" * 10**7))
    with pytest.raises(SourceError, match="unpacks to more than"):
        list(read_articles("t.txt"))


@posix_only("time of a file's last change")
def test_old_files_are_not_read_again_but_an_edit_is_noticed(monkeypatch):
    (path := Path("a.txt")).write_text("one two")
    later = time.time_ns() + 10**10
    monkeypatch.setattr(time, "time_ns", lambda: later)
    first, stat = build_store(path), path.stat()
    with monkeypatch.context() as patch:
        patch.delattr("fastai_lmfast.read.files.Files.open")
        assert build_store(path).path == first.path
    path.write_text("one six")
    os.utime(path, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    assert build_store(path).path != first.path


def test_from_files_numbers_validation_by_the_training_set():
    Path("train.txt").write_text("\n".join(sentences(50)))
    Path("valid.txt").write_text("zebra " * 2 + "cat\n" * 3 + "zebra dog zebra")
    dls = FastLMDataLoaders.from_files("train.txt", "valid.txt", articles="line", bs=2)
    assert dls.vocab == build_store("train.txt", articles="line").vocab
    assert dls.valid_ds.decode(dls.valid_ds[-1]) == ("xxbos xxunk dog xxunk",)


@given(st.lists(st.integers(0, 300), min_size=1, max_size=80), st.randoms(), st.integers(0, 9))
def test_a_stable_split_keeps_every_side(ids, rng, seed):
    def sides(ids):
        return [
            {int(a[0]) for a in side} for side in TokenStore.from_ids([i] for i in ids).split(0.3, seed, stable=True)
        ]

    grown = [*ids, *ids[:3], *range(280, 330)]
    rng.shuffle(grown)
    (train, valid), (more_train, more_valid) = sides(ids), sides(grown)
    assert (train <= more_train, valid <= more_valid, more_train & more_valid) == (True, True, set())
    assert train | valid == set(ids)


def test_a_stable_split_is_independent_of_fractions_and_pickles():
    store = TokenStore.from_ids([i] for i in range(20_000))
    valid = store.split(0.1, stable=True)[1]
    assert 1850 < len(valid) < 2150
    assert 150 < len(set(valid.indices) & set(store.fraction(0.1).indices)) < 250
    assert articles_of(pickle.loads(pickle.dumps(valid))) == articles_of(valid)
    assert (
        FastLMDataLoaders.from_store(store, valid_pct=0.1, stable_split=True).valid_ds.store.identity == valid.identity
    )


def test_a_random_split_keeps_repeats_together():
    for seed in range(10):
        train, valid = TokenStore.from_ids([[1], [2], [1], [1], [3], [4]]).split(0.5, seed)
        assert not set(train.article_keys) & set(valid.article_keys)


def test_concat_keeps_articles_keys_and_vocabulary():
    a, b = random_store(30), random_store(20, seed=1)
    both = TokenStore.concat([a, b.select([5, 6, 0]), a[:0]], "both")
    assert articles_of(both) == articles_of(a) + articles_of(b.select([5, 6, 0]))
    assert both.identity == TokenStore.from_ids(articles_of(both), vocab=a.vocab).identity


@given(st.floats(0.05, 0.95), st.sampled_from([None, 500, 30_000]))
def test_a_mixtures_shares_are_right_to_one_article(share, n_tokens):
    rng = np.random.default_rng(0)
    stores = [
        TokenStore.from_ids([[i] * n for n in rng.integers(1, 20, size)], vocab=["a", "b"])
        for i, size in enumerate([30, 900])
    ]
    counts = np.bincount(np.concatenate(list(TokenStore.mix(stores, [share, 1 - share], n_tokens=n_tokens))))
    total = n_tokens or min(stores[0].n_tokens / share, stores[1].n_tokens / (1 - share))
    assert all(-1e-6 < count - total * weight < 20 for count, weight in zip(counts, [share, 1 - share], strict=True))


def test_wrong_joins_leave_nothing():
    a, other, damaged = random_store(5), TokenStore.from_ids([[0]], vocab=["x"]), random_store(5, "damaged", seed=1)
    flip("damaged/tokens.bin", 0)
    for stores, weights, message in [
        ([a, other], [1, 1], "different vocabularies"),
        ([], [], "at least one"),
        ([a, a[:0]], [1, 1], "without tokens"),
        ([a, damaged], [1, 1], "checksum"),
        *(([a, a], weights, "weights must be 2 numbers") for weights in ([1], [0, 0], [-1, 2], [np.nan, 1], "ab", 0.5)),
    ]:
        with pytest.raises((ValueError, LMFastError), match=message):
            TokenStore.mix(stores, weights, "out/mixed")
    assert list(Path().glob("out/*")) == []


ARTICLES = [[5, 600, 7, 0], [8, 0], [*range(9, 40), 0]]


IDS = [i for article in ARTICLES for i in article]


def llm_c(ids, magic=20240520, version=1, dtype="<u2"):
    return struct.pack("<3i", magic, version, len(ids)).ljust(1024, b"\0") + np.array(ids, dtype).tobytes()


def write_megatron(name, sequences, bounds):
    lengths = np.array(list(map(len, sequences)), "<i4")
    Path(f"{name}.bin").write_bytes(np.concatenate(sequences).astype("<i4").tobytes())
    header = b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, 4, len(lengths), len(bounds))
    offsets = 4 * (lengths.cumsum() - lengths).astype("<i8")
    Path(f"{name}.idx").write_bytes(header + lengths.tobytes() + offsets.tobytes() + np.array(bounds, "<i8").tobytes())


def test_token_files_of_each_kind():
    np.array(IDS, "<u2").tofile("nano.bin")
    np.array(IDS, "<u4").tofile("wide.bin")
    Path("shards").mkdir()
    np.save("shards/0.npy", np.array(IDS[:4], np.int64))
    np.save("shards/1.npy", np.array(IDS[4:], np.uint16))
    write_megatron("mega", [ARTICLES[0][:1], ARTICLES[0][1:], *ARTICLES[1:]], [0, 2, 3, 4])
    cases = [("nano.bin", {"eos": 0}), ("wide.bin", {"eos": 0, "dtype": "uint32"}), ("shards", {"eos": 0})]
    cases += [("shards/*.npy", {"eos": 0}), *((name, {}) for name in ("mega", "mega.bin", "mega.idx", "mega.*"))]
    for source, options in cases:
        assert TokenStore.from_token_files(source, **options).identity == TokenStore.from_ids(ARTICLES).identity, source
    for content in llm_c([0, 5, 6, 0, 7]), llm_c([0, 5, 6, 0, 7], 20240801, 7, "<u4"):
        Path("llm.bin").write_bytes(content)
        assert articles_of(TokenStore.from_token_files("llm.bin", eos=0)) == [[0, 5, 6], [0, 7]]


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        (np.array(IDS, "<u2").tobytes()[:-1], {}, "truncated"),
        (llm_c(IDS)[:-2], {}, "truncated"),
        (llm_c(IDS), {"dtype": "uint32"}, "says that its ids are uint16"),
        (np.array(IDS, "<u4").tobytes(), {}, "wider than uint16"),
        (np.array(IDS, "<u2").tobytes(), {"dtype": "uint32"}, "narrower than uint32"),
        (np.array(IDS, "<u2").tobytes(), {"tok": "preprocessor"}, "The id 600 in article 0 is outside the vocabulary"),
        (np.array(IDS, "<u2").tobytes(), {"eos": None}, "eos="),
        (b"Just some text. " * 9, {}, "holds text"),
        (b"\x93NUMPY\1\0", {}, "truncated"),
        (b"", {}, "no ids"),
        (b"PK\3\4" + bytes(60), {}, "archive"),
        (llm_c(IDS, version=2), {}, "version"),
        (np.arange(10**5, 250_000, 99, dtype="<u4").tobytes(), {}, "dtype='uint32'"),
    ],
    ids=range(13),
)
def test_a_wrong_token_file_leaves_nothing(content, options, message):
    Path("t.bin").write_bytes(content)
    options = {"eos": 0, **options} | ({"tok": random_store(2).preprocessor} if "tok" in options else {})
    with pytest.raises((SourceError, ValueError), match=f"t.bin.*{message}"):
        TokenStore.from_token_files("t.bin", "out/store", **options)
    assert list(Path().glob("out/*")) == []


@pytest.mark.parametrize("ending", ["bin", "idx"])
def test_a_truncated_megatron_pair(ending):
    write_megatron("mega", ARTICLES, [0, 1, 2, 3])
    os.truncate(f"mega.{ending}", os.path.getsize(f"mega.{ending}") - 4)
    with pytest.raises(SourceError, match="truncated"):
        TokenStore.from_token_files("mega")


@settings(max_examples=15)
@given(st.integers(0, 99), st.integers(1, 4))
def test_no_split_of_a_joined_store_validates_on_what_was_trained_on(seed, n_copies):
    weeks = [random_store(40, seed=week) for week in range(3)]
    mixed = TokenStore.mix(weeks[:2], [1, 1], n_tokens=2 * n_copies * weeks[0].n_tokens)
    for before, after in (mixed, TokenStore.open(mixed.save("saved").path)), map(TokenStore.concat, (weeks[:2], weeks)):
        (train, _), (_, valid) = before.split(0.3, seed), after.split(0.3, seed)
        assert len(valid)
        assert not set(train.article_keys) & set(valid.article_keys)
