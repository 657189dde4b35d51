"""A transformers encoder as a classifier: the Learner, `Classifier` and the commands."""

import json
import os
import shutil
from pathlib import Path

import fastai.text.all as fa
import numpy as np
import pandas as pd
import pytest
import torch
import transformers
from helpers import GOLDEN
from hypothesis import given, settings
from hypothesis import strategies as st
from learners import Crash, classifier, frame
from test_labels import FILES
from test_using import rows_in
from tiny import TOPICS, WORDS, bert, bert_tok, topic_rows

from fastai_lmfast import (
    Checkpoint,
    Classifier,
    DataFraction,
    FastStep,
    FastTextDataLoaders,
    LazyCheckpoint,
    SaveCheckpoint,
    sequence_classifier_learner,
)
from fastai_lmfast.classifying.evaluation import Evaluation
from fastai_lmfast.cli.main import main
from fastai_lmfast.data.store_text import text_keys
from fastai_lmfast.pretrained.head import places_by_label
from fastai_lmfast.training.split import join_copies, split_rows

DF = pd.DataFrame(topic_rows(), columns=["text", "label"])
NEW = ["the oak", "a sail", "the " * 40 + "oar", "zebra"]


def learner(df=DF, model=None, data=None, **options):
    dls = FastTextDataLoaders.from_df(df, **{"tok_tfm": bert_tok(), "bs": 8, "seed": 0} | (data or {}))
    return sequence_classifier_learner(dls, model or bert(), **options).remove_cb(fa.ProgressCallback)


def by_pipeline(folder, texts):
    said = transformers.pipeline("text-classification", folder, device="cpu")(texts, top_k=None, truncation=True)
    return np.array([[o["score"] for o in sorted(row, key=lambda o: o["label"])] for row in said])


texts = st.lists(st.sampled_from(WORDS[:-1]), min_size=1, max_size=20).map(" ".join)


@settings(max_examples=12)
@given(st.lists(st.tuples(texts, texts), min_size=1, max_size=5), st.booleans(), st.sampled_from(["left", "right"]))
def test_the_model_gets_the_tokenizers_own_input(pairs, is_pair, side):
    tok, seen = bert_tok(truncation_side=side), []
    pairs = [(a.replace("[SEP]", "a") if is_pair else a, b) for a, b in pairs] * 2
    df = pd.DataFrame(pairs, columns=["text", "other"]).assign(label="a", is_valid=np.arange(len(pairs)) > 0)
    df = pd.concat([df[:1].assign(label="b"), df], ignore_index=True)
    data = {"tok_tfm": tok, "text_col": ["text", "other"][: 1 + is_pair], "label_col": "label", "valid_col": "is_valid"}
    learn = learner(df, data=data | {"bs": 2, "val_bs": 99})
    learn.model.bert.register_forward_pre_hook(lambda m, args, named: seen.append((args[0], named)), with_kwargs=True)
    learn.validate()
    expected = tok([o if is_pair else o[0] for o in pairs[1:]], padding=True, truncation=True)
    ((ids, named),) = seen
    types = torch.zeros_like(ids) if named["token_type_ids"] is None else named["token_type_ids"]
    rows = zip(ids.tolist(), named["attention_mask"].tolist(), types.tolist())
    assert sorted(rows) == sorted(zip(expected.input_ids, expected.attention_mask, expected.token_type_ids))


def test_fastais_whole_workflow(capsys):
    dls = FastTextDataLoaders.from_df(DF, tok_tfm=bert_tok(), bs=8, seed=0)
    learn = sequence_classifier_learner(dls, bert(), metrics=fa.accuracy, cbs=FastStep())
    before = [p.clone() for p in learn.model.parameters()]
    learn.freeze()
    learn.fit(1, 1e-2, cbs=DataFraction(0.5))
    changed = [n for (n, p), old in zip(learn.model.named_parameters(), before) if not torch.equal(p, old)]
    assert {name.rpartition(".")[0] for name in changed} == {"bert.pooler.dense", "classifier"}
    learn.lr_find(num_it=15, show_plot=False, suggest_funcs=None)
    learn.fine_tune(12, 1e-2, lr_mult=1, cbs=SaveCheckpoint("run"))
    learn.calibrate()
    learn.fit(1, 0, cbs=SaveCheckpoint("run"))
    assert learn.validate()[1] == 1
    learn.show_results(max_n=2)
    interp = fa.ClassificationInterpretation.from_learner(learn)
    assert np.trace(interp.confusion_matrix()) == len(dls.valid_ds)
    interp.plot_top_losses(2)
    probs = learn.get_preds(dl=dls.test_dl(NEW))[0].numpy()  # by the loaders that it was given
    assert learn.predict(NEW[0])[0] == "tree"
    learn.save_pretrained("folder")
    learn.export()
    assert by_pipeline("folder", NEW) == pytest.approx(probs, abs=1e-5)
    assert fa.load_learner("export.pkl").predict(NEW[2])[2].numpy() == pytest.approx(probs[2], abs=1e-5)
    for source in "run", "folder", "export.pkl":
        assert Classifier.open(source).predict(NEW).filter(like="p_").to_numpy() == pytest.approx(probs, abs=1e-5)
    assert learner(model=bert(1), metrics=fa.accuracy, cbs=LazyCheckpoint("run")).validate()[1] == 1


