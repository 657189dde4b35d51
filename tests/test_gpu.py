"""What any accelerator must do. Without a GPU, the stand-in device does it."""

from contextlib import contextmanager

import fastai.text.all as fa
import pytest
import torch
from helpers import lists, random_store, sentences
from learners import GPU, STAND_IN, Crash, CrashAt, classifier, frame, lm

from fastai_lmfast import (
    Checkpoint,
    FastLMDataLoaders,
    FastStep,
    FastTextDataLoaders,
    SaveCheckpoint,
    Throughput,
    TokenLoss,
    generate,
)
from fastai_lmfast.cli.main import main

pytestmark = pytest.mark.parametrize("device", [GPU, STAND_IN])


@contextmanager
def never_waiting(device):
    if device == "cuda":
        torch.cuda.set_sync_debug_mode("error")  # a copy that blocks would raise
    try:
        yield
    finally:
        if device == "cuda":
            torch.cuda.set_sync_debug_mode("default")


@pytest.mark.parametrize("options", [{}, {"collate_fn": tuple}, {"collate_fn": tuple, "num_workers": 2}])
def test_batches_reach_the_device_without_waiting_for_it(options, device):
    store = random_store(200)
    on_cpu, moved = (FastLMDataLoaders.from_store(store, bs=8, device=d, **options).train for d in ("cpu", device))
    with never_waiting(device):
        batches = list(moved)
    kinds = {(x.device.type, type(x).__name__, type(y).__name__) for x, y in batches}
    assert kinds == {(device, "LMTensorText", "TensorText")}
    assert lists(batches) == lists(on_cpu)


def test_a_fit_with_dropout_resumes_with_the_devices_own_random_numbers(device):
    def fit(*cbs):
        dls = FastLMDataLoaders.from_store(random_store(16), bs=8, seq_len=6, device=device)
        learn = lm(dls, metrics=TokenLoss())
        (learn.to_fp16() if device == "cuda" else learn).fit_one_cycle(2, 2e-2, cbs=[Throughput(), *cbs])
        assert next(learn.model.parameters()).device.type == device
        return list(map(float, learn.recorder.losses))

    with pytest.raises(Crash):
        fit(SaveCheckpoint("run", every=1), CrashAt(3))
    assert fit(SaveCheckpoint("run")) == pytest.approx(fit(), rel=1e-3 if device == "cuda" else 0, abs=0)


def test_a_classifier_predicts_and_a_language_model_writes(device):
    dls = FastTextDataLoaders.from_df(frame(12), bs=4, device=device)
    (learn := classifier(dls, metrics=fa.accuracy, cbs=FastStep())).fit(1)
    assert learn.predict("The cat")[0] in ("odd", "even")
    learn = lm(FastTextDataLoaders.from_df(frame(12), is_lm=True, bs=4, device=device))
    learn.model.to(device)
    assert generate(learn, "the cat", 3).startswith("the cat")


def test_the_command_takes_the_device_and_leaves_the_untried_step_off(device, monkeypatch):
    fa.Path("a.txt").write_text("\n".join(sentences(12)))
    seen, fit = [], fa.Learner.fit
    monkeypatch.setattr(fa.Learner, "fit", lambda learn, *args, **kw: seen.append(learn) or fit(learn, *args, **kw))
    sizes = "--emb-sz 8 --n-hid 8 --n-layers 1 --epochs 1 --bs 4 --seq-len 12 --words 2"
    assert main(f"train a.txt --articles line --gpu --out run {sizes}".split()) == 0
    assert (seen[0].dls.device.type, hasattr(seen[0], "fast_step")) == (device, False)
    assert Checkpoint.open("run").meta["finished"]
