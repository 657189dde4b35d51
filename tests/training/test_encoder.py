"""Training an encoder in one call, and by the command."""

import json
import os
import shutil
from pathlib import Path
from unittest.mock import patch

import fastai.text.all as fa
import numpy as np
import pandas as pd
import pytest
import torch
from helpers import FILES, rows_in
from learners import Crash, CrashAfterStep
from tiny import DF, NEW, TOPICS, WORDS, bert, bert_tok, by_pipeline, probs_in, save_bert, topic_rows

from fastai_lmfast import Checkpoint, Classifier, find_label_errors, train_classifier
from fastai_lmfast.cli.main import main
from fastai_lmfast.training import rows as training_rows


@pytest.fixture
def train(lmfast):
    for part in bert(), bert_tok():
        part.save_pretrained("encoder")
    DF.rename(columns={"text": "story", "label": "topic"}).assign(id=range(len(DF))).to_csv("t.csv", index=False)
    flags = "--text-col", "story", "--label-col", "topic", "--model", "encoder", "--out", "run"
    return lambda *more, file="t.csv", **options: lmfast("train", file, *flags, *more, **options)


def test_from_a_file_to_a_pipeline(train, lmfast):
    assert "on 9 validation texts" in train()
    assert "already finished" in train()
    scores = json.loads(lmfast("eval", "run", "t.csv", "--json"))
    assert (scores["accuracy"], scores["macro_f1"], scores["per_label"]["boat"]["texts"]) == (1, 1, 24)
    Path("new.txt").write_text("\n".join([*NEW, " ", "oak"]))
    said = rows_in(lmfast("predict", "run", "new.txt"))
    assert [row["label"] for row in said[:2] + said[4:]] == ["tree", "boat", "", "tree"]
    rows = rows_in(lmfast("predict", "run", "t.csv", "--top-k", 5, "--threshold", 0.95))
    assert list(rows[0]) == ["topic", "id", "label", "confidence", "label_2", "confidence_2"]
    assert {(row["label"] == "", float(row["confidence"]) < 0.95) for row in rows} == {(True, True), (False, False)}
    assert max(float(row["confidence"]) for row in rows) <= 0.98  # 48 rows can't show more
    lmfast("export", "run", "folder")
    assert by_pipeline("folder", NEW)[:, 0] == pytest.approx([float(row["p_boat"]) for row in said[:4]], abs=1e-5)
    assert "exists" in lmfast("export", "run", "folder", status=1)
    assert "Accuracy 100.0% on 48 texts" in lmfast("eval", "folder", "t.csv")
    assert ("OK" in lmfast("verify", "run"), "boat, tree" in lmfast("info", "run")) == (True, True)


