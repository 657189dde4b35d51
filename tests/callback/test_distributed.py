"""Two real processes under torchrun, on loopback."""

import json
import os
import shutil
import time
from pathlib import Path

import fastai.text.all as fa
import pytest
import torch
from helpers import random_store, run_on_two_ranks, sentences
from learners import Crash, CrashAt, Watch, classifier, frame, lm, weights

from fastai_lmfast import (
    DataFraction,
    FastLMDataLoaders,
    FastStep,
    FastTextDataLoaders,
    SaveCheckpoint,
    Throughput,
    TokenLoss,
    build_store,
    causal_lm_learner,
    use_settings,
)


def logged(text):
    with open("tokenised", "a") as file:
        file.write("x")
    time.sleep(0.01)
    return text


def make(bs):
    store = build_store(sentences(60), tok=fa.BaseTokenizer(), rules=[logged])
    return lm(FastLMDataLoaders.from_store(store, bs=bs, seq_len=20), metrics=[TokenLoss(), fa.accuracy])


def others(bs):
    "A classifier with a last batch that doesn't divide, and two models without dropout."
    from tiny_causal import tiny, tiny_dls

    return {
        "classifier": classifier(FastTextDataLoaders.from_df(frame(56), bs=bs, seed=0)),
        "lstm": lm(FastLMDataLoaders.from_store(random_store(40), bs=bs, seq_len=20), drop_mult=1e-12),
        "llama": causal_lm_learner(tiny_dls(bs=bs), tiny("llama"), isolate_articles=True),
    }


def fit(learn, *cbs):
    learn.fit_one_cycle(3, 2e-2, cbs=[DataFraction([1, 0.6, 1]), Throughput(), watch := Watch(), *cbs])
    return {"trained": watch.trained, "weights": weights(learn), "metrics": list(learn.recorder.values[-1][1:4])}


def in_each_rank():
    import fastai.distributed  # noqa: F401

    def attempt(learn, *cbs):
        with learn.distrib_ctx(sync_bn=False, cpu=True):
            return fit(learn, *cbs)

    rank = int(os.environ["RANK"])
    result = {"whole": attempt(learn := make(2))}
    with learn.distrib_ctx(sync_bn=False, cpu=True):
        result |= {"validate": list(learn.validate()), "targets": learn.get_preds()[1].tolist()}
    with pytest.raises(Crash):
        attempt(make(2), SaveCheckpoint("run", every=1), CrashAt(3))
    if rank == 0:
        shutil.copytree("run", "run-for-one")
    result["resumed"] = attempt(make(2), SaveCheckpoint("run"))
    with use_settings(cache_dir=f"node{rank}"):
        result["own store"] = str(build_store(["a b"], tok=fa.BaseTokenizer()).path.parts[-3])
    result["others"] = {}
    for name, other in others(2).items():
        with other.distrib_ctx(sync_bn=False, cpu=True):
            other.fit(1, 1e-2, cbs=[FastStep(), watch := Watch()])
            targets = other.get_preds()[1].tolist()
        result["others"][name] = {"trained": watch.trained, "targets": targets, "weights": weights(other)}
    with pytest.raises(RuntimeError, match="distrib_ctx"):
        make(2).fit(1)
    with pytest.raises(RuntimeError, match="the same seed="):
        attempt(lm(FastLMDataLoaders.from_store(random_store(40), bs=2, seed=rank)))
    sampled = lm(FastLMDataLoaders.from_store(random_store(40), bs=2, seq_len=4), cbs=FastStep(negatives=3))
    sampled.model[1].decoder.weight = torch.nn.Parameter(sampled.model[1].decoder.weight.detach().clone())  # untied
    with sampled.distrib_ctx(sync_bn=False, cpu=True):
        result["sampled"] = [sampled.validate()[0], sampled.fit(1, 1e-2), sampled.validate()[0], weights(sampled)]
    Path(f"rank{rank}.json").write_text(json.dumps(result))


def stacked(first, second):
    return [[a + b for a, b in zip(*epochs, strict=True)] for epochs in zip(first, second, strict=True)]


def test_two_ranks_are_one_process_with_twice_the_rows():
    out = run_on_two_ranks("from test_distributed import in_each_rank; in_each_rank()")
    first, second = (json.loads(Path(f"rank{rank}.json").read_text()) for rank in (0, 1))
    assert Path("tokenised").stat().st_size == 60
    assert (first["own store"], second["own store"]) == ("node0", "node1")
    assert out.count("SaveCheckpoint: resuming") == 1
    assert first["sampled"] == second["sampled"]
    assert first["sampled"][2] < first["sampled"][0]

    alone = fit(make(4))["trained"]
    assert any(len(epoch) % 2 for epoch in alone)
    assert stacked(first["whole"]["trained"], second["whole"]["trained"]) == alone
    assert first["whole"]["weights"] == second["whole"]["weights"] == first["resumed"]["weights"]
    assert first["whole"]["metrics"] == second["whole"]["metrics"] == first["resumed"]["metrics"]

    learn = make(4)
    learn.model.load_state_dict({name: fa.tensor(t) for name, t in first["whole"]["weights"].items()})
    assert first["whole"]["metrics"] == pytest.approx(list(learn.validate()), rel=1e-5)
    assert first["validate"] == pytest.approx(first["whole"]["metrics"])
    assert first["targets"] == learn.get_preds()[1].tolist()

    for name, other in others(4).items():
        ours, theirs = first["others"][name], second["others"][name]
        other.fit(1, 1e-2, cbs=(watch := Watch()))
        assert stacked(ours["trained"], theirs["trained"]) == watch.trained
        assert (ours["targets"], theirs["targets"]) == (other.get_preds()[1].tolist(),) * 2
        for key, value in other.model.named_parameters():
            assert ours["weights"][key] == theirs["weights"][key]
            assert name == "classifier" or torch.allclose(torch.tensor(ours["weights"][key]), value, atol=1e-4)

    assert fit(make(4), SaveCheckpoint("run-for-one"))["trained"] == [alone[0][3:], *alone[1:]]
