"""`train_classifier` and `train_language_model`: their arguments, their runs, and their likeness to the command."""

import os
import tempfile
from contextlib import contextmanager
from functools import cache
from pathlib import Path

import fastai.text.all as fa
import pandas as pd
import pytest
import torch
from helpers import flip
from hypothesis import example, given, settings
from hypothesis import strategies as st
from learners import Crash
from tiny import DF, NEW, chat_tok, llama, save_bert, topic_rows

from fastai_lmfast import (
    Checkpoint,
    CheckpointError,
    Classifier,
    SourceError,
    generate,
    train_classifier,
    train_language_model,
    use_settings,
    verify_saved,
)

LSTM = {"emb_sz": 4, "n_hid": 4, "n_layers": 1, "bs": 4, "seq_len": 4, "epochs": 1}
CHATS = [{"prompt": f"{'a ' * i}{word}", "completion": "the boat"} for i in range(6) for word in ("sail", "wave")]


def save_llama(folder="llama"):
    for part in llama(len(chat_tok())), chat_tok():
        part.save_pretrained(folder)
    return folder


def flags(options):
    return [word for name, value in options.items() for word in (f"--{name.replace('_', '-')}", value)]


def weights_of(model):
    return torch.cat([tensor.flatten().double() for tensor in model.state_dict().values()]).tolist()


@contextmanager
def stopped_after(n_batches, monkeypatch):
    one_batch, left = fa.Learner.one_batch, [n_batches]

    def counting(learn, *args):
        left[0] -= learn.training
        if left[0] < 0:
            raise Crash
        one_batch(learn, *args)

    with monkeypatch.context() as patch, pytest.raises(Crash):
        patch.setattr(fa.Learner, "one_batch", counting)
        yield


@pytest.mark.parametrize(
    "options", [{"model": "encoder", "epochs": 2, "bs": 8, "lr": 0.01}, LSTM | {"classifier_epochs": 1}]
)
def test_the_call_and_the_command_give_one_classifier_and_resume_each_other(options, lmfast, monkeypatch, capsys):
    save_bert()
    DF.to_csv("t.csv", index=False)
    options = options | {"label_col": "label", "seed": 3, "every": 1}
    fa.set_seed(9)  # which must decide nothing, and be left as it is
    state, before = torch.get_rng_state(), {*os.listdir(), "cache"}
    expected = train_classifier(DF.set_axis(DF.index + 100), **options)
    assert (torch.equal(state, torch.get_rng_state()), set(os.listdir()), expected.path) == (True, before, None)
    with stopped_after(6, monkeypatch):
        train_classifier(DF, out="a", **options)
    printed = lmfast("train", "t.csv", *flags(options), "--out", "a")
    assert ("resuming" in printed, repr(expected.validation).partition(";")[0] in printed) == (True, True)
    with stopped_after(6, monkeypatch):
        lmfast("train", "t.csv", *flags(options), "--out", "b")
    resumed = train_classifier(DF, out="b", **options)
    assert "resuming" in capsys.readouterr().out
    again = train_classifier(DF, out="a", **options)
    assert again.validation.to_dict() == resumed.validation.to_dict() == expected.validation.to_dict()
    assert set(expected.validation.errors.index) <= set(DF.index + 100)
    for classifier in resumed, again, Classifier.open("b"):
        assert classifier.predict(NEW).equals(expected.predict(NEW))


@pytest.mark.parametrize("is_chat", [False, True])
def test_the_call_and_the_command_give_one_language_model(is_chat, lmfast, monkeypatch):
    records = CHATS if is_chat else DF.to_dict("records")
    options = ({"model": save_llama(), "lora": 2, "epochs": 2} if is_chat else LSTM) | {"every": 1}
    pd.DataFrame(records).to_json("t.jsonl", orient="records", lines=True)
    expected = train_language_model(records, **options)
    with stopped_after(4, monkeypatch):
        train_language_model(pd.DataFrame(records), out="run", **options)
    assert "resuming" in lmfast("train", "t.jsonl", *flags(options), "--out", "run", "--words", 0)
    torch.testing.assert_close(dict(Checkpoint.open("run").weights), dict(expected.model.state_dict()), atol=0, rtol=0)
    assert generate(expected, "a sail", 4, temperature=0) == generate("run", "a sail", 4, temperature=0)
    before = weights_of(expected.model)
    further = train_language_model(iter(records), model=expected, epochs=1, bs=2, valid_pct=0)
    assert weights_of(expected.model) == before != weights_of(further.model)