def test_several_labels_pairs_and_folders_go_through_the_commands(train, lmfast):
    tags = DF.label + ["", "|short"] * (len(DF) // 2)
    DF.assign(story=DF.text, other=["a", "bun"] * (len(DF) // 2), topic=tags).to_json(
        "t.jsonl", orient="records", lines=True
    )
    train("--text-col", "other", "--label-delim", "|", "--epochs", 1, file="t.jsonl")
    assert json.loads(lmfast("eval", "run", "t.jsonl", "--json"))["per_label"]["short"]["f1"] > 0.9
    assert [row["label"] for row in rows_in(lmfast("predict", "run", "t.jsonl"))[:2]] == ["boat", "boat;short"]
    for i, (text, label) in enumerate(topic_rows()):
        Path("texts", label).mkdir(parents=True, exist_ok=True)
        Path("texts", label, f"{i}.txt").write_text(text)
    lmfast("train", "texts", "--labels-from-folders", "--model", "encoder", "--out", "run2")
    assert json.loads(lmfast("eval", "run2", "texts", "--json"))["accuracy"] == 1


def test_one_example_of_each_label_is_enough(train):
    Path("two.csv").write_text("story,topic\nsail,boat\noak,tree\n")
    train(file="two.csv")
    assert Classifier.open("run").predict(["oak", "sail"]).label.tolist() == ["tree", "boat"]


def table_of(rows, name):
    pd.DataFrame(rows, columns=["story", "topic"]).to_csv(name, index=False)
    return name


def test_a_file_that_has_grown_teaches_its_new_label(train):
    train("--epochs", 0)
    out = train("--model", "run", "--out", "run2", file=table_of(topic_rows(TOPICS), "grown.csv"))
    assert ("validation texts" in out, "leaves 2 labels untested" in out, "only a head" in out) == (True,) * 3
    assert Classifier.open("run2").evaluate(*zip(*topic_rows(TOPICS))).per_label.recall.min() > 0.85


def test_new_rows_alone_are_refused_and_an_export_starts_another_task(train, lmfast):
    train()
    rows = [(text, text.split()[-1]) for text, _ in topic_rows(["cake"])]
    assert "the whole, grown table" in train(
        "--model", "run", "--out", "run2", file=table_of(rows, "new.csv"), status=1
    )
    lmfast("export", "run", "export")
    train("--model", "export", "--out", "run2", file="new.csv")
    assert Classifier.open("run2").labels == sorted(TOPICS["cake"])


def test_a_later_run_and_evaluate_read_pairs_and_several_labels_as_the_first_did(train, lmfast):
    df = pd.DataFrame({"story": DF.text, "other": ["a", "bun"] * 24, "topic": DF.label + ["", "|short"] * 24})
    df.to_csv("tags.csv", index=False)
    train("--text-col", "other", "--label-delim", "|", "--epochs", 0, file="tags.csv")
    lmfast("train", "tags.csv", "--label-col", "topic", "--model", "run", "--out", "run2")
    later = Classifier.open("run2")
    assert (later.labels, later.metadata["pair"], later.metadata["label_delim"]) == (
        ["boat", "short", "tree"],
        True,
        "|",
    )
    assert later.evaluate(df, df.topic).accuracy == json.loads(lmfast("eval", "run2", "tags.csv", "--json"))["accuracy"]
    assert "reads pairs" in train("--model", "run", "--out", "run3", status=1)


def test_columns_that_all_say_no_are_no_label(train, lmfast):
    flags = "--text-col", "story", "--label-col", "boat", "--label-col", "tree", "--model", "encoder", "--out", "run"
    df = pd.get_dummies(DF.label, dtype=int).assign(story=DF.text)
    df.to_csv("flags.csv", index=False)
    df.assign(boat=0, tree=0).to_csv("none.csv", index=False)
    lmfast("train", "flags.csv", *flags, "--epochs", 0)
    assert list(json.loads(lmfast("eval", "run", "none.csv", "--json"))["per_label"]) == ["boat", "tree"]


def test_the_guards_of_a_run(train, capsys):
    shutil.copy("t.csv", "copy.csv")
    flags = "--valid copy.csv --text-col story --label-col topic --model encoder --epochs 0 --out run"
    assert main(f"train t.csv {flags}".split()) == 0
    assert "trained on 48 validation texts" in capsys.readouterr().err
    assert "would be lost" in train("--model", "run/000001", "--no-resume", status=1)
    Path("mine/examples").mkdir(parents=True)
    Path("mine/examples/notes.txt").touch()
    assert ("notes.txt" in train("--out", "mine", status=1), os.listdir("mine")) == (True, ["examples"])
    with pytest.warns(UserWarning, match="Left out 1 row"):
        assert list(Classifier.open("run").evaluate(["", "oak", "sail"], ["tree", "boat", "boat"]).errors.index) == [1]


def test_a_killed_run_goes_on(train, lmfast, monkeypatch):
    flags, fit = ("--epochs", 2, "--every", 1, "--bs", 8, "--lr", 0.01), fa.Learner.fit
    train(*flags, "--out", "whole")
    with monkeypatch.context() as crashing, pytest.raises(Crash):
        crashing.setattr(
            fa.Learner, "fit", lambda *args, cbs, **named: fit(*args, cbs=[*cbs, CrashAfterStep(6)], **named)
        )
        train(*flags)
    assert "To finish it" in lmfast("predict", "run", "t.csv", status=1)
    assert "--epochs 2 -> 3" in train(*flags, "--epochs", 3, status=1)
    assert "resuming" in train(*flags)
    assert Classifier.open("run").predict(NEW).equals(Classifier.open("whole").predict(NEW))
    assert sorted(os.listdir("run")) == ["000001", "examples", "rows.keys", "trained.keys"]


def test_without_a_network_the_error_names_the_ways_out(lmfast, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    out = lmfast("train", FILES / "train.csv", "--label-col", "label", "--model", "not/cached", status=1)
    assert ("--model scratch" in out, "--model FOLDER" in out) == (True, True)


def test_a_corrected_label_is_learnt():
    wrong = DF.assign(label=DF.label.mask(DF.text.str.endswith("oar"), "tree"))
    first, oars = train_classifier(wrong, model=save_bert(), out="run"), DF[DF.text.str.endswith("oar")]
    assert set(first.predict(oars).label) == {"tree"}
    for start in first, "run":
        later = train_classifier(DF, model=start)
        assert later.evaluate(DF).per_label.recall.min() > 0.9
        assert set(later.predict(oars).label) == {"boat"}


@pytest.mark.parametrize(
    "options",
    [{"model": "encoder"}, {"tok": "encoder", "emb_sz": 4, "epochs": 1, "classifier_epochs": 1, "bs": 4, "seq_len": 4}],
)
def test_texts_with_equal_ids_stay_in_one_split(options):
    save_bert()
    df = pd.concat([DF, DF.assign(text=DF.text.str.upper()), DF.assign(text=" " + DF.text)], ignore_index=True)
    with patch.object(training_rows, "Evaluation", wraps=training_rows.Evaluation) as scoring:
        train_classifier(df, valid_pct=0.3, **options)
    assert set(pd.Series(scoring.call_args.args[0]).str.strip().str.lower().value_counts()) == {3}


def test_scores_say_which_model_they_are_of_and_what_it_may_have_seen():
    first = train_classifier(DF, model=save_bert(), out="run")
    assert "After this" in repr(first.validation)
    first.export("export")
    with pytest.warns(UserWarning, match="no record of its training texts"):
        assert "no record" in repr(train_classifier(DF, model="export").validation)
    assert train_classifier(DF, model=first).validation is None
    for classifier in first, Classifier.open("run"):
        with pytest.warns(UserWarning, match="trained on 8 of these texts"):
            assert "trained on 8" in repr(classifier.evaluate([*DF.text[:8], "bun"], [*DF.label[:8], "boat"]))


def test_a_fraction_applies_to_the_head():
    classifier = train_classifier(DF, model=save_bert(), epochs=0, fraction=0.25)
    assert 6 < classifier.memory.n_rows < 15


def test_long_texts_are_counted_once_and_get_small_batches(monkeypatch):
    long = DF.assign(text=DF.text + [" a" * 20, "", "", ""] * 12)
    monkeypatch.setattr("fastai_lmfast.training.encoder.TOKENS_IN_A_BATCH", 64)
    with pytest.warns(UserWarning, match="Truncated") as caught, patch.object(fa.Learner, "fit", autospec=True) as fit:
        classifier = train_classifier(long, model=save_bert(), epochs=1)
        classifier.predict(long[:8])
    messages = [str(warning.message) for warning in caught if "Truncated" in str(warning.message)]
    assert messages == [f"Truncated {n} texts to the 16 tokens that are read." for n in (12, 2)]
    assert fit.call_args.args[0].dls.train.bs == 4


def test_a_run_keeps_untrained_weights_in_their_own_precision(monkeypatch):
    monkeypatch.setattr("fastai_lmfast.pretrained.encoder.LARGE_VOCAB", 10)
    bert().bfloat16().save_pretrained(save_bert())
    classifier = train_classifier(DF, model="encoder", epochs=1, valid_pct=0, out="run")
    weights = Checkpoint.open("run").weights
    assert weights["bert.embeddings.word_embeddings.weight"].dtype == torch.bfloat16
    assert weights["bert.encoder.layer.0.output.dense.weight"].dtype == torch.float32
    Classifier.open("run").export("export")
    assert by_pipeline("export", NEW) == pytest.approx(probs_in(classifier.predict(NEW)), abs=1e-5)


def test_measurements_are_not_taken_for_classes():
    with pytest.raises(ValueError, match=r"regression.*RegressionBlock"):
        train_classifier(FILES / "scores.csv", label_col="score", model="never loaded")
    stars = train_classifier(DF.assign(label=np.arange(48) % 5 + 1.0), model=save_bert())
    assert stars.labels == [1, 2, 3, 4, 5]


def test_wrong_labels_come_first_with_the_users_index():
    df = DF.sample(frac=1, random_state=0).rename(index="row {}".format)
    df.loc[["row 3", "row 40"], "label"] = ["tree", "boat"]
    df.loc["unlabelled"], df.loc["blank"] = ["a sail", None], ["", "boat"]
    suspects = find_label_errors(df, label_col="label", model=save_bert())
    assert list(suspects) == ["text", "label", "suggested", "label_probability"]
    assert (set(suspects.index[:2]), list(suspects.index[-2:])) == ({"row 3", "row 40"}, ["unlabelled", "blank"])
    assert suspects.suggested[["row 3", "row 40", "unlabelled", "blank"]].tolist() == ["boat", "tree", "boat", ""]
    assert suspects.text.equals(df.text[suspects.index])
    tags = find_label_errors(df[:-2].assign(label=df.label + " any"), model="encoder", label_delim=" ")
    assert set(tags.index[:2]) == {"row 3", "row 40"}


def test_no_row_is_scored_by_a_head_that_saw_it_or_its_copy():
    rng = np.random.default_rng(0)
    df = pd.DataFrame(
        {"text": [" ".join(rng.choice(WORDS[5:], 8)) for _ in range(60)], "label": rng.choice(["a", "b"], 60)}
    )
    suspects = find_label_errors(pd.concat([df, df.assign(text=df.text.str.upper())]), model=save_bert())
    assert (suspects.label == suspects.suggested).mean() < 0.7


@pytest.mark.slow
def test_a_sentence_encoder_is_read_as_it_declares(data):
    train, test = (pd.read_csv(data / f"banking77/{name}.csv") for name in ("train", "test"))
    few = train.groupby("category").sample(5, random_state=0)
    classifier = train_classifier(few, label_col="category", model="sentence-transformers/all-MiniLM-L6-v2")
    assert classifier.evaluate(test).accuracy > 0.78
