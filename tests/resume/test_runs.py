"""A run folder never gives the wrong weights, or loses the right ones."""

import contextlib
import errno
import math
import os
import shutil
import tempfile
from pathlib import Path

import fastai.text.all as fa
import numpy as np
import pytest
import torch
from helpers import flip, random_store, run
from hypothesis import given, settings
from hypothesis import strategies as st
from learners import Crash, CrashAt, Watch, bigram, lm, weights

from fastai_lmfast import Checkpoint, CheckpointError, FastLMDataLoaders, SaveCheckpoint, build_store
from fastai_lmfast.cli.main import main


def new_learner(make=bigram, seed=0):
    store = random_store(8, longest=12)
    torch.manual_seed(2**60 + seed)  # as a process without a seed would have
    learn = make(FastLMDataLoaders.from_store(store, store, bs=4, seq_len=10, shuffle=False))
    assert len(learn.dls.train) == 2
    return learn.remove_cb(fa.ProgressCallback)


def checkpoints(folder="run"):
    return [Checkpoint.open(path) for path in sorted(Path(folder).glob("0*"))]


class Ledger(torch.nn.Module):
    "A model that lists, among its weights, the fit of each step that it has been through."

    def __init__(self, n):
        super().__init__()
        self.embedding = torch.nn.Embedding(n, n)
        self.register_buffer("entries", torch.zeros(100, dtype=torch.long))

    def forward(self, x):
        return self.embedding(x)

    @property
    def steps(self):
        return self.entries[self.entries > 0].tolist()


class Enter(fa.Callback):
    def __init__(self, tag):
        self.tag = tag

    def after_step(self):
        self.model.entries[len(self.model.steps)] = self.tag


FITS = {1: {"lr": 0.1, "wd": 0.0}, 2: {"lr": 0.1, "wd": 0.3}, 3: {"lr": 2.0, "wd": 0.0}}
BARE, N_STEPS = 9, 4
fits = st.tuples(st.just("fit"), st.sampled_from([1, 1, 2, 3]), st.sampled_from([None, None, None, 0, 1, 3]))
actions = st.one_of(fits, fits, fits, st.tuples(st.sampled_from(["restart", "restart", "bare", "look"])))


@settings(max_examples=50)
@given(st.lists(actions, min_size=2, max_size=8))
@pytest.mark.slow
def test_no_notebook_history_gives_other_weights_or_loses_good_ones(history):
    folder, scores, n_restarts = Path(tempfile.mkdtemp(dir=".")), [], 0

    def restart():
        return new_learner(lambda dls: fa.Learner(dls, Ledger(24), fa.CrossEntropyLossFlat()), seed=n_restarts)

    def note_score(cb):
        scores.append(cb.recorder.values[-1][1])

    learn, interrupted = restart(), False
    for action, *arguments in history:
        before = learn.model.steps
        if action == "restart":
            n_restarts += 1
            learn, interrupted = restart(), False
        elif action == "bare":
            learn.fit(1, 0.05, cbs=Enter(BARE))
        elif action == "look":
            learn.validate()
        else:
            tag, crash = arguments
            on_disk = [ck.weights["entries"].tolist() for ck in checkpoints(folder)]
            cbs = [SaveCheckpoint(folder, every=1, keep=1, monitor="valid_loss"), Enter(tag)]
            cbs += [fa.Callback(after_epoch=note_score), *([] if crash is None else [CrashAt(crash)])]
            cbs[2].order = 99
            try:
                learn.fit(2, **FITS[tag], cbs=cbs)
            except CheckpointError:
                assert n_restarts, "one Learner alone is never refused"
                assert learn.model.steps == before
                assert [ck.weights["entries"].tolist() for ck in checkpoints(folder)] == on_disk
            except Crash:
                interrupted = True
            else:
                assert learn.model.steps[-N_STEPS:] == [tag] * N_STEPS, "these are another fit's weights"
            if not interrupted:  # after an interruption, an earlier cell goes back to its own checkpoint
                assert learn.model.steps[: len(before)] == before or n_restarts, "newer training was replaced"
            assert len(checkpoints(folder)) >= bool(on_disk)
        if scores and not (n_restarts or interrupted):  # otherwise the stage that had the best may be superseded
            assert Checkpoint.open(folder / "best").meta["valid_loss"] == min(scores)


