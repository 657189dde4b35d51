import pytest
import torch
from helpers import lists, random_store

from fastai_lmfast import FastLMDataLoaders, SaveCheckpoint, Throughput, TokenLoss

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("options", [{}, {"collate_fn": tuple}, {"collate_fn": tuple, "num_workers": 2}])
def test_batches_reach_the_gpu_without_waiting_for_it(options):
    store = random_store(2000)
    on_cpu, on_gpu = (FastLMDataLoaders.from_store(store, bs=8, device=d, **options).train for d in ("cpu", "cuda"))
    torch.cuda.set_sync_debug_mode("error")  # a copy that blocks would raise
    try:
        batches = list(on_gpu)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert {(x.is_cuda, type(x).__name__, type(y).__name__) for x, y in batches} == {
        (True, "LMTensorText", "TensorText")
    }
    assert lists(batches) == lists(on_cpu)


def test_a_fit_in_mixed_precision_resumes():
    from learners import Crash, CrashAt, lm

    def fit(*cbs):
        learn = lm(FastLMDataLoaders.from_store(random_store(), bs=8, seq_len=20), metrics=TokenLoss()).to_fp16()
        learn.fit_one_cycle(2, 2e-2, cbs=[Throughput(), *cbs])
        assert next(learn.model.parameters()).is_cuda
        return list(map(float, learn.recorder.losses))

    with pytest.raises(Crash):
        fit(SaveCheckpoint("run", every=1), CrashAt(7))
    assert fit(SaveCheckpoint("run")) == pytest.approx(fit(), rel=1e-3)
