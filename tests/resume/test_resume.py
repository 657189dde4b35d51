import contextlib
import json
import os
import shutil
from functools import partial
from pathlib import Path

import fastai.text.all as fa
import pytest
import torch
from helpers import flip, random_store, run
from learners import Crash, CrashAt, Watch, classifier, frame, lm, weights

from fastai_lmfast import Checkpoint, CheckpointError, DataFraction, FastLMDataLoaders, SaveCheckpoint, Throughput


def ours(**options):
    dls = FastLMDataLoaders.from_store(random_store(24), bs=4, val_bs=3, seq_len=20)
    return lm(dls, metrics=fa.accuracy, **options)


def stock(is_lm):
    fa.set_seed(0)
    dls = fa.TextDataLoaders.from_df(
        frame(24), is_lm=is_lm, seed=0, bs=4, seq_len=20, num_workers=0, tok_tfm=fa.BaseTokenizer()
    )
    return (lm if is_lm else classifier)(dls)


def with_train_metrics():
    learn = ours(opt_func=partial(fa.OptimWrapper, opt=torch.optim.AdamW))
    learn.recorder.train_metrics = True
    return learn


def trackers():
    return [
        fa.SaveModelCallback(min_delta=0.2),
        fa.ReduceLROnPlateau(min_delta=9),
        fa.EarlyStoppingCallback(min_delta=9, patience=2),
    ]


def one_cycle(learn, cbs):
    learn.fit_one_cycle(2, 2e-2, cbs=cbs)


class MasterWeights(fa.Callback):
    "Steps its own copy of the weights, as `NonNativeMixedPrecision` does on a GPU."

    order = -60

    def before_fit(self):
        self.masters = [p.detach().clone() for p in self.model.parameters()]

    def before_step(self):
        for p, master in zip(self.model.parameters(), self.masters):
            p.data.copy_(master)

    def after_step(self):
        self.masters = [p.detach().clone() for p in self.model.parameters()]


class Graph(fa.ShowGraphCallback):
    def before_fit(self):
        self.nb_batches = []  # as fastai's does, without asking for a progress bar

    def after_epoch(self):
        assert len(self.nb_batches) == len(self.recorder.values)  # or it couldn't plot one against the other


def lookahead(groups, lr):
    return fa.Lookahead(fa.OptimWrapper(groups, torch.optim.Adam, lr=lr), k=2)


SCRIPTS = {
    "copied weights": (ours, lambda learn, cbs: one_cycle(learn, [MasterWeights(), Graph(), *cbs])),
    "start_epoch": (ours, lambda learn, cbs: learn.fit_one_cycle(4, 2e-2, start_epoch=2, cbs=cbs)),
    "lookahead": (partial(ours, opt_func=lookahead), one_cycle),
    "one cycle": (ours, one_cycle),
    "fine_tune": (ours, lambda learn, cbs: learn.fine_tune(1, 2e-2, cbs=cbs)),
    "fractions": (ours, lambda learn, cbs: one_cycle(learn, [DataFraction([0.6, 0.8], resample=True), *cbs])),
    "accumulation": (
        partial(ours, opt_func=fa.ranger),
        lambda learn, cbs: one_cycle(learn, [fa.GradientAccumulation(12), *cbs]),
    ),
    "trackers": (ours, lambda learn, cbs: learn.fit(6, 2e-2, cbs=[*trackers(), *cbs])),
    "torch's optimizer": (with_train_metrics, one_cycle),
    "stock language model": (partial(stock, True), one_cycle),
    "stock fraction": (partial(stock, True), lambda learn, cbs: one_cycle(learn, [DataFraction(0.7), *cbs])),
    "stock classifier": (partial(stock, False), one_cycle),
}  # fmt: skip


def outcome(learn):
    recorder = learn.recorder
    return [
        weights(learn),
        list(map(list, recorder.values)),
        list(map(float, [*recorder.losses, *recorder.lrs])),
        recorder.iters,
    ]


