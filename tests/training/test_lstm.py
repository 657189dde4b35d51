"""Training an AWD-LSTM in one call."""

import pickle
import re
from pathlib import Path

import fastai.text.all as fa
import pandas as pd
import pytest
import torch
from helpers import FILES, rows_in, sentences
from learners import Crash, frame

from fastai_lmfast import Checkpoint, Classifier, FastLMDataLoaders, build_store
from fastai_lmfast.cli.main import main

SIZES = ["--emb-sz", 4, "--n-hid", 4, "--n-layers", 1, "--epochs", 1, "--bs", 4, "--seq-len", 12, "--words", 0]


@pytest.fixture
def sides(monkeypatch):
    "The keys of the training and validation articles of each language model that the command trains."
    seen, from_store = [], FastLMDataLoaders.from_store

    def noting(train, valid, **options):
        seen.append((set(train.article_keys), set(valid.article_keys)))
        return from_store(train, valid, **options)

    monkeypatch.setattr(FastLMDataLoaders, "from_store", noting)
    return seen


def test_the_command_never_validates_on_what_its_start_was_trained_on(lmfast, sides):
    for week, n in enumerate([30, 45, 60]):
        Path("a.txt").write_text("\n".join(sentences(n)))
        lmfast("train", "a.txt", "--articles", "line", "--out", week, *SIZES, *(["--model", week - 1] if week else []))
    assert [len(valid) for _, valid in sides] == [3, 4, 6]
    assert not set().union(*(train for train, _ in sides[:2])) & sides[2][1]


def test_the_language_model_never_sees_the_classifiers_validation_texts(lmfast, sides):
    frame(20).to_csv("train.csv", index=False)
    (held := frame(6, seed=1)).to_csv("held.csv", index=False)
    flags = "--label-col", "label", "--valid", "held.csv", "--unlabelled", "held.csv", "--classifier-epochs", 1
    lmfast("train", "train.csv", *flags, "--out", "run", *SIZES)
    assert not sides[0][0] & set(build_store(held, text_col="text").article_keys)
    frame(8).to_csv("few.csv", index=False)
    few = "train", "few.csv", "--label-col", "label", "--model", "scratch"
    assert "--valid-pct 0.1 of 8 texts leaves none" in lmfast(*few, status=1)


def test_the_advice_after_an_interrupted_fresh_start_goes_on_with_it(lmfast, monkeypatch):
    def train(lr, *flags, status=0):
        labelled = "train", "t.csv", "--label-col", "label", "--classifier-epochs", 1, "--every", 1, "--out", "run"
        return lmfast(*labelled, *SIZES, "--lr", lr, *flags, status=status)

    def interrupted(learn, i, batch):
        if i == 2:
            raise KeyboardInterrupt
        one_batch(learn, i, batch)

    frame(20).to_csv("t.csv", index=False)
    train(0.01)
    one_batch = fa.Learner.one_batch
    with monkeypatch.context() as patch:
        patch.setattr(fa.Learner, "one_batch", interrupted)
        assert "the same command without --no-resume" in train(0.02, "--no-resume", status=130)
    assert "resuming from checkpoint" in train(0.02)
    assert train(0.02).count("skipping fit") == 4


SMALL = ["--emb-sz", 16, "--n-hid", 16, "--n-layers", 1, "--epochs", 1, "--classifier-epochs", 2, "--seq-len", 12]


