"""What Windows does differently. On Linux, the `as_windows` fixture simulates its rules for open files."""

import gc
import os
import sys
from pathlib import Path

import pandas as pd
import pytest
import torch
from helpers import run, sentences
from learners import lm

from fastai_lmfast import (
    Checkpoint,
    CheckpointError,
    FastLMDataLoaders,
    SaveCheckpoint,
    StoreCache,
    TokenStore,
    build_store,
    get_settings,
    read_articles,
    verify_saved,
)
from fastai_lmfast.common import files

pytestmark = pytest.mark.usefixtures("as_windows")


def test_a_store_is_rebuilt_and_removed_under_a_reader_and_tidied_later():
    first = TokenStore.from_ids([[1, 2, 3]], "store")
    second = TokenStore.from_ids([[4, 26 << 8]], "store")  # its last byte is the end of a text file on Windows
    cached, cache = build_store(sentences(9)), StoreCache(get_settings().cache_dir)
    expected = cached[0].tolist()
    cache.clear()
    assert [store[0].tolist() for store in (first, TokenStore.open("store"), cached)] == [
        [1, 2, 3],
        [4, 6656],
        expected,
    ]
    assert cache.entries() == []
    del first, second, cached
    gc.collect()
    cache.clear(), TokenStore.from_ids([[1]], "other")
    assert (os.listdir(cache.stores), list(Path().glob(".lmfast*"))) == ([], [])


def test_a_checkpoint_is_pruned_and_set_aside_under_a_reader():
    def fit(n_epochs):
        learn = lm(FastLMDataLoaders.from_files(sentences(), bs=8, seq_len=9, seed=0))
        learn.fit(n_epochs, cbs=SaveCheckpoint("run", keep=1))

    fit(1)
    held = Checkpoint.open("run")
    fit(2)
    kept = Checkpoint.open("run/superseded/run-1")
    assert all(torch.equal(held.weights[name], tensor) for name, tensor in kept.weights.items())
    assert Checkpoint.open("run").meta["epoch"] == 2
    assert verify_saved("run")


def test_a_rename_is_tried_again_while_a_scanner_holds_the_folder(monkeypatch):
    rename, refusals = os.rename, [PermissionError(13, "In use")] * 3

    def scanned(*paths):
        if refusals:
            raise refusals.pop()
        rename(*paths)

    monkeypatch.setattr(os, "rename", scanned)
    assert TokenStore.from_ids([[7]], "store")[0].tolist() == [7]
    assert not refusals


def test_a_folder_whose_file_cannot_be_moved_stays_whole(monkeypatch):
    Checkpoint.save("saved", {"weight": torch.ones(1)})
    rename = os.rename

    def held_by_another_program(source, target):
        if Path(source).parts[-2:] in [(Path.cwd().name, "saved"), ("saved", "weights.safetensors")]:
            raise PermissionError(13, "In use", source, None, target)
        rename(source, target)

    monkeypatch.setattr(os, "rename", held_by_another_program)
    monkeypatch.setattr(files, "_exchange", lambda a, b: False)
    with pytest.raises(CheckpointError, match="Nothing was changed"):
        Checkpoint.save("saved", {"weight": torch.zeros(1)})
    assert Checkpoint.open("saved").weights["weight"].item() == 1


def test_a_process_that_nobody_has_seeded_takes_the_settings_seed():
    "On Windows torch seeds itself from the clock, with a number as small as a user's might be."
    assert run("import torch; from fastai_lmfast.settings import resolve_seed; print(resolve_seed(None))") == "0\n"


def test_an_open_file_is_replaced():
    torch.save({"weight": torch.ones(1)}, "model.pth")
    held = Checkpoint.open("model.pth")
    files.write_atomically(Path("model.pth"), b"new")
    assert (held.weights["weight"].item(), Path("model.pth").read_bytes()) == (1, b"new")


def test_the_systems_own_separators_and_drive_work_in_globs_and_folders():
    for name in "v1.0/a/one.txt", "v1.0/b/two.txt":
        Path(name).parent.mkdir(parents=True)
        Path(name).write_text(Path(name).stem)
    for source in os.path.abspath("v1.0"), os.path.join(os.getcwd(), "v1.0", "*", "*.txt"):
        assert list(read_articles(source)) == ["one", "two"]


@pytest.mark.skipif(sys.platform != "win32", reason="only Windows limits a path to 260 characters")
def test_no_path_passes_the_limit_without_the_prefix_that_lifts_it(monkeypatch):
    opened, create = [], Path.open
    monkeypatch.setattr(Path, "open", lambda path, *a, **k: opened.append(str(path)) or create(path, *a, **k))
    folder = Path.cwd() / ("x" * (240 - len(os.getcwd()))) / "store"
    assert TokenStore.from_ids([[7]], folder)[0].tolist() == [7]
    assert max(map(len, opened)) > 260
    assert all(path.startswith("\\\\?\\") for path in opened if len(path) >= 260)


def test_the_command_trains_in_a_folder_with_an_accent_and_prints_to_a_narrow_pipe(monkeypatch):
    Path("mes données").mkdir()
    monkeypatch.chdir("mes données")
    rows = [(f"{text} 船 é", "船" if i % 2 else "gâteau") for i, text in enumerate(sentences(40))]
    pd.DataFrame(rows, columns=["text", "label"]).to_csv("été.csv", index=False)
    script = """
        from fastai_lmfast.cli.main import main
        sizes = "--emb-sz 4 --n-hid 4 --n-layers 1 --epochs 1 --classifier-epochs 1 --bs 4 --seq-len 4"
        assert main(f"train été.csv --label-col label --out run {sizes}".split()) == 0
        assert main("predict run été.csv --out said.csv".split()) == 0
    """
    assert "Accuracy" in run(script, env={"PYTHONIOENCODING": "ascii"})
    assert set(pd.read_csv("said.csv").label) <= {"船", "gâteau"}
