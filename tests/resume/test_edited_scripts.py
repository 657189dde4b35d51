"""A script is edited and run again: it ends with the weights that it would give in an empty folder."""

import contextlib
import errno
import os
import re
import shutil
import tempfile
from pathlib import Path

import fastai.text.all as fa
import numpy as np
import pytest
import torch
from helpers import random_store, run
from hypothesis import example, given, settings
from hypothesis import strategies as st
from learners import Crash, CrashAt, bigram, frame, lm, weights

from fastai_lmfast import (
    Checkpoint,
    CheckpointError,
    DataFraction,
    FastLMDataLoaders,
    FastTextBlock,
    LazyCheckpoint,
    SaveCheckpoint,
    describe_saved,
    verify_saved,
)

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


def new_learner(seed=0, code=1):
    "`seed` may be as large as an unseeded process's. `code` stands for an edit that no setting shows."
    store = random_store(12, longest=14)
    dls = FastLMDataLoaders.from_store(store, store, bs=4, seq_len=7, seed=0)
    torch.manual_seed(seed)
    model = torch.nn.Sequential(torch.nn.Embedding(24, 24), torch.nn.Dropout(0.2))
    model.weight = model[0].weight
    learn = fa.Learner(dls, model, loss_func=lambda pred, y: fa.CrossEntropyLossFlat()(pred * code, y))
    return learn.remove_cb(fa.ProgressCallback)


def script(stages, folder, stop=None, seed=0, code=1, **options):
    "How many batches each of the `stages` trained, and the weights after it. The power fails after `stop` batches."
    learn, trained, ends = new_learner(seed, code), [], []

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
            learn.fit(3, lr, cbs=cbs + ([SaveCheckpoint(folder, every=2, **options)] if folder else []))
            ends.append(learn.model.weight.tolist())
    return trained, ends


def stored_in(folder):
    return [Checkpoint.open(path).weights["weight"].tolist() for path in verify_saved(folder)]


def new_folder():
    return Path(tempfile.mkdtemp(dir="."))


ENDING = [name for name in CALLBACKS if name != "stop"]  # a run whose last fit is cancelled counts as interrupted
stage = st.tuples(st.sampled_from([0.1, 0.2]), st.sampled_from([None, None, *ENDING]), st.sampled_from([1, 2]))
scripts, UNSEEDED = st.lists(stage, min_size=1, max_size=3), 2**60
many_scripts = settings(max_examples=int(os.environ.get("N_SCRIPTS", 25)))


@many_scripts
@given(scripts, scripts, st.sampled_from([{}, {"code": 2}, {"seed": 1}, {"seed": UNSEEDED}]))
@example([(0.1, None, 1)] * 2, [(0.1, None, 1)], {})
@example([(0.1, "stop", 1), (0.1, None, 1)], [(0.1, "stop", 2), (0.1, None, 1)], {})
@pytest.mark.slow
def test_a_rerun_in_a_finished_folder_gives_the_weights_of_an_empty_one(before, after, edit):
    old = script(before, folder := new_folder())[1]
    trained, ends = script(after, folder, **edit)
    assert (trained, ends) == script(after, None, **edit)
    assert Checkpoint.open(folder).weights["weight"].tolist() == ends[-1]
    assert Checkpoint.open(folder / "superseded").weights["weight"].tolist() == old[-1]
    assert all(end in stored_in(folder / "superseded/run-1") for end in old)


