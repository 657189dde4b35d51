"""A run folder knows a fit by what it does: a changed script never gets the old weights, and the same one does."""

import contextlib
import json
import os
import tempfile
from pathlib import Path

import fastai.text.all as fa
import numpy as np
import pytest
import torch
from helpers import random_store, run
from hypothesis import given, settings
from hypothesis import strategies as st
from learners import TINY, Crash, CrashAt, Watch, classifier, frame, lm, weights
from torch import nn

from fastai_lmfast import (
    Checkpoint,
    CheckpointError,
    FastLMDataLoaders,
    FastStep,
    FastTextDataLoaders,
    SaveCheckpoint,
    causal_lm_learner,
)

SETTINGS = {"penalty": 0.0}


class Unknowns(fa.Callback):
    def __init__(self, share):
        self.share = share

    def before_fit(self):
        self.generator = np.random.default_rng(0)

    def before_batch(self):
        if self.training:
            self.learn.xb = (self.x * (torch.rand(self.x.shape) >= self.share),)


class Own(nn.Module):
    def __init__(self, activation):
        super().__init__()
        self.embedding, self.head, self.activation = nn.Embedding(24, 40), nn.Linear(40, 24), activation
        nn.init.xavier_normal_(self.head.weight)

    def forward(self, x):
        return self.head(self.activation(self.embedding(x)))


def penalised(pred, y):
    return fa.CrossEntropyLossFlat()(pred, y) + SETTINGS["penalty"] * pred.as_subclass(torch.Tensor).square().mean()


def trained_once(folder, kind, number):
    "A file of weights, as an earlier script has left it."
    if not (file := Path(folder).absolute() / f"{kind}{number}.pth").exists():
        with torch.random.fork_rng():
            (learn := make(kind, 5, {})).fit(1, 0.1 * number)
        learn.save(file.with_suffix(""), with_opt=False)
    return file.with_suffix("")


def make(kind, seed, changes):
    torch.seed() if seed is None else fa.set_seed(seed + changes.get("seed", 0))
    SETTINGS["penalty"] = changes.get("global", 0.0)
    shift = changes.get("collate_fn", 0)
    options = {"collate_fn": lambda batch: ((batch[0] + shift) % 24, batch[1]), "collate_workers": 0}
    dls = FastLMDataLoaders.from_store(random_store(10), bs=4, seq_len=12, seed=0, **options)
    cbs = [Unknowns(changes.get("callback", 0.1))]
    if kind == "own":
        return fa.Learner(dls, Own(changes.get("activation", torch.relu)), penalised, cbs=cbs)
    config = fa.awd_lstm_lm_config | TINY
    learn = fa.language_model_learner(dls, fa.AWD_LSTM, config, pretrained=False, cbs=[*cbs, FastStep()])
    learn.loss_func = penalised if kind == "own loss" else learn.loss_func
    return learn


def script(folder, kind, seed, changes, *cbs, loads=False):
    start = trained_once(".", kind, changes.get("load", 1)) if loads or "load" in changes else None
    learn = make(kind, seed, changes).remove_cb(fa.ProgressCallback)
    if start:
        learn.load(start, with_opt=False)
    with contextlib.suppress(Crash):
        learn.fit_one_cycle(2, 1e-2, cbs=[SaveCheckpoint(folder, every=1), *cbs])
    return learn


CHANGES = {
    "seed": (1, "the seed"),
    "load": (2, "weights that it starts from"),
    "collate_fn": (1, "batches that reach the model"),
    "callback": (0.5, "Unknowns's share 0.1 -> 0.5"),
    "global": (0.1, "of one batch"),
    "activation": (torch.tanh, "of one batch"),
}


@settings(max_examples=10)
@given(
    st.sampled_from(["own", "own loss", "lstm"]), st.sampled_from([None, 0, 7]), st.sampled_from(list(CHANGES)),
    st.sampled_from([1, 4]), st.booleans(),
)  # fmt: skip
def test_a_change_is_refused_and_the_same_script_goes_on(kind, seed, change, stop, loads):
    kind = {"activation": "own", "global": kind.replace("lstm", "own loss")}.get(change, kind)
    seed, folder, (value, message) = (
        (seed or 0) if change == "seed" else seed,
        tempfile.mkdtemp(dir="."),
        CHANGES[change],
    )
    whole = script(f"{folder}/whole", kind, seed, {}, loads=loads) if seed is not None else None
    script(f"{folder}/run", kind, seed, {}, CrashAt(stop), loads=loads)
    before = sorted(os.listdir(f"{folder}/run"))
    with pytest.raises(CheckpointError, match=message):
        script(f"{folder}/run", kind, seed, {change: value}, loads=loads)
    assert sorted(os.listdir(f"{folder}/run")) == before
    again = script(f"{folder}/run", kind, seed, {}, watch := Watch(), loads=loads)
    assert sum(map(len, watch.trained)) == max(0, 2 * len(again.dls.train) - stop)
    assert whole is None or weights(again) == weights(whole)