def attempt(name, *cbs):
    make, fit = SCRIPTS[name]
    learn = make()
    with contextlib.suppress(Crash), learn.no_bar():
        fit(learn, list(cbs))
        return outcome(learn)


@pytest.mark.parametrize("name", SCRIPTS)
def test_a_run_stopped_at_any_step_ends_bit_for_bit_the_same(name):
    expected, n_steps = attempt(name, watch := Watch()), sum(map(len, watch.trained))
    assert n_steps >= 6
    for step in range(n_steps) if name in ("one cycle", "fine_tune") else range(1, n_steps, 3):
        folder = f"run{step}"
        assert attempt(name, SaveCheckpoint(folder, every=1), CrashAt(step)) is None
        assert attempt(name, SaveCheckpoint(folder, every=1), again := Watch()) == expected
        assert sum(map(len, again.trained)) == n_steps - step
    assert attempt(name, SaveCheckpoint(folder, reuse=True), again := Watch()) == expected
    assert again.trained == []


def test_killed_twice_and_resumed_in_new_processes():
    script = """
        import json, os, sys
        from fastai.callback.core import Callback
        from test_resume import SaveCheckpoint, attempt
        kill = Callback(before_batch=lambda cb: cb.train_iter == int(sys.argv[1]) and os.kill(os.getpid(), 9))
        json.dump(attempt("accumulation", SaveCheckpoint("run", every=2), kill), open("outcome.json", "w"))
    """
    run(script, 5, status=-9)
    assert "resuming from checkpoint 000002, at epoch 0, batch 4" in run(script, 9, status=-9)
    run(script, -1)
    assert json.loads(Path("outcome.json").read_text()) == attempt("accumulation")


def test_the_table_and_the_csv_log_hold_every_epoch(capsys):
    def fit(*cbs):
        (learn := ours()).fit_one_cycle(3, cbs=[fa.CSVLogger(), Throughput(), *cbs])
        return fa.pd.read_csv("history.csv").iloc[:, :4].values.tolist(), learn

    expected, learn = fit()
    with pytest.raises(Crash):
        fit(SaveCheckpoint("run", every=1), CrashAt(len(learn.dls.train) + 2))
    for notice in "resuming", "skipping":
        capsys.readouterr()
        assert fit(SaveCheckpoint("run", reuse=True))[0] == expected
        assert notice in (out := capsys.readouterr().out)
        assert all(f"{row[2]:.6f}" in out for row in expected)


def test_the_same_callback_goes_on_after_ctrl_c_and_counts_only_real_fits():
    expected, learn = attempt("fine_tune"), ours(cbs=SaveCheckpoint("run", every=1))
    with pytest.raises(Crash):
        learn.fine_tune(1, 2e-2, cbs=CrashAt(len(learn.dls.train) + 2))
    learn.lr_find(num_it=6, suggest_funcs=None, show_plot=False), learn.validate(), learn.summary()
    learn.fine_tune(1, 2e-2)
    assert outcome(learn) == expected
    learn.fit(1)
    assert Checkpoint.open("run").meta["fit"] == 3
    learn.export()


def test_a_skipped_fit_leaves_its_own_weights_and_only_a_few_checkpoints_stay():
    def stages():
        learn, seen = ours(cbs=SaveCheckpoint("run", every=1, keep=3, reuse=True)), []
        for _ in range(2):
            learn.fit(1)
            seen.append(weights(learn))
        return seen

    assert stages() == stages()
    assert len(os.listdir("run")) == 3 + 1
    assert Checkpoint.open("run").get_preprocessor().vocab == ours().dls.vocab


def test_a_callback_that_validates_inside_the_fit_does_not_confuse_the_run():
    def look(cb):
        if not cb.learn.lock.locked():
            cb.learn.validate()

    def fit(*cbs):
        (learn := ours()).fit(3, cbs=[fa.Callback(after_epoch=look), *cbs])
        return weights(learn), len(learn.dls.train)

    expected, n_batches = fit()
    with pytest.raises(Crash):
        fit(SaveCheckpoint("run"), CrashAt(2 * n_batches + 1))
    assert fit(SaveCheckpoint("run"))[0] == expected
    assert (Checkpoint.open("run").meta["epoch"], Checkpoint.open("run").meta["finished"]) == (3, True)