class CrashAt(fa.Callback):
    order = 200

    def __init__(self, step):
        self.step = step

    def after_batch(self):
        if self.training and self.train_iter == self.step:
            raise Crash


def test_resuming_is_bit_for_bit():
    def fitted(folder, *cbs):
        (learn := learner()).fit_one_cycle(2, 1e-2, cbs=[SaveCheckpoint(folder, every=1), *cbs])
        return torch.nn.utils.parameters_to_vector(learn.model.parameters())

    with pytest.raises(Crash):
        fitted("run", CrashAt(6))
    assert torch.equal(fitted("run"), fitted("other"))


@pytest.mark.parametrize("kind", ["several", "number", "pair"])
def test_other_kinds_of_data_give_what_the_pipeline_gives(kind):
    df, new, data = DF, NEW, {}
    if kind == "several":
        df, data = DF.assign(label=DF.label + ["", " short"] * (len(DF) // 2)), {"label_delim": " "}
    elif kind == "number":
        df, data = DF.assign(label=DF.text.str.len() / 10), {"y_block": fa.RegressionBlock}
    else:
        df, new, data = DF.assign(other="a bun"), [(o, "flour") for o in NEW], {"text_col": ["text", "other"]}
    (learn := learner(df, data=data)).fit(1, 1e-2, cbs=SaveCheckpoint("run"))
    (opened := Classifier.open("run")).export("folder")
    expected = learn.get_preds(dl=learn.dls.test_dl(new))[0].numpy()
    columns = opened.predict(new).filter(regex="^p_" if opened.labels else "label").to_numpy()
    assert columns == pytest.approx(expected, abs=1e-5)
    given = [{"text": a, "text_pair": b} for a, b in new] if kind == "pair" else new
    assert by_pipeline("folder", given) == pytest.approx(expected, abs=1e-5)
    assert Classifier.open("folder").predict(new).equals(opened.predict(new))


@pytest.mark.parametrize("family", ["distilbert", "xlm-roberta", "electra", "modernbert"])
def test_a_head_is_fitted_on_other_families(family):
    sizes = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "initializer_range": 0.1}
    config = transformers.AutoConfig.for_model(family, vocab_size=len(WORDS), pad_token_id=0, **sizes)
    torch.manual_seed(0)
    tok = bert_tok(model_input_names=["input_ids", "attention_mask"])
    learn = learner(model=transformers.AutoModel.from_config(config), data={"tok_tfm": tok}, metrics=fa.accuracy)
    learn.fit_head()
    assert learn.validate(0)[1] == 1
    loss = learn.validate()[0]
    learn.calibrate()
    assert learn.validate()[0] != loss


def test_wrong_data_is_refused():
    with pytest.raises(ValueError, match="tok_tfm"):
        learner(data={"tok_tfm": None})
    with pytest.raises(ValueError, match="past the model's limit of 24"):
        learner(max_len=25)
    with pytest.raises(TypeError, match="classifier's loaders"):
        learner(data={"is_lm": True, "seq_len": 4, "bs": 2})


@given(st.lists(st.integers(0, 3), min_size=1, max_size=80), st.integers(0, 9))
def test_a_fold_keeps_each_labels_share(labels, seed):
    is_held = places_by_label(labels, np.arange(len(labels)), seed) % 5 == 0
    assert all(abs(np.sum(np.array(labels)[is_held] == o) - labels.count(o) / 5) < 1 for o in labels)


def test_the_scores_and_their_report():
    probs = np.array([[0.9, 0.1], [0.4, 0.6], [0.2, 0.8], [0.7, 0.3]])
    scores = Evaluation(["a", "<b>\x1b", "c", "d"], [["x"], ["x"], ["$y$"], ["z"]], probs, ["x", "$y$"])
    assert (scores.accuracy, scores.macro_f1) == pytest.approx((0.5, (1 / 2 + 2 / 3) / 3))
    assert scores.calibration_error == pytest.approx((0.1 + 0.6 + 0.2 + 0.7) / 4)
    assert scores.confusion.to_numpy().tolist() == [[1, 1, 0], [0, 1, 0], [1, 0, 0]]
    assert scores.errors.text.tolist() == ["d", "<b>\x1b"]
    assert ("<b>" in (page := scores._repr_html_()), "<img" in page, "\x1b" in repr(scores)) == (False, True, False)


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
    assert "--lr None -> 0.1" in train("--lr", 0.1, status=1)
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


def test_a_later_run_adds_a_label_and_forgets_none(train):
    train()
    pd.DataFrame(topic_rows(["cake"]), columns=["story", "topic"]).to_csv("more.csv", index=False)
    train("--model", "run", "--out", "run2", file="more.csv")
    later = Classifier.open("run2")
    assert later.labels == list(TOPICS)
    assert later.evaluate(*zip(*topic_rows(TOPICS))).per_label.recall.min() > 0.85


def table_of(rows, name):
    pd.DataFrame(rows, columns=["story", "topic"]).to_csv(name, index=False)
    return name


def test_a_file_that_has_grown_teaches_its_new_label(train):
    train("--epochs", 0)
    out = train("--model", "run", "--out", "run2", file=table_of(topic_rows(TOPICS), "grown.csv"))
    assert ("on 5 validation texts" in out, "leaves 2 labels untested" in out, "only a head" in out) == (True,) * 3
    assert Classifier.open("run2").evaluate(*zip(*topic_rows(TOPICS))).per_label.recall.min() > 0.85


def test_a_label_without_texts_outlives_fine_tuning_and_the_run_after_it(train):
    train()
    cakes = table_of(topic_rows(["cake"]), "cakes.csv")
    train("--model", "run", "--out", "run2", "--epochs", 1, "--valid-pct", 0, file=cakes)
    assert Checkpoint.open("run2").meta["fine-tuned"]
    train("--model", "run2", "--out", "run3", file=cakes)
    assert Classifier.open("run3").evaluate(*zip(*topic_rows(TOPICS))).per_label.recall.min() > 0.85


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


@settings(max_examples=40)
@given(st.lists(st.tuples(st.integers(0, 15), st.booleans()), min_size=2, max_size=50), st.integers(0, 12))
def test_no_copy_or_known_text_validates_and_each_label_is_trained_on(chosen, n_known):
    numbers, is_chosen = map(np.array, zip(*chosen))
    frame = pd.DataFrame({"text": list(map(str, numbers)), "labels": [[str(n % 3)] for n in numbers]})
    known = list(map(str, range(n_known)))
    split_rows(frame, is_chosen, text_keys(known))
    join_copies(frame, text_keys(frame.text))
    valid, train = frame[frame.is_valid], frame[~frame.is_valid]
    assert not set(valid.text) & {*train.text, *known}
    assert set(train.labels.str[0]) == set(frame.labels.str[0])


def test_the_guards_of_a_run(train, capsys):
    shutil.copy("t.csv", "copy.csv")
    flags = "--valid copy.csv --text-col story --label-col topic --model encoder --epochs 0 --out run"
    assert main(f"train t.csv {flags}".split()) == 0
    assert "--valid has 48 texts that the model is trained on" in capsys.readouterr().err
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
        crashing.setattr(fa.Learner, "fit", lambda *args, cbs, **named: fit(*args, cbs=[*cbs, CrashAt(6)], **named))
        train(*flags)
    assert "To finish it" in lmfast("predict", "run", "t.csv", status=1)
    assert "--epochs 2 -> 3" in train(*flags, "--epochs", 3, status=1)
    assert "resuming" in train(*flags)
    assert Classifier.open("run").predict(NEW).equals(Classifier.open("whole").predict(NEW))
    assert sorted(os.listdir("run")) == ["000001", "examples", "trained.keys"]


def test_without_a_network_the_error_names_the_ways_out(lmfast, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    out = lmfast("train", FILES / "train.csv", "--label-col", "label", "--model", "not/cached", status=1)
    assert ("--model scratch" in out, "--model FOLDER" in out) == (True, True)


def test_an_awd_lstm_goes_on_with_new_labels_and_is_exported(lmfast):
    shared = "--label-col", "label", "--classifier-epochs", 1, "--bs", 4, "--valid-pct", 0.25
    lmfast("train", FILES / "train.csv", *shared, "--emb-sz", 4, "--n-hid", 4, "--epochs", 1, "--out", "run")
    lmfast(
        "train",
        FILES / "old.csv",
        *shared,
        "--text-col",
        "story",
        "--model",
        "run",
        "--classifier-lr",
        1e-9,
        "--out",
        "run2",
    )
    old, new = Checkpoint.open("run"), Checkpoint.open("run2")
    assert (new.labels, new.get_preprocessor()) == (["boat", "cake", "food", "tree"], old.get_preprocessor())
    for name in "0.module.encoder.weight", "1.layers.0.2.weight":
        assert torch.allclose(new.weights[name], old.weights[name], atol=1e-6)
    lmfast("export", "run2", "folder")
    said = Classifier.open("run2").predict(["the sail is up"]).filter(like="p_").to_numpy()[0]
    assert fa.load_learner("folder/export.pkl").predict("the sail is up")[2].numpy() == pytest.approx(said, abs=1e-6)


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