@many_scripts
@given(scripts, st.floats(0, 1), st.sampled_from([(0, 0), (UNSEEDED, UNSEEDED + 1)]), st.booleans())
@example([(0.1, None, 1)] * 2, 0.5, (UNSEEDED, UNSEEDED + 1), False)
@example([(0.1, "after_fit", 1), (0.1, "before_train", 1)], 0.6, (0, 0), True)
def test_a_killed_script_resumes_and_a_changed_one_is_refused(stages, when, seeds, had_finished):
    folder, (first_seed, second_seed) = new_folder(), seeds
    if had_finished:
        script(stages[::-1], folder, code=3)
    n_batches, expected = script(stages, None, seed=first_seed)
    stop = 2 + int(when * (sum(n_batches) - 3))  # the first checkpoint is after two batches
    at = len(script(stages, folder, stop, first_seed)[1])
    changed = [*stages[:at], (0.3, *stages[at][1:]), *stages[at + 1 :]]
    with pytest.raises(CheckpointError, match=r"interrupted.*lr 0\.[12] -> 0.3.*resume=False") as refusal:
        script(changed, folder, seed=second_seed)
    assert ("superseded" in str(refusal.value)) == had_finished
    copy = shutil.copytree(folder, new_folder(), dirs_exist_ok=True)
    assert script(changed, copy, seed=second_seed, resume=False) == script(changed, None, seed=second_seed)
    trained, ends = script(stages, folder, seed=second_seed)
    assert ends == expected
    assert sum(trained) <= sum(n_batches) - stop + 1


@many_scripts
@given(scripts, st.integers(0, 2))
@pytest.mark.slow
def test_with_reuse_no_stage_before_a_changed_one_is_trained(before, at):
    script(before, folder := new_folder())
    after = [(0.3, *stage[1:]) if i == at else stage for i, stage in enumerate(before)]
    (trained, ends), (n_batches, expected) = script(after, folder, reuse=True), script(after, None)
    assert ends == expected
    assert trained == [n * (i >= at) for i, n in enumerate(n_batches)]


THREE = [(0.1, None, 1)] * 3


@pytest.mark.parametrize("seed", ["0", "null"])
@pytest.mark.slow
def test_a_script_that_is_really_killed_resumes_in_a_new_process(seed):
    code = """
        import json, os, sys, torch
        from test_edited_scripts import THREE, Crash, script
        seed, folder, stop = map(json.loads, sys.argv[1:])
        Crash.__init__ = lambda self: os._exit(9)
        print("RESULT", script(THREE, folder, stop, torch.seed() if seed is None else seed)[1][-1])
    """
    run(code, seed, '"run"', 17, status=9)
    expected = script(THREE, shutil.copytree("run", "copy"), seed=UNSEEDED)[1][-1]
    assert run(code, seed, '"run"', "null").rpartition("RESULT ")[2] == f"{expected}\n"


def test_one_line_says_where_the_old_run_goes_which_can_be_moved_back(capsys):
    old = script(THREE, "run")[1]
    script(THREE, "run", stop=1, code=2)  # before its first checkpoint
    assert not Path("run/superseded").exists()
    capsys.readouterr()
    script(THREE, "run", code=2)
    (line,) = [line for line in capsys.readouterr().out.splitlines() if "superseded" in line]
    assert re.search(r"run-1 .*reuse=True", line)
    assert "superseded/run-1" in describe_saved("run")
    assert sorted(os.listdir("run/superseded/run-1")) == ["000009", "000018", "000027"]
    Path("run/superseded/run-1").rename("back")
    assert script(THREE, "back", reuse=True) == ([0, 0, 0], old)


def test_resume_false_on_one_fit_keeps_the_earlier_stages():
    script(THREE, "run", stop=17)
    (learn := new_learner()).fit(3, 0.1, cbs=SaveCheckpoint("run"))
    learn.fit(3, 0.2, cbs=SaveCheckpoint("run", resume=False))
    edited = [THREE[0], (0.2, None, 1)]
    assert script(edited, "run", reuse=True) == ([0, 0], script(edited, None)[1])


