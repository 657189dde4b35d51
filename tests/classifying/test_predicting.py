"""`lmfast predict` labels what the model was trained to, or says why it can't."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import fastai.text.all as fa
import numpy as np
import pandas as pd
import pytest
import torch
from helpers import FILES, GOLDEN, rows_in, sentences
from learners import Crash, classifier, frame
from tiny import DF, probs_in, save_bert

from fastai_lmfast import (
    Checkpoint,
    CheckpointError,
    Classifier,
    FastTextBlock,
    FastTextDataLoaders,
    SaveCheckpoint,
    train_classifier,
)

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
    assert len(json.loads(Path("said.json").read_text())) == 3
    if os.name != "posix":
        return  # the rest needs POSIX's file modes and pipes
    assert os.stat("said.json").st_mode & 0o777 == 0o600
    pd.DataFrame({"text": ["the sail"] * 6000}).to_csv("long.csv", index=False)
    piped = (
        f"set -o pipefail; LMFAST_PROGRESS=0 {Path(sys.executable).with_name('lmfast')} predict run long.csv | head -1"
    )
    result = subprocess.run(["bash", "-c", piped], capture_output=True, text=True)
    assert (result.returncode, result.stderr, result.stdout[:10]) == (0, "", "text,label")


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


@pytest.mark.parametrize("is_multi", [False, True])
def test_predict_gives_the_probabilities_of_get_preds_from_every_kind_of_source(is_multi, lmfast, monkeypatch):
    df = frame(60).assign(label=["a b", "b", "c"] * 20 if is_multi else [3, 1, 2] * 20)
    dls = FastTextDataLoaders.from_df(df, label_delim=" " if is_multi else None, bs=8, seq_len=5, backwards=is_multi)
    (learn := classifier(dls, seq_len=5, lin_ftrs=[7, 6], ps=[0.0, 0.1])).fit(1, cbs=SaveCheckpoint("run"))
    learn.export()
    texts = [*sentences(20, seed=5), ""]
    new = pd.DataFrame({"n": range(21), "text": texts})
    new.to_csv("new.csv", index=False)
    new.to_json("new.jsonl", orient="records", lines=True)
    new.to_parquet("new.parquet")
    Path("new.txt").write_text("\n".join(texts) + "\n")
    for i, text in enumerate(texts):
        Path(f"new/{i:02}.txt").mk_write(text)
    expected = learn.get_preds(dl=dls.test_dl(texts))[0]
    sources = [["new.csv"], ["new.jsonl"], ["new.parquet"], ["new"], ["new.txt", "--articles", "line"]]
    for model, source in [*(("run", source) for source in sources), ("export.pkl", ["new.csv"])]:
        lmfast("predict", model, *source, "--out", "said.jsonl")
        said = list(map(json.loads, Path("said.jsonl").read_text().splitlines()))
        probs = torch.tensor([[row[f"p_{label}"] for label in dls.vocab[1]] for row in said[:-1]])
        assert not said[-1]["label"]
        torch.testing.assert_close(probs, expected[:-1].as_subclass(torch.Tensor), atol=1e-5, rtol=0)
        assert said[1].get("n", 1) == ("1" if source == ["new.csv"] else 1)
        assert isinstance(said[0]["label"], list) == is_multi
    assert Checkpoint.open(GOLDEN / "run-0.2").labels is None
    assert "without its labels" in lmfast("predict", GOLDEN / "run-0.2", "new.csv", status=1)


@pytest.mark.parametrize("y_range", [None, (0, 5)])
def test_an_awd_lstm_of_numbers_predicts_them(y_range, lmfast, capsys):
    dls = FastTextDataLoaders.from_df(frame(20).assign(label=np.arange(20) / 5), y_block=fa.RegressionBlock, bs=4)
    (learn := classifier(dls, y_range=y_range)).fit(1, cbs=SaveCheckpoint("run"))
    learn.export()
    Path("new.txt").write_text("the cat sat")
    expected = learn.predict("the cat sat")[1].item()
    capsys.readouterr()
    for model in "run", "export.pkl":
        assert float(rows_in(lmfast("predict", model, "new.txt"))[0]["label"]) == pytest.approx(expected, abs=1e-6)


def test_a_stored_encoder_run_opens():
    shutil.copytree(GOLDEN / "0.4/encoder-run", "run")
    assert Classifier.open("run").predict(["the oak", "a sail"]).label.tolist() == ["tree", "boat"]


def test_a_new_table_with_a_header_of_its_own_or_with_none(lmfast):
    DF[["label", "text"]].to_csv("t.csv", index=False, header=False)
    lmfast(
        "train", "t.csv", "--header", "none", "--text-col", 1, "--label-col", 0, "--model", save_bert(), "--out", "run"
    )

    def labels(content, *flags, status=0):
        Path("new.csv").write_text(content)
        out = lmfast("predict", "run", "new.csv", *flags, status=status)
        return out if status else [row["label"] for row in rows_in(out)]

    tables = "text,note\nthe oak,sail\na sail,oak\n", "x,the oak\ny,a sail\n", "Reviews\nthe oak\na sail\n"
    for content in *tables, "the the oak\na sail\n":
        assert labels(content) == ["tree", "boat"]
    assert "--header none" in labels("oak\nsail\n", status=1)
    assert labels("oak\nsail\n", "--header", "none") == ["tree", "boat"]


def test_a_file_in_fasttexts_format_is_trained_on_scored_and_labelled(lmfast):
    Path("t.txt").write_text("".join(f"__label__{label} {text}\n" for text, label in DF.to_numpy()))
    lmfast("train", "t.txt", "--label-col", "label", "--model", save_bert(), "--out", "run")
    assert "Accuracy 100.0% on 48 texts" in lmfast("eval", "run", "t.txt")
    assert all(row["label"] == row["input_label"] for row in rows_in(lmfast("predict", "run", "t.txt")))


@pytest.mark.parametrize("kind", ["one", "several"])
def test_a_fastai_1_export_gives_what_its_learner_did(kind):
    folder = GOLDEN / "classifier-fastai1"
    expected, model = json.loads((folder / "expected.json").read_text()), Classifier.open(folder / f"{kind}.pkl")
    assert model.labels == expected[kind]["labels"]
    assert probs_in(model.predict(expected["texts"])) == pytest.approx(np.array(expected[kind]["probs"]), abs=1e-5)
    with pytest.raises(CheckpointError, match="only under fastai 1"):
        train_classifier(DF, label_col="label", model=folder / f"{kind}.pkl")
