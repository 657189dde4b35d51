"""The compiled LSTM and softmax give torch's results, for any shape, processor and number of threads."""

import multiprocessing
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from unittest.mock import patch

import numba
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from fastai_lmfast.step import lstm, threads, tile
from fastai_lmfast.step.loss import CrossEntropy, Fusion, linear_cross_entropy


@contextmanager
def with_threads(n_threads):
    before = torch.get_num_threads()
    torch.set_num_threads(n_threads)
    try:
        yield
        assert torch.get_num_threads() == n_threads
    finally:
        torch.set_num_threads(before)


def problem(n_rows=9, n_steps=4, n_features=5, n_units=7):
    torch.manual_seed(0)
    layer, x = nn.LSTM(n_features, n_units, batch_first=True), torch.randn(n_rows, n_steps, n_features)
    return layer, x.requires_grad_(), [torch.randn(1, n_rows, n_units, requires_grad=True) for _ in "hc"]


def results(layer, x, state, dtype=None):
    "The outputs, the last state and every gradient: of torch's LSTM, or of ours in `dtype`."
    if dtype is None:
        outputs, (h, c) = layer(x, state)
    else:
        outputs, (h, c) = lstm.fused_lstm(layer, layer.weight_ih_l0.detach().to(dtype), x, state)
    wanted = [tensor for tensor in (x, *state, *layer.parameters()) if tensor.requires_grad]
    loss = outputs.sin().sum() + h.square().sum() + c.cos().sum()
    return [outputs, h, c, *(torch.autograd.grad(loss, wanted) if torch.is_grad_enabled() else ())]


SHAPES = st.tuples(st.integers(1, 19), st.integers(1, 6), st.integers(1, 70), st.integers(1, 70))


@settings(max_examples=60, deadline=None)
@given(SHAPES, st.integers(1, 5), st.booleans(), st.sampled_from(["all", "weights", "input", "none"]))
def test_the_lstm_in_float32_is_torchs(shape, n_threads, is_wide, gradients):
    layer, x, state = problem(*shape)
    layer.requires_grad_(gradients != "input"), x.requires_grad_(gradients != "weights")
    with torch.set_grad_enabled(gradients != "none"), patch.object(lstm, "MAX_NARROW", 0 if is_wide else 10**9):
        with with_threads(n_threads):
            ours = results(layer, x, state, torch.float32)
        torch.testing.assert_close(ours, results(layer, x, state), atol=3e-5, rtol=1e-4)


@settings(max_examples=20, deadline=None)
@given(SHAPES, st.integers(1, 3), st.booleans())
def test_the_lstm_in_bfloat16_is_close(shape, n_threads, is_wide):
    layer, x, state = problem(*shape)
    with with_threads(n_threads), patch.object(lstm, "MAX_NARROW", 0 if is_wide else 10**9):
        ours = results(layer, x, state, torch.bfloat16)
    ours, exact = (torch.cat([t.flatten() for t in tensors]) for tensors in (ours, results(layer, x, state)))
    assert 0 < (ours - exact).norm() < 0.02 * exact.norm()


@pytest.mark.parametrize(("lanes", "vectors"), [(16, 4), (8, 3), (4, 4)], ids=["AVX-512", "AVX2", "NEON"])
def test_each_processors_tile_multiplies(lanes, vectors, monkeypatch):
    "LLVM compiles any width of vector for this processor, so all the shapes run here."
    monkeypatch.setattr(tile, "LANES", lanes)
    monkeypatch.setattr(tile, "VECTORS", vectors)
    emit = numba.extending.intrinsic(tile._tile._defn)

    @numba.njit
    def multiply(out, x, panels):
        for i in range(len(panels)):
            emit(out, x, panels[i], 0, i * panels.shape[2])

    for dtype in torch.float32, torch.bfloat16:
        x, weight, out = torch.randn(4, 38).to(dtype), torch.randn(192, 38).to(dtype), np.empty((4, 192), np.float32)
        multiply(out, tile.factors_of(x), tile.panels_of(weight))
        torch.testing.assert_close(torch.from_numpy(out), x.float() @ weight.float().T, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("has_torchs_pool", [True, False])
def test_the_same_bits_come_twice_and_from_two_python_threads(has_torchs_pool, monkeypatch):
    if not has_torchs_pool:
        monkeypatch.setattr(threads, "_torch_parallel_for", lambda: None)
    layer, x, state = problem(17, 9, 20, 30)
    with with_threads(2), ThreadPoolExecutor(2) as pool:
        first, *others = pool.map(lambda _: results(layer, x, state, torch.float32), range(8))
    assert all(all(map(torch.equal, first, other)) for other in others)


def outputs_in_a_worker():
    torch.set_num_threads(1)  # as torch's own workers do, since OpenMP's threads don't survive a fork
    with torch.no_grad():
        return results(*problem(), torch.float32)[0].tolist()


@pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="needs POSIX's fork")
def test_a_forked_child_runs_it():
    with with_threads(2):
        expected = results(*problem(), torch.float32)[0].tolist()
        with multiprocessing.get_context("fork").Pool(1) as pool:
            assert pool.apply_async(outputs_in_a_worker).get(60) == expected


def test_an_error_in_any_thread_is_raised():
    def loop(start, stop):
        if start:
            raise KeyboardInterrupt

    with with_threads(2), pytest.raises(KeyboardInterrupt):
        threads.share_rows(loop, 8)


@settings(max_examples=30, deadline=None)
@given(st.integers(1, 70), st.integers(2, 90), st.integers(1, 4), st.sampled_from([0.1, 1, 40]))
def test_the_compiled_softmax_is_torchs(n_rows, n_tokens, n_threads, spread):
    torch.manual_seed(0)
    head, hidden = nn.Linear(5, n_tokens), (spread * torch.randn(n_rows, 5)).requires_grad_()
    targets, best = torch.randint(n_tokens, [n_rows]), torch.empty(n_rows, dtype=torch.long)
    targets[1::4] = -100
    with with_threads(n_threads):
        ours = linear_cross_entropy(
            hidden, head, targets, Fusion(CrossEntropy(), torch.float32, best=best, has_kernels=True)
        )
    losses = ours, F.cross_entropy(head(hidden), targets)
    both = ([loss, *torch.autograd.grad(loss, [hidden, *head.parameters()])] for loss in losses)
    torch.testing.assert_close(*both, atol=2e-5 * max(1, spread), rtol=1e-4)
    assert torch.equal(best, head(hidden).argmax(1))


def test_a_nan_among_the_logits_is_a_nan_loss():
    head, hidden = nn.Linear(2, 30), torch.tensor([[0.0, torch.nan]])
    fusion = Fusion(CrossEntropy(), torch.float32, has_kernels=True)
    assert linear_cross_entropy(hidden, head, torch.tensor([3]), fusion).isnan()
