"""A script is edited and run again: it ends with the weights that it would give in an empty folder."""

import contextlib
import os
import sys
import tempfile
from pathlib import Path

import fastai.text.all as fa
import numpy as np
import pytest
import torch
from helpers import random_store, run
from hypothesis import example, given, settings
from hypothesis import strategies as st
from learners import Crash, bigram, frame, lm, weights

from fastai_lmfast import (
    Checkpoint,
    CheckpointError,
    FastLMDataLoaders,
    FastTextBlock,
    SaveCheckpoint,
    describe_saved,
    verify_saved,
)
from fastai_lmfast.common.fingerprint import fingerprint
from fastai_lmfast.resume.user_code import user_fingerprint

EVENTS = ["before_fit", "before_epoch", "before_train", "before_batch", "after_pred", "after_loss", "after_backward"]
EVENTS += ["before_step", "after_step", "after_batch", "after_train", "before_validate", "after_epoch", "after_fit"]


def shrinking(event, factor):
    def shrink(cb):
        cb.model.weight.data.mul_(factor)

    return fa.Callback(**{event: shrink})


class StopAt(fa.Callback):
    def __init__(self, step):
        self.step = step

    def after_step(self):
        if self.train_iter == self.step:
            raise fa.CancelFitException


# Each makes one of two variants of a callback.
CALLBACKS = {
    "short": lambda n: fa.ShortEpochCallback(0.3 * n),
    "early": lambda n: fa.EarlyStoppingCallback(min_delta=9, patience=n),
    "plateau": lambda n: fa.ReduceLROnPlateau(min_delta=9, factor=3 * n),
    "clip": lambda n: fa.GradientClip(0.001 * n),
    "accumulate": lambda n: fa.GradientAccumulation(4 + 4 * n),
    "schedule": lambda n: fa.ParamScheduler({"wd": fa.SchedLin(0, n)}),
    "best": lambda n: fa.SaveModelCallback(comp=[np.less, np.greater][n - 1]),
    "stop": lambda n: StopAt(2 * n),
    **{event: lambda n, event=event: shrinking(event, 1 - 0.1 * n) for event in EVENTS},
}
# These decide only where a fit ends, so an unfinished fit may resume with or without them.
ONLY_END_A_FIT = {"early", "best"}


def new_learner():
    fa.set_seed(0)
    store = random_store(12, longest=14)
    return bigram(FastLMDataLoaders.from_store(store, store, bs=4, seq_len=7)).remove_cb(fa.ProgressCallback)


def script(stages, folder, stop=None):
    "The Learner after the `stages`, and how many batches each trained. The power fails after `stop` batches."
    learn, trained, ends = new_learner(), [], []

    def one_batch(i, batch):
        if learn.training and sum(trained) == stop:
            raise Crash
        trained[-1] += learn.training
        fa.Learner.one_batch(learn, i, batch)

    learn.one_batch = one_batch
    with contextlib.suppress(Crash):
        for lr, name, variant in stages:
            trained.append(0)
            cbs = [CALLBACKS[name](variant)] if name else []
            learn.fit(3, lr, cbs=cbs + ([SaveCheckpoint(folder, every=2)] if folder else []))
            ends.append(learn.model.weight.tolist())
    return trained, ends


stages = st.tuples(st.sampled_from([0.1, 0.2]), st.sampled_from([None, None, *CALLBACKS]), st.sampled_from([1, 2]))


@settings(max_examples=int(os.environ.get("N_SCRIPTS", 30)))
@given(st.lists(stages, min_size=1, max_size=3), st.integers(0, 2), stages, st.none() | st.integers(0, 30))
@example([(0.1, "short", 1)], 0, (0.1, None, 1), None)
@example([(0.1, "before_epoch", 2), (0.1, "plateau", 2)], 0, (0.2, "stop", 2), None)
@example([(0.1, "early", 1)], 0, (0.1, None, 1), None)
@example([(0.1, None, 1)], 0, (0.1, "plateau", 1), 9)
@example([(0.1, "stop", 1), (0.1, None, 1)], 1, (0.2, None, 1), None)
@example([(0.1, "after_fit", 1), (0.1, "before_train", 1)], 1, (0.1, "before_train", 1), 15)
def test_an_edited_script_gives_the_weights_of_an_empty_folder(before, at, stage, stop):
    at, folder = at % len(before), Path(tempfile.mkdtemp(dir="."))
    after = [*before[:at], stage, *before[at + 1 :]]
    _, finished = script(before, folder, stop)
    try:
        trained, ends = script(after, folder)
    except CheckpointError as e:
        is_last_cancelled = before[len(finished) - 1][1] == "stop"
        assert "unfinished" in str(e)
        assert after != before
        assert at == len(finished) or (is_last_cancelled and at == len(finished) - 1)
    else:
        if at != len(finished) or not {before[at][1], stage[1]} & ONLY_END_A_FIT:
            assert ends == script(after, None)[1]
            assert Checkpoint.open(folder).weights["weight"].tolist() == ends[-1]
        assert not any(n for n, (_, name, _) in zip(trained[: min(at, len(finished))], before) if name != "stop")
    stored = [Checkpoint.open(path.parent).weights["weight"].tolist() for path in folder.rglob("manifest.json")]
    assert all(end in stored for end, (_, name, _) in zip(finished, before) if name != "stop")