def two_cells(learn, second_lr=1e-3, *cbs, **options):
    learn.freeze()
    learn.fit_one_cycle(1, 2e-2, cbs=SaveCheckpoint("run", every=1, **options))
    learn.unfreeze()
    learn.fit_one_cycle(2, second_lr, cbs=[SaveCheckpoint("run", every=1, **options), *cbs])
    return weights(learn)


def test_two_cells_with_their_own_callbacks_are_two_stages(capsys):
    expected = two_cells(new_learner(lm))
    assert two_cells(new_learner(lm), 1e-3, watch := Watch(), reuse=True) == expected
    assert watch.trained == []
    shutil.rmtree("run")
    with pytest.raises(Crash):
        two_cells(learn := new_learner(lm), 1e-3, CrashAt(3))
    assert two_cells(learn) == expected
    capsys.readouterr()
    assert main(["info", "run"]) == 0
    out = capsys.readouterr().out
    assert [line.split()[:2] for line in out.split("\n\n")[1].splitlines()][::2][:2] == [["stage", "1"], ["stage", "2"]]
    assert f"after 2 epochs, finished  train_loss {learn.recorder.values[-1][0]:.6g}" in out


def test_a_change_of_mind_takes_the_interrupted_fits_place():
    with pytest.raises(Crash):
        two_cells(learn := new_learner(lm), 1e-3, CrashAt(3))
    learn.fit_one_cycle(2, 5e-3, cbs=[SaveCheckpoint("run"), watch := Watch()])
    assert (len(watch.trained), Checkpoint.open("run").meta["fit"]) == (2, 2)
    assert Checkpoint.open("run/superseded").meta["finished"] is False


def test_a_script_without_a_seed_resumes_also_after_a_warm_up_and_lr_find(capsys):
    def script(seed, *cbs):
        learn = new_learner(seed=seed)
        learn.fit_one_cycle(1, 0.1)
        if seed:
            learn.lr_find(num_it=6, suggest_funcs=None, show_plot=False)
        learn.fit_one_cycle(2, 0.1, cbs=[SaveCheckpoint("run"), *cbs])

    with pytest.raises(Crash):
        script(0, CrashAt(3))
    script(1)
    assert "resuming" in capsys.readouterr().out


def test_the_last_finite_checkpoint_stays():
    def spoil(cb):
        if cb.epoch >= 2:
            cb.model.weight.grad.fill_(math.nan)

    for _ in range(2):
        with pytest.warns(UserWarning, match="no longer finite"):
            new_learner().fit(6, cbs=[SaveCheckpoint("run", keep=1, every=1), fa.Callback(before_step=spoil)])
        (last,) = checkpoints()
        assert (last.meta["epoch"], last.meta["finished"], last.weights["weight"].isfinite().all()) == (2, False, True)


def test_a_second_job_is_refused_before_it_trains_and_ctrl_c_frees_the_folder():
    other_job = """
        from test_runs import CheckpointError, SaveCheckpoint, new_learner
        try:
            new_learner().fit(2, cbs=SaveCheckpoint("run"))
        except CheckpointError as e:
            print(e)
    """

    def start_another(cb):
        assert "Another job is training" in run(other_job)
        assert checkpoints() == []
        raise Crash

    learn = new_learner().add_cb(SaveCheckpoint("run"))
    with pytest.raises(Crash):
        learn.fit(2, cbs=fa.Callback(before_epoch=start_another))
    new_learner().fit(2, cbs=SaveCheckpoint("run"))
    assert Checkpoint.open("run").meta["finished"]


@pytest.mark.parametrize("code", [errno.ENOLCK, errno.ENOTSUP, errno.ENOSYS])
def test_a_file_system_without_locks(code, monkeypatch):
    def no_locks(*args):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(pytest.importorskip("fcntl", reason="needs POSIX's flock"), "flock", no_locks)
    assert len(build_store(["a b"], tok=fa.BaseTokenizer())) == 1
    with pytest.warns(UserWarning, match="has no locks"):
        new_learner().fit(1, cbs=SaveCheckpoint("run"))
    assert os.listdir("run") == ["000001"]