def test_a_classifier_in_memory_and_its_run_are_the_same_start(lmfast):
    first, more = (
        train_classifier(DF, model=save_bert(), out="run"),
        pd.DataFrame(topic_rows(["boat", "tree", "cake"]), columns=DF.columns),
    )
    before = first.predict(NEW)
    later = train_classifier(more, model=first, out="run2")
    more.to_csv("more.csv", index=False)
    assert "already finished" in lmfast("train", "more.csv", "--label-col", "label", "--model", "run", "--out", "run2")
    assert train_classifier(more, model="run").predict(NEW).equals(later.predict(NEW))
    assert first.predict(NEW).equals(before)


# Each kind of model with the least that trains it, and for each argument a value that differs from those.
KINDS = {
    "encoder": {"model": "encoder", "epochs": 1, "lr": 0.01, "valid_pct": 0, "bs": 8},
    "head": {"model": "encoder", "epochs": 0},
    "ulmfit": LSTM | {"classifier_epochs": 1},
    "lstm classifier": {"model": "ulmfit", "classifier_epochs": 1, "bs": 4},
    "lstm": LSTM,
    "trained lstm": {"model": "ulmfit/lm", "epochs": 1, "bs": 4, "seq_len": 4},
    "causal": {"model": "llama", "epochs": 1, "bs": 4, "seq_len": 8},
    "chat": {"model": "llama", "epochs": 1},
}
TABLE = pd.DataFrame(
    [("the " * 5 * i + text, label) for i, (text, label) in zip([0, 1, 2] * 16, topic_rows())], columns=DF.columns
)
ARGUMENTS = {
    "valid": TABLE[:6].assign(text=TABLE.text[:6] + " bun"), "valid_pct": 0.4, "stable_split": True, "epochs": 2,
    "lr": 0.003, "bs": 3, "seq_len": 9, "fraction": 0.5, "lora": 2, "emb_sz": 6, "n_hid": 6, "n_layers": 2,
    "negatives": 2, "classifier_epochs": 2, "unlabelled": ["a bun and a bun and a bun"], "classifier_lr": 0.001,
    "too_long": "cut", "seed": 1, "label_delim": "a", "labels_from_folders": True, "tok": "encoder", "min_freq": 9,
    "max_vocab": 3, "sample": 0.5, "mark_fields": True, "articles": "line", "encoding": "cp1252", "header": None,
    "field": "rows", "prompt_col": "text", "rules": [str.upper],
}  # fmt: skip


def trained(kind, **changes):
    options = KINDS[kind] | changes
    if kind in ("encoder", "head", "ulmfit", "lstm classifier"):
        return train_classifier(TABLE, **options).predict(NEW).to_json()
    return weights_of(train_language_model(CHATS if kind == "chat" else TABLE, **options).model)


trained_as_usual = cache(trained)


@cache
def models():
    "A folder with a model of each kind to start from."
    folder = Path(tempfile.mkdtemp(dir=Path.cwd()))
    save_bert(folder / "encoder"), save_llama(folder / "llama")
    train_classifier(TABLE[::2], out=folder / "ulmfit", **KINDS["ulmfit"])
    return folder


@settings(max_examples=int(os.environ.get("N_ARGUMENTS", 40)))
@given(st.sampled_from(list(KINDS)), st.sampled_from(list(ARGUMENTS)))
@example("encoder", "unlabelled")
@example("head", "fraction")
@example("lstm classifier", "epochs")
def test_an_argument_changes_the_result_or_is_an_error(kind, name):
    os.chdir(models())
    changes = {name: ARGUMENTS[name]}
    if (kind, name) == ("encoder", "stable_split"):  # which needs a split
        changes["valid_pct"] = 0.3
    if (kind, name) == ("chat", "too_long"):  # which needs a conversation that is
        changes["seq_len"] = 16
    if (kind, name) == ("chat", "valid"):
        changes["valid"] = CHATS[:2]
    if (kind, name) == ("head", "epochs"):  # with validation rows, the head alone may be kept as the better
        changes["valid_pct"] = 0
    if name == "n_hid":  # a single layer has the embedding's width
        changes["n_layers"] = 2
    with use_settings(progress=False):
        try:
            result = trained(kind, **changes)
        except (ValueError, TypeError, SourceError) as e:
            assert name in str(e) or "model" in str(e)
        else:
            assert result != trained_as_usual(kind)