THREE = [(0.1, None, 1)] * 3


def test_the_last_of_three_stages_is_trained_again_and_set_aside(capsys):
    old = script(THREE, "run")[1][-1]
    capsys.readouterr()
    assert script([*THREE[:2], (0.2, None, 1)], "run")[0] == [0, 0, 12]
    (line,) = [line for line in capsys.readouterr().out.splitlines() if "again" in line]
    assert "lr 0.1 -> 0.2" in line
    assert line.endswith("run/superseded.")
    assert Checkpoint.open("run/superseded").weights["weight"].tolist() == old
    assert "superseded stage 3" in describe_saved("run").partition("MB")[0]
    assert len(verify_saved("run")) == 6


def test_each_way_out_of_a_refusal_keeps_the_earlier_stages():
    edited = [THREE[0], (0.2, None, 1)]
    script(THREE, "run", stop=17)
    with pytest.raises(CheckpointError, match=r"Fit 2 is unfinished.*lr 0.1 -> 0.2.*resume=False") as refusal:
        script(edited, "run")
    fa.shutil.copytree("run", "copy")
    for name in fa.re.findall(r"\d{6}", str(refusal.value).partition("move")[2].partition("out of")[0]):
        fa.shutil.rmtree(f"run/{name}")
    trained, ends = script(edited, "run")
    assert trained == [0, 12]
    (learn := new_learner()).fit(3, 0.1, cbs=SaveCheckpoint("copy"))
    learn.fit(3, 0.2, cbs=SaveCheckpoint("copy", resume=False))
    assert script(edited, "copy") == ([0, 0], ends)


@pytest.mark.parametrize("n_renames", range(5))
def test_a_kill_while_a_stage_is_set_aside_loses_nothing(n_renames, monkeypatch):
    def renaming(path, target):
        if "superseded" in str(target):
            left.pop()  # until there are none
        return rename(path, target)

    old, edited = script(THREE, "run")[1], [(0.2, None, 1), *THREE[1:]]
    left, rename = [None] * n_renames, Path.rename
    with monkeypatch.context() as patch, pytest.raises(IndexError) if n_renames < 4 else contextlib.nullcontext():
        patch.setattr(Path, "rename", renaming)
        script(edited, "run")
    assert script(edited, "run")[1] == script(edited, None)[1]
    stored = [Checkpoint.open(path).weights["weight"].tolist() for path in verify_saved("run")]
    assert all(end in stored for end in old)


def test_the_best_weights_are_never_a_superseded_stages():
    def best(last_lr):
        learn = new_learner()
        for lr in 0.1, last_lr:
            learn.fit(2, lr, cbs=SaveCheckpoint("run", monitor="valid_loss"))
        return Checkpoint.open("run/best").meta["fit"]

    assert [best(0.1), best(50.0), best(0.05)] == [2, 1, 2]


def test_after_loading_earlier_weights_an_earlier_call_trains():
    def crash(cb):
        raise Crash

    (learn := new_learner()).fit(1, 0.1, cbs=SaveCheckpoint("run"))
    learn.save("s1")
    with pytest.raises(Crash):
        learn.fit(2, 0.2, cbs=[SaveCheckpoint("run"), fa.Callback(after_epoch=crash)])
    loaded = weights(learn.load("s1"))
    learn.fit(1, 0.1, cbs=SaveCheckpoint("run"))
    assert weights(learn) != loaded