def test_a_script_without_a_seed_goes_on_bit_for_bit_in_a_new_process_with_other_threads():
    code = """
        import json, sys, torch
        from test_same_fit import fa, script, weights
        from learners import Crash
        def crash(cb):
            raise Crash
        torch.set_num_threads(2)
        script("run", "lstm", None, {}, fa.Callback(before_train=crash))
        torch.set_num_threads(1)
        json.dump(weights(script("run", "lstm", None, {})), open("weights.json", "w"))
    """
    script("run", "lstm", None, {}, CrashAt(3))
    fa.shutil.copytree("run", "copy")
    assert run(code).count("resuming") == 2
    assert json.loads(Path("weights.json").read_text()) == weights(script("copy", "lstm", None, {}))


def test_the_check_changes_nothing_and_leaves_no_hook():
    class Hooks(fa.Callback):
        def before_fit(self):
            self.model[1].decoder.bias.register_hook(lambda gradient: 2 * gradient)
            self.model[0].input_dp.register_forward_hook(lambda module, inputs, output: output / 2)

        def before_batch(self):
            self.opt.set_hyper("wd", 0.2)

    def fit(*cbs):
        (learn := make("lstm", 0, {})).fit(2, 1e-2, cbs=[Hooks(), *cbs])
        return weights(learn), torch.rand(1)

    assert fit(SaveCheckpoint("run")) == fit()
    assert Checkpoint.open("run").record["fits"][0]["probe"]


@pytest.mark.parametrize("kind", [fa.TextDataLoaders, FastTextDataLoaders])
@pytest.mark.parametrize("is_lm", [False, True])
def test_every_kind_of_loader_is_probed(kind, is_lm):
    dls = kind.from_df(frame(20), is_lm=is_lm, bs=4, tok_tfm=fa.BaseTokenizer(), num_workers=0)
    (lm if is_lm else classifier)(dls).fit(1, cbs=SaveCheckpoint("run"))
    assert all(length > 0 for length, _ in Checkpoint.open("run").record["fits"][0]["probe"]["gradient"][:2])


def test_code_with_an_unseeded_generator_of_its_own_still_resumes(capsys):
    def fit(*cbs):
        noise = np.random.default_rng()
        learn = make("own", None, {})
        learn.loss_func = lambda pred, y: penalised(pred, y) * (1 + noise.random())
        learn.fit(2, cbs=[SaveCheckpoint("run"), *cbs])

    with pytest.raises(Crash):
        fit(CrashAt(5))
    fit()
    assert "resuming" in capsys.readouterr().out


@pytest.mark.parametrize("looks_first", [False, True])
def test_another_encoder_is_another_start_without_a_seed(looks_first, capsys):
    lm_dls = FastTextDataLoaders.from_df(frame(20), is_lm=True, bs=4)
    for seed in 1, 2:
        lm(lm_dls, seed).save_encoder(f"encoder{seed}")

    def fit(encoder):
        torch.seed()
        dls, config = (
            FastTextDataLoaders.from_df(frame(20), text_vocab=lm_dls.vocab, bs=4),
            fa.awd_lstm_clas_config | TINY,
        )
        learn = fa.text_classifier_learner(dls, fa.AWD_LSTM, config=config, pretrained=False).load_encoder(encoder)
        if looks_first:
            learn.lr_find(num_it=6, suggest_funcs=None, show_plot=False)
        learn.fit(1, cbs=SaveCheckpoint("run"))
        return weights(learn)

    assert fit("encoder1") == fit("encoder1")
    fit("encoder2")
    assert "has changed: the weights that it starts from" in capsys.readouterr().out


def test_lr_find_does_not_make_drawn_weights_look_loaded(capsys):
    for _ in range(2):
        torch.seed()
        dls, config = FastTextDataLoaders.from_df(frame(20), bs=4), fa.awd_lstm_clas_config | TINY
        learn = fa.text_classifier_learner(dls, fa.AWD_LSTM, config=config, pretrained=False)
        learn.lr_find(num_it=6, suggest_funcs=None, show_plot=False)
        learn.fit(1, cbs=SaveCheckpoint("run"))
    assert "skipping fit 1" in capsys.readouterr().out


@pytest.mark.parametrize("change", [{"alpha": 64}, {"hidden_act": "relu"}, {"isolate": True}, {"base": 1}])
def test_a_transformers_fit_with_an_adapter(change, capsys):
    import peft
    from tiny_causal import tiny, tiny_dls

    def fit(alpha=8, hidden_act="silu", isolate=False, base=0):
        model = tiny("llama", hidden_act=hidden_act)
        model.model.norm.weight.data += base
        torch.seed()
        model = peft.get_peft_model(model, peft.LoraConfig(r=2, lora_alpha=alpha, task_type="CAUSAL_LM"))
        (learn := causal_lm_learner(tiny_dls(), model, isolate_articles=isolate)).fit(1, cbs=SaveCheckpoint("run"))
        return weights(learn)

    assert fit() == fit()
    assert "again" not in capsys.readouterr().out
    fit(**change)
    assert "training fit 1 again" in capsys.readouterr().out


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