def test_a_folder_that_cannot_be_written_fails_before_the_fit():
    Path("file").touch()
    with pytest.raises(CheckpointError, match="Can't write in"):
        new_learner().fit(1, cbs=[SaveCheckpoint("file/run"), watch := Watch()])
    assert watch.trained == []
    for write in SaveCheckpoint, random_store().save:
        for url in "s3://b/run", Path("memory://s"):
            with pytest.raises(ValueError, match="local or mounted disk"):
                write(url)


def test_damage_to_an_earlier_stage_does_not_stop_the_newest():
    def script(*cbs):
        (learn := new_learner(lm)).fine_tune(2, cbs=[*cbs])
        return weights(learn)

    with pytest.raises(Crash):
        script(SaveCheckpoint("run"), CrashAt(5))
    flip("run/000001/weights.safetensors", -1)
    with pytest.warns(UserWarning, match="without the weights of fit 1"):
        assert script(SaveCheckpoint("run")) == script()


def test_scores_are_those_of_the_checkpoints_own_weights():
    worst = fa.SaveModelCallback(comp=fa.np.greater)
    (learn := new_learner()).fit(3, 0.1, cbs=[SaveCheckpoint("run", every=1, keep=99, monitor="valid_loss"), worst])
    scored = [ck for ck in [*checkpoints(), Checkpoint.open("run/best")] if "valid_loss" in ck.meta]
    assert [ck.meta["epoch"] for ck in scored] == [1, 2, 3, 3]
    for checkpoint in scored:
        checkpoint.load_into(learn.model)
        assert learn.validate()[0] == checkpoint.meta["valid_loss"]
    with pytest.raises(ValueError, match="train_loss, valid_loss, time, not 'acuracy'"):
        new_learner().fit(1, cbs=SaveCheckpoint("other", monitor="acuracy"))


def test_a_run_finishes_without_save_model_callbacks_file():
    with contextlib.suppress(Crash):
        new_learner().fit(3, 0.0, cbs=[SaveCheckpoint("run"), fa.SaveModelCallback(), CrashAt(3)])
    shutil.rmtree("models")
    with pytest.warns(UserWarning, match="model.pth is gone"):
        new_learner().fit(3, 0.0, cbs=[SaveCheckpoint("run"), fa.SaveModelCallback()])
    assert Checkpoint.open("run").meta["finished"]


def test_a_save_reads_no_other_checkpoint(monkeypatch):
    opened, open_checkpoint = [], Checkpoint.open
    monkeypatch.setattr(Checkpoint, "open", lambda source: opened.append(source) or open_checkpoint(source))
    new_learner().fit(10, cbs=SaveCheckpoint("run", every=1, keep=1000))
    assert (len(os.listdir("run")), opened) == (30, [])


def test_best_goes_by_what_a_metric_is_or_asks():
    def fit(folder, metric, **options):
        (learn := lm(FastLMDataLoaders.from_store(random_store(10), bs=4), metrics=metric)).fit(
            3, 0.05, cbs=[SaveCheckpoint(folder, monitor=metric.name, **options), watch]
        )
        return Checkpoint.open(f"{folder}/best").meta[metric.name], [row[-1] for row in learn.recorder.values]

    def named(name):
        return (
            type("Mine", (fa.AvgLoss,), {"name": name})()
            if name == "ppl"
            else fa.AccumMetric(lambda pred, y: pred.std(), flatten=False, name=name)
        )

    watch = Watch()
    with pytest.raises(ValueError, match=r"monitor='mine'.*comp="):
        fit("unknown", named("mine"))
    assert watch.trained == []
    best, scores = fit("ppl", named("ppl"))
    assert best == min(scores) < max(scores)
    best, scores = fit("told", named("mine"), comp=np.greater)
    assert best == max(scores) > min(scores)