@pytest.mark.parametrize("fault", [Crash(), OSError(errno.ENOSPC, "No space left on device")])
def test_a_kill_or_a_full_disk_while_a_run_is_set_aside_loses_and_blocks_nothing(fault, monkeypatch):
    def fit(folder, lrs, learn=None):
        learn = learn or new_learner()
        for lr in lrs:
            learn.fit(1, lr, cbs=SaveCheckpoint(folder, monitor="valid_loss", reuse=True))
        return learn.model.weight.tolist()

    def failing(function):
        def call(*args, **kwargs):
            if not left:
                raise fault
            left.pop()
            return function(*args, **kwargs)

        return call

    fit("old", [0.1, 0.2])
    old, expected, left = stored_in("old"), fit("new", [0.1, 50.0]), []
    for n_calls in range(0, 200, 2):
        folder, left = shutil.copytree("old", f"run{n_calls}"), [None] * n_calls
        learn = new_learner()
        with monkeypatch.context() as patch, contextlib.suppress(Crash, CheckpointError, OSError):
            for name in "link", "rename", "replace", "mkdir":
                patch.setattr(os, name, failing(getattr(os, name)))
            fit(folder, [0.1, 50.0], learn)
        assert all(weights in stored_in(folder) for weights in old)
        assert fit(folder, [0.1, 50.0]) == expected
        assert all(weights in stored_in(folder) for weights in old)
        assert Checkpoint.open(f"{folder}/best").meta == Checkpoint.open("new/best").meta
        if left:
            break
    assert left


def test_after_loading_earlier_weights_an_earlier_call_trains():
    (learn := new_learner()).fit(1, 0.1, cbs=SaveCheckpoint("run"))
    learn.save("s1")
    with pytest.raises(Crash):
        learn.fit(2, 0.2, cbs=[SaveCheckpoint("run"), CrashAt(5)])
    loaded = weights(learn.load("s1"))
    learn.fit(1, 0.1, cbs=SaveCheckpoint("run"))
    assert weights(learn) != loaded


def test_a_seeded_script_notices_other_starting_weights_and_reuse_takes_the_users_word(capsys):
    def fit(scale, *cbs, **options):
        (learn := new_learner()).model.weight.data *= scale
        learn.fit(3, cbs=[SaveCheckpoint("run", **options), *cbs])
        return capsys.readouterr().out

    with pytest.raises(Crash):
        fit(1, CrashAt(5))
    with pytest.raises(CheckpointError, match=r"the starting weights.*reuse=True"):
        fit(2)
    assert "resuming" in fit(1 + 1e-7, reuse=True)
    assert "because of the starting weights" in fit(2, reuse=True)


def test_an_unseeded_trial_before_a_lazy_checkpoint_does_not_stop_a_resume(capsys):
    def readme(seed, *cbs):
        torch.manual_seed(UNSEEDED + seed)
        (trial := bigram(dls)).fit_one_cycle(1, cbs=DataFraction(0.5))
        learn = bigram(dls, cbs=LazyCheckpoint(trial.save("trial")))
        learn.fine_tune(2, cbs=[SaveCheckpoint("lm"), *cbs])

    dls = FastLMDataLoaders.from_store(random_store(20), bs=4, seq_len=20, seed=0)
    with pytest.raises(Crash):
        readme(1, CrashAt(2 * len(dls.train) + 1))
    readme(2)
    assert "resuming" in capsys.readouterr().out


def test_a_reused_table_has_no_old_number_under_a_new_name():
    def table(metric):
        learn = bigram(new_learner().dls, metrics=metric)
        learn.fit(1, cbs=SaveCheckpoint("run", reuse=True))
        return list(learn.recorder.values[-1])

    *losses, accuracy = table(fa.accuracy)
    assert table(fa.error_rate) == [*losses, None]
    assert table(fa.accuracy) == [*losses, accuracy]


def test_an_unseeded_splitter_is_named():
    def fit():
        torch.seed()
        block = FastTextBlock.from_df("text", is_lm=True)
        dls = fa.DataBlock(block, get_x=fa.ColReader("text"), splitter=fa.RandomSplitter()).dataloaders(frame(), bs=4)
        lm(dls).fit(2, cbs=[SaveCheckpoint("run"), StopAt(len(dls.train) + 1)])

    fit()
    with pytest.raises(CheckpointError, match=r"a splitter without seed="):
        fit()