def easy(n=160):
    "Texts whose last word gives their label away."
    labels = ["boat", "cake", "boat", "=tree"] * (n // 4)
    texts = [f"{text[:25]} {label[-4:]} {label[-4:]}" for text, label in zip(sentences(n), labels)]
    return pd.DataFrame({"id": range(n), "review": texts, "kind": labels})


def test_from_a_labelled_file_to_predictions(lmfast, monkeypatch):
    easy().to_csv("reviews.csv", index=False)
    train = "train", "reviews.csv", "--text-col", "review", "--label-col", "kind", "--every", 2, *SMALL
    out = lmfast(*train, "--out", "whole")
    assert re.search(r"Accuracy 100.0% on 16 validation texts; always giving the commonest label would get \d", out)
    assert re.search(r"\ncake +100.0% +100.0% +\d", out)
    assert Checkpoint.open("whole").labels == ["=tree", "boat", "cake"]
    one_batch, left = fa.Learner.one_batch, [5, 20]

    def crashing(learn, *args):
        if left:
            left[0] -= 1
            if left[0] < 0:
                raise Crash(left.pop(0))
        one_batch(learn, *args)

    monkeypatch.setattr(fa.Learner, "one_batch", crashing)
    for is_classifier in False, True:
        with pytest.raises(Crash):
            lmfast(*train, "--out", "run")
        assert ("labels" in lmfast("info", "run")) == is_classifier
    assert "resuming" in lmfast(*train, "--out", "run")
    torch.testing.assert_close(*(dict(Checkpoint.open(run).weights) for run in ("run", "whole")), atol=0, rtol=0)
    assert lmfast("generate", "run", "the", "--words", 3).startswith("the")
    new = easy(8).rename(columns={"kind": "label"}).assign(id=["=1+1", "-3", *"abcdef"])
    new.loc[2, "review"] = ""
    new.to_csv("new.csv", index=False)
    said = rows_in(lmfast("predict", "run", "new.csv"))
    assert list(said[0]) == ["id", "input_label", "label", "confidence", "p_=tree", "p_boat", "p_cake"]
    assert [row["id"] for row in said] == ["'=1+1", "-3", *"abcdef"]
    assert (
        [row["label"] for row in said[3:]]
        == [row["input_label"] for row in said[3:]]
        == ["'=tree", "boat", "cake", "boat", "'=tree"]
    )
    assert "is an input" in lmfast("predict", "run", "new.csv", "--out", "./new.csv", status=1)
    assert "no column 'body'" in lmfast("predict", "run", "new.csv", "--text-col", "body", status=1)
    assert "language model" in lmfast("predict", "run/lm", "new.csv", status=1)
    Path("bad.jsonl").write_text('{"review": "boat"}\n' * 5000 + "{")
    assert "line 5,001" in lmfast("predict", "run", "bad.jsonl", "--out", "said.csv", status=1)
    assert not list(Path().glob("*said*"))


def test_folders_several_labels_and_a_model_to_start_from(lmfast, capsys, monkeypatch):
    for i, (_, text, label) in enumerate(easy(40).values):
        Path(f"texts/{label if i else 'kite'}/{i}.txt").mk_write(text)
    Path("more/0.txt").mk_write("a zebra, a zebra and a zebra")
    flags = ["--labels-from-folders", "--unlabelled", "more", "--out", "run", "--bs", "4", *map(str, SMALL)]
    assert main(["train", "texts", *flags]) == 0
    assert "single example of 1 label, such as 'kite'" in capsys.readouterr().err
    earlier = Checkpoint.open("run/lm")
    assert "zebra" in earlier.get_preprocessor().vocab
    Path("stand-in").mkdir()
    torch.save({"model": dict(earlier.weights), "opt": {}}, "stand-in/lstm_fwd.pth")
    Path("stand-in/itos.pkl").write_bytes(pickle.dumps(earlier.get_preprocessor().vocab))
    Path("cut short").mkdir()
    monkeypatch.setattr(
        "fastai.text.learner.untar_data",
        lambda *args, force_download, **kwargs: Path("stand-in" if force_download else "cut short"),
    )
    easy(40).assign(kind=["boat|cake", "cake"] * 20).to_csv("tags.csv", index=False, header=False)
    table = "--header", "none", "--text-col", 1, "--label-col", 2, "--label-delim", "|", "--epochs", 1, "--bs", 4
    assert "--classifier-epochs" in lmfast("train", "tags.csv", *table, "--model", "run", status=1)
    for model in "run/lm", "wt103":
        assert "matched by token" in lmfast(
            "train", "tags.csv", *table, "--classifier-epochs", 1, "--model", model, "--out", f"from-{model}"
        )
        tuned = Checkpoint.open(f"from-{model}")
        assert (tuned.labels, tuned.weights.shapes["0.module.encoder.weight"][1]) == (["boat", "cake"], 16)
    assert "Choose with --label-col" in lmfast("train", "tags.csv", "--text-col", 1, "--label-col", "stars", status=1)


@pytest.mark.parametrize(
    ("cells", "labels"),
    [
        ({"a": [["x", "y"], ["y"], [], ["x"]]}, ["x", "y"]),
        ({"a": ["1", "1.0", "2", "2.0"]}, [1, 2]),
        ({"a": ["yes", "no", "NA", "Yes"], "b": ["no", "yes", "yes", "no"]}, ["a", "b"]),
    ],
)
def test_labels_as_people_save_them_and_the_text_columns_are_remembered(cells, labels, lmfast):
    texts = {"the title": sentences(24, seed=1), "body": sentences(24)}
    pd.DataFrame(texts | {name: column * 6 for name, column in cells.items()}).to_csv("in.csv", index=False)
    columns = [*(f"--text-col={name}" for name in texts), *(f"--label-col={name}" for name in cells)]
    lmfast("train", "in.csv", *columns, "--out", "run", "--bs", 4, *SMALL)
    assert Checkpoint.open("run").labels == labels
    pd.DataFrame({"label": 1, "input_label": 2, **texts}).to_csv("new.csv", index=False)
    said = rows_in(lmfast("predict", "run", "new.csv"))[0]
    probabilities = [f"p_{label}" for label in labels]
    assert list(said) == ["input_input_label", "input_label", "label", "confidence", *probabilities]


def test_an_awd_lstm_lends_its_encoder_to_a_grown_table_and_is_exported(lmfast):
    shared = "--label-col", "label", "--classifier-epochs", 1, "--bs", 4, "--valid-pct", 0.25
    lmfast("train", FILES / "train.csv", *shared, "--emb-sz", 4, "--n-hid", 4, "--epochs", 1, "--out", "run")
    more = pd.read_csv(FILES / "old.csv").rename(columns={"story": "text"})
    pd.concat([pd.read_csv(FILES / "train.csv"), more]).to_csv("grown.csv", index=False)
    lmfast("train", "grown.csv", *shared, "--model", "run", "--classifier-lr", 1e-9, "--out", "run2")
    old, new = Checkpoint.open("run"), Checkpoint.open("run2")
    assert (new.labels, new.get_preprocessor()) == (["boat", "cake", "food", "tree"], old.get_preprocessor())
    assert torch.allclose(*(run.weights["0.module.encoder.weight"] for run in (new, old)), atol=1e-6)
    lmfast("export", "run2", "folder")
    said = Classifier.open("run2").predict(["the sail is up"]).filter(like="p_").to_numpy()[0]
    assert fa.load_learner("folder/export.pkl").predict("the sail is up")[2].numpy() == pytest.approx(said, abs=1e-6)
