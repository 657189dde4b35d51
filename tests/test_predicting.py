"""`lmfast predict` labels what the model was trained to, or says why it can't."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import fastai.text.all as fa
import pandas as pd
import pytest
from helpers import sentences
from learners import Crash, classifier, frame
from test_labels import FILES
from test_using import rows_in

from fastai_lmfast import FastTextBlock, FastTextDataLoaders, SaveCheckpoint

SIZES = "--emb-sz 4 --n-hid 4 --n-layers 1 --epochs 1 --classifier-epochs 1 --bs 8 --valid-pct 0.25 --out run"


def test_a_table_is_read_as_the_training_table_was(lmfast):
    out = lmfast("train", FILES / "old.csv", "--text-col", 2, "--label-col", 1, *SIZES.split(), "--bs", 2)
    assert ("\r" in out, "valid_loss" in out) == (False, True)
    assert list(rows_in(lmfast("predict", "run", FILES / "new.csv"))[0])[:4] == ["id", "input_label", "town", "label"]
    shutil.rmtree("run")
    table = FILES / "train_no_header.csv"
    lmfast("train", table, "--header", "none", "--text-col", 0, "--label-col", 1, *SIZES.split())
    assert len(rows_in(lmfast("predict", "run", table))) == 60


def test_lines_blanks_and_output_files(lmfast):
    lmfast("train", FILES / "train.csv", "--label-col", "label", *SIZES.split())
    assert len(rows_in(lmfast("predict", "run", FILES / "lines.txt"))) == 3
    assert len(rows_in(lmfast("predict", "run", FILES / "lines.txt", "--articles", "file"))) == 1
    assert [bool(row["label"]) for row in rows_in(lmfast("predict", "run", FILES / "blank.csv"))] == [
        True,
        False,
        False,
    ]
    Path("said.json").touch(0o600)
    lmfast("predict", "run", FILES / "blank.csv", "--out", "said.json")
    assert (len(json.loads(Path("said.json").read_text())), os.stat("said.json").st_mode & 0o777) == (3, 0o600)
    pd.DataFrame({"text": ["the sail"] * 6000}).to_csv("long.csv", index=False)
    piped = (
        f"set -o pipefail; LMFAST_PROGRESS=0 {Path(sys.executable).with_name('lmfast')} predict run long.csv | head -1"
    )
    result = subprocess.run(["bash", "-c", piped], capture_output=True, text=True)
    assert (result.returncode, result.stderr, result.stdout[:5]) == (0, "", "label")


@pytest.mark.parametrize("n_fits", [0, 2])
def test_a_stopped_run_says_how_to_finish_it(n_fits, lmfast, monkeypatch):
    train, fit, done = ["train", FILES / "train.csv", "--label-col", "label", *SIZES.split()], fa.Learner.fit, []

    def stopping(learn, *args, **kwargs):
        fit(learn, *args, **kwargs)
        done.append(learn)
        if len(done) > n_fits:
            raise Crash

    with monkeypatch.context() as patch, pytest.raises(Crash):
        patch.setattr(fa.Learner, "fit", stopping)
        lmfast(*train)
    assert "To finish it" in lmfast("predict", "run", FILES / "lines.txt", status=1)


def unchanged(ids):
    return ids


@pytest.mark.parametrize("options", [{"item_tfms": unchanged}, {"rules": [str.upper]}])
def test_a_model_that_needs_the_users_code_names_load_learner(options, lmfast):
    blocks = FastTextBlock.from_df("text", rules=options.get("rules")), fa.CategoryBlock
    block = fa.DataBlock(
        blocks, get_x=fa.ColReader("text"), get_y=fa.ColReader("label"), item_tfms=options.get("item_tfms")
    )
    (learn := classifier(block.dataloaders(frame(20), bs=4))).fit(1, cbs=SaveCheckpoint("run"))
    learn.export()
    for model in "run", "export.pkl":
        assert "load_learner" in lmfast("predict", model, FILES / "lines.txt", status=1)


@pytest.mark.parametrize("kind", [fa.TextDataLoaders, FastTextDataLoaders])
def test_a_threshold_and_a_backwards_model_give_what_predict_gives(kind, lmfast, capsys):
    df = frame(20).assign(label=["a b", "b"] * 10)
    dls = kind.from_df(df, label_delim=" ", y_block=fa.MultiCategoryBlock, backwards=True, bs=4, num_workers=0)
    (learn := classifier(dls, loss_func=fa.BCEWithLogitsLossFlat(thresh=0.9))).fit(1, cbs=SaveCheckpoint("run"))
    learn.export()
    Path("new.txt").write_text(text := sentences(1, seed=4)[0])
    labels, _, probs = learn.predict(text)
    capsys.readouterr()
    for model in "run", "export.pkl":
        (row,) = rows_in(lmfast("predict", model, "new.txt"))
        assert (row["label"], float(row["p_a"])) == (";".join(labels), pytest.approx(probs[0].item(), abs=1e-6))
    assert 0.5 < max(probs) < 0.9