@pytest.mark.parametrize(
    "flag", ["--unlabelled t.csv", "--lang de", "--sample 0.5", "--negatives 0", "--classifier-lr 1"]
)
def test_no_flag_but_model_chooses_the_kind_of_model(flag, lmfast):
    DF.to_csv("t.csv", index=False)
    message = lmfast("train", "t.csv", "--label-col", "label", *flag.split(), status=1)
    assert "a pretrained encoder" in message
    assert "--model scratch" in message


def test_a_folder_with_another_model_is_refused_before_any_training(capsys):
    train_classifier(DF, model=save_bert()).export("export")
    capsys.readouterr()
    for out in "export", "encoder":
        with pytest.raises(CheckpointError, match="Choose another out="):
            train_classifier(DF, model="encoder", out=out, resume=False)
    with pytest.raises(CheckpointError, match="exported model"):
        train_language_model(CHATS, model=save_llama(), out="llama")
    assert "epoch" not in capsys.readouterr().out
    Path("mine/tuning").mkdir(parents=True)
    Path("mine/tuning/.notes").touch()
    with pytest.raises(CheckpointError, match="is not a run's"):
        train_classifier(DF, model="encoder", out="mine")
    assert os.listdir("mine/tuning") == [".notes"]


@pytest.mark.parametrize(
    ("kind", "failing"), [("encoder", {"lr": 1e30}), ("encoder", {"seq_len": 999}), ("ulmfit", {"classifier_lr": 1e30})]
)
def test_a_run_is_set_aside_only_once_its_successor_is_saved(kind, failing, monkeypatch):
    save_bert()
    old = trained(kind, out="run")
    Path("run/notes.txt").touch()
    with pytest.raises(ValueError, match=f"{next(iter(failing))}="):
        trained(kind, out="run", resume=False, **failing)
    kept = "run/superseded/run-1" if Path("run/superseded").exists() else "run"  # once a language model was saved
    assert Classifier.open(kept).predict(NEW).to_json() == old
    with stopped_after(3, monkeypatch):
        trained(kind, out="run", resume=False, seed=1, every=1)
    assert Classifier.open("run/superseded/run-1").predict(NEW).to_json() == old
    assert (
        trained(kind, out="run", seed=1)
        == trained(kind, seed=1)
        == Classifier.open("run").predict(NEW).to_json()
        != old
    )
    assert ({"notes.txt", "next"} & set(os.listdir("run")), len(verify_saved("run")) > 1) == ({"notes.txt"}, True)


@pytest.mark.parametrize("n_renames", range(6))
def test_a_kill_while_a_run_is_set_aside_loses_nothing(n_renames, monkeypatch):
    def renaming(*paths, **options):
        left[0] -= "run" in Path(paths[0]).parts
        if left[0] == -1:
            raise Crash
        return rename(*paths, **options)

    left, rename, old = [n_renames], os.rename, trained("ulmfit", out="run")
    with monkeypatch.context() as patch, pytest.raises(Crash):
        patch.setattr(os, "rename", renaming)
        trained("ulmfit", out="run", seed=1)
    assert trained("ulmfit", out="run", seed=1) == trained_as_usual("ulmfit", seed=1)
    assert Classifier.open("run/superseded/run-1").predict(NEW).to_json() == old


def test_verify_reads_all_of_an_encoders_run():
    train_classifier(DF, model=save_bert(), out="run")
    for file in "run/trained.keys", "run/examples/weights.safetensors":
        flip(file, -1)
        with pytest.raises(CheckpointError, match="damaged"):
            verify_saved("run")
        flip(file, -1)


def test_one_setting_silences_a_call(capfd):
    save_bert()
    capfd.readouterr()
    with use_settings(progress=False):
        train_classifier(DF, model="encoder", epochs=1, out="run").export("export")
        train_language_model(DF, **LSTM)
    assert capfd.readouterr() == ("", "")


def test_a_notebook_gets_fastais_own_table(monkeypatch):
    seen = []
    monkeypatch.setattr("fastai_lmfast.training.fitting.can_redraw", lambda stream: True)
    monkeypatch.setattr(fa.ProgressCallback, "_write_stats", lambda cb, row: seen.append(list(row)))
    train_classifier(DF, model=save_bert(), epochs=1, valid_pct=0)
    assert seen[0] == ["epoch", "train_loss", "time"]