def test_a_fit_that_was_cancelled_goes_on():
    def time_is_up(cb):
        if cb.train_iter == 3:
            raise fa.CancelFitException

    attempt("one cycle", SaveCheckpoint("run", every=1), fa.Callback(after_batch=time_is_up))
    assert attempt("one cycle", SaveCheckpoint("run")) == attempt("one cycle")


def test_a_damaged_newest_checkpoint_falls_back_on_the_one_before():
    attempt("one cycle", SaveCheckpoint("run", every=1), CrashAt(4))
    flip("run/000004/state.safetensors", -1)
    shutil.move("run", "moved")
    with pytest.warns(UserWarning, match="000003"):
        assert attempt("one cycle", SaveCheckpoint("moved")) == attempt("one cycle")


@pytest.mark.parametrize(
    ("fit", "message"),
    [
        (lambda learn: learn.fit_one_cycle(3, 2e-2), "length in epochs 2 -> 3"),
        (lambda learn: learn.fit_one_cycle(2, 1e-2), "lr 0.02 -> 0.01"),
        (lambda learn: learn.fit_one_cycle(2, 2e-2, div=5), "learning rates"),
        (lambda learn: learn.fit_one_cycle(2, 2e-2, wd=0.3), "wd 0.01 -> 0.3"),
        (lambda learn: learn.fit_one_cycle(2, 2e-2, moms=(0.9, 0.9, 0.9)), r"mom \[0.8, 0.7.* -> 0.9"),
        (
            lambda learn: setattr(learn, "opt_func", partial(fa.Adam, eps=1e-7)) or one_cycle(learn, []),
            "eps 1e-05 -> 1e-07",
        ),
        (lambda learn: setattr(learn.model[0].input_dp, "p", 0.5) or one_cycle(learn, []), "RNNDropout.p"),
        (
            lambda learn: setattr(learn, "loss_func", fa.CrossEntropyLossFlat(ignore_index=1)) or one_cycle(learn, []),
            "loss.*ignore_index=1",
        ),
        (lambda learn: setattr(learn.rnn_regularizer, "alpha", 0.5) or one_cycle(learn, []), "alpha=0.5"),
        (lambda learn: one_cycle(learn, fa.GradientAccumulation(8)), "gradient accumulation none -> .*n_acc=8"),
        (lambda learn: one_cycle(learn, fa.GradientClip(0.1)), "gradient clipping"),
        (lambda learn: learn.fit_one_cycle(2, 2e-2, pct_start=0.251), "shape of a schedule|learning rates|mom"),
        (lambda learn: one_cycle(learn, MasterWeights()), "inside a step none -> MasterWeights"),
        (lambda learn: learn.freeze() or one_cycle(learn, []), "frozen groups"),
        (lambda learn: setattr(learn, "opt_func", fa.RMSProp) or one_cycle(learn, []), "optimizer"),
        (lambda learn: one_cycle(learn, DataFraction(0.5)), r"data fraction none -> DataFraction\(0.5, seed=0\)"),
        (lambda learn: setattr(learn.dls.train, "bs", 2) or one_cycle(learn, []), r"\[4, 20\] -> \[2, 20\]"),
        (lambda learn: setattr(learn.dls, "train", learn.dls.valid) or one_cycle(learn, []), "the data"),
    ],
)
def test_another_fit_is_refused_with_the_ways_out(fit, message):
    attempt("one cycle", SaveCheckpoint("run", every=1), CrashAt(2))
    before = sorted(os.listdir("run"))
    with pytest.raises(CheckpointError, match=f"({message}).*resume=False.*LazyCheckpoint"):
        fit(ours(cbs=SaveCheckpoint("run")))
    assert sorted(os.listdir("run")) == before
    fit(ours(cbs=SaveCheckpoint("run", resume=False)))
    assert Checkpoint.open("run").meta["finished"]