SCRIPT = """
import sys, time
import fastai.text.all as fa, torch
from test_edited_scripts import SaveCheckpoint, FastLMDataLoaders, lm, random_store, weights

losses, totals, PENALTY = [], {"steps": 0}, 0.01

def loss_func(pred, y):
    "DOCSTRING"
    return fa.CrossEntropyLossFlat()(pred, y)  # COMMENT

class Log(fa.Callback):
    "DOCSTRING"
    def __init__(self, sink, weight):
        self.sink, self.weight = sink, weight
        self.started = time.time()

    def after_loss(self):
        if self.training:
            self.sink.append(self.loss.item())
            totals["steps"] += 1
            self.learn.loss_grad += self.weight * PENALTY * self.model[1].decoder.bias.square().sum()

class PowerCut(fa.Callback):
    def after_batch(self):
        if self.training and self.train_iter == 3:
            raise KeyboardInterrupt

dls = FastLMDataLoaders.from_store(random_store(12, longest=14), bs=2, seq_len=7, seed=0)
torch.seed()
learn = fa.language_model_learner(dls, fa.AWD_LSTM, fa.awd_lstm_lm_config | {"emb_sz": 4, "n_hid": 4}, pretrained=False)
learn.loss_func = loss_func
try:
    learn.fit(1, cbs=[SaveCheckpoint(sys.argv[1], every=1), Log(losses, 1)])
    learn.fit(1, cbs=[SaveCheckpoint(sys.argv[1], every=1), Log(losses, 2), *[PowerCut()] * len(sys.argv[2:])])
except KeyboardInterrupt:
    fa.shutil.copytree("run", "copy")
print("RESULT", len(dls.train), len(losses), totals["steps"], hash(tuple(learn.model[1].decoder.bias.tolist())))
"""


def test_an_unseeded_script_that_logs_resumes_after_its_docstrings_change():
    def result(*args, script=SCRIPT):
        return list(map(int, run(script, *args).rpartition("RESULT")[2].split()))

    n_batches, n_losses, n_steps, _ = result("run", "cut")
    assert n_losses == n_steps == n_batches + 3
    resumed = result("run", script="\n\n" + SCRIPT.replace("DOCSTRING", "Another.").replace("COMMENT", "\n\n"))
    assert resumed[1] == n_batches - 2
    assert resumed == result("copy")


def defined(source, has_file):
    "The function `f` of some source code."
    file = Path(tempfile.mkdtemp(dir=".")) / "code.py"
    if has_file:
        file.write_text(source)
    exec(compile(source, str(file), "exec"), namespace := {"__name__": "__main__"})
    return namespace["f"]


@pytest.mark.parametrize("has_file", [False, True])
@pytest.mark.parametrize("digest", [fingerprint, user_fingerprint])
def test_code_is_known_by_what_it_does(digest, has_file):
    plain = "K = 2\ndef f(x):\n    return [K * y for y in x if y in {1, 2}]\n"
    same = 'K = 2\n\ndef f(x: list):\n    "Doc."\n    # A note\n    return [K * y for y in x if y in {1, 2}]\n'
    others = [plain.replace(*edit) for edit in [("K = 2", "K = 3"), ("*", "+"), ("2}", "3}"), (" in {", " not in {")]]
    assert digest(defined(plain, has_file)) == digest(defined(same, has_file))
    assert len({digest(defined(source, has_file)) for source in [plain, *others]}) == 5


def test_a_file_that_is_edited_after_its_import_does_not_speak_for_the_running_code():
    running = defined("def f(x):\n    return x + 1\n", has_file=True)
    Path(running.__code__.co_filename).write_text(edited := "def f(x):\n    return x + 2\n")
    assert fingerprint(running) != fingerprint(defined(edited, has_file=True))


def test_a_digest_of_code_is_the_same_in_every_version_of_python():
    source = "def f(x, n=2):\n    return [f'{y}!' for y in x[1:] if y > n] or (lambda: -n)()\n"
    assert (
        sys.modules["fastai_lmfast.common.fingerprint"].code_digest(defined(source, True).__code__)
        == "b7616ef5d26ee85d"
    )


def test_an_unseeded_splitter_is_named():
    def fit():
        torch.seed()
        block = FastTextBlock.from_df("text", is_lm=True)
        dls = fa.DataBlock(block, get_x=fa.ColReader("text"), splitter=fa.RandomSplitter()).dataloaders(frame(), bs=4)
        lm(dls).fit(2, cbs=[SaveCheckpoint("run"), StopAt(len(dls.train) + 1)])

    fit()
    with pytest.raises(CheckpointError, match=r"unseeded splitter, such as RandomSplitter"):
        fit()
