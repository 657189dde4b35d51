"""The faster layers give torch's results, with either kernel for products."""

from concurrent.futures import ThreadPoolExecutor

import fastai.text.all as fa
import pytest
import torch
import torch.nn.functional as F
from helpers import sentences
from hypothesis import given, settings
from hypothesis import strategies as st
from learners import Crash, CrashAfterStep, classifier, frame, lm
from steps import Record
from tiny import DF, NEW, probs_in, save_bert
from tiny_causal import tiny, tiny_dls
from torch import nn
from torch.utils.checkpoint import checkpoint

from fastai_lmfast import (
    FastLMDataLoaders,
    FastStep,
    FastTextDataLoaders,
    SaveCheckpoint,
    causal_lm_learner,
    sequence_classifier_learner,
    train_classifier,
)
from fastai_lmfast.common.patch import Change
from fastai_lmfast.step import layers, products
from fastai_lmfast.step.attention import plain_attention
from fastai_lmfast.step.loss import Targets, _softmax_by_numba
from fastai_lmfast.step.lstm import fused_lstm
from fastai_lmfast.step.pooling import concat_pool
from fastai_lmfast.step.regularization import activation_penalty


@pytest.fixture
def use_onednn(monkeypatch):
    "Turns on what a large model gets on a recent processor of AMD's, and returns a list that notes oneDNN's products."
    if not torch.backends.mkldnn.is_available():
        pytest.skip("needs oneDNN")

    def turn_on():
        calls, by_onednn = [], products._by_onednn
        for module in products, layers:
            monkeypatch.setattr(module, "prefers_onednn", lambda: True)
        monkeypatch.setattr(products, "MIN_MULTIPLICATIONS", 1)
        monkeypatch.setattr(products, "_by_onednn", lambda *a, **k: calls.append(1) or by_onednn(*a, **k))
        monkeypatch.setattr(layers, "MIN_WORK", 0)
        monkeypatch.setattr(layers, "beats_torch_in_float32", lambda *_: True)
        return calls

    return turn_on


def with_checkpointing(model):
    model.gradient_checkpointing_enable()
    return model


def encoder(**kwargs):
    dls = FastTextDataLoaders.from_df(DF, tok_tfm=save_bert(), bs=8, seed=0)
    fa.set_seed(0)
    return sequence_classifier_learner(dls, "encoder", **kwargs)


MAKERS = {
    "language model": lambda **k: lm(FastLMDataLoaders.from_files(sentences(), bs=8, seq_len=9, seed=0), **k),
    "classifier": lambda **k: classifier(
        FastTextDataLoaders.from_df(frame(80), bs=16, seq_len=9, seed=0), seq_len=9, **k
    ),
    "gpt2": lambda **k: causal_lm_learner(tiny_dls(seed=0), tiny(), **k),
    "lora": lambda **k: causal_lm_learner(tiny_dls(seed=0), with_checkpointing(tiny("llama")), lora=2, **k),
    "encoder": encoder,
}


def first_gradients(learn):
    fa.set_seed(1)
    learn.unfreeze()
    learn.fit(1, 1e-6, cbs=(record := Record()))
    return torch.stack(record.seen[:2])


@pytest.mark.parametrize("kind", MAKERS)
def test_onednn_and_the_fused_lstm_give_stocks_gradients(kind, use_onednn):
    stock, calls = first_gradients(MAKERS[kind]()), use_onednn()
    torch.testing.assert_close(first_gradients(MAKERS[kind](cbs=[FastStep()])), stock, atol=2e-4, rtol=1e-3)
    assert calls


def test_onednn_never_gets_a_slice_of_columns(use_onednn, monkeypatch):
    "It would multiply by its reference kernel, and the default model's exact step would take hours."
    weights, product = [], torch.ops.mkldnn._linear_pointwise
    use_onednn()
    monkeypatch.setattr(torch.ops.mkldnn, "_linear_pointwise", lambda x, w, *a: weights.append(w) or product(x, w, *a))
    total, a, b = torch.zeros(40, 9), torch.randn(30, 80).T[:40], torch.randn(30, 9)
    products.add_product(total, a, b)
    torch.testing.assert_close(total, a @ b)
    assert weights
    assert all(weight.is_contiguous() or weight.T.is_contiguous() for weight in weights)


@pytest.mark.parametrize("kind", ["language model", "classifier"])
def test_bfloat16_drops_the_weights_that_stock_drops(kind, monkeypatch):
    stock, calls, dropped = first_gradients(MAKERS[kind]()), [], layers.dropped_in_bfloat16
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: True)
    monkeypatch.setattr(layers, "MIN_WORK", 0)
    monkeypatch.setattr(layers, "dropped_in_bfloat16", lambda *a: calls.append(1) or dropped(*a))
    ours = first_gradients(MAKERS[kind](cbs=[FastStep()]).to_bf16())
    assert calls
    assert 0 < (ours - stock).norm() < 0.1 * stock.norm()


def test_weight_dropout_in_bfloat16_has_torchs_mask_and_gradient():
    weight, grad_dropped, results = torch.randn(3000, 200, requires_grad=True), torch.randn(3000, 200).bfloat16(), []
    for dropout in layers.dropped_in_bfloat16, F.dropout:
        torch.manual_seed(0)
        dropped = dropout(weight, 0.3).bfloat16()
        results.append([dropped, *torch.autograd.grad(dropped, weight, grad_dropped)])
    torch.testing.assert_close(*results)


def assert_same_with_gradients(ours, theirs, inputs):
    grad_output = torch.randn_like(ours)
    torch.testing.assert_close(*([out, *torch.autograd.grad(out, inputs, grad_output)] for out in (ours, theirs)))


@settings(max_examples=30)
@given(st.lists(st.tuples(st.integers(0, 2), st.integers(0, 3)), min_size=1, max_size=5))
def test_pooling_is_fastais(paddings):
    output, steps = torch.randn(len(paddings), 12, 3, requires_grad=True), torch.arange(12)
    mask = torch.stack([(steps < 4 * n_chunks) | (steps >= 12 - n_last) for n_chunks, n_last in paddings])
    assert_same_with_gradients(concat_pool(output, mask, 4), fa.masked_concat_pool(output, mask, 4), output)


@settings(max_examples=30)
@given(st.integers(2, 6), st.booleans(), st.floats(0.1, 3), st.floats(0.1, 3))
def test_ar_and_tar_are_fastais(n_steps, is_one_tensor, alpha, beta):
    raw = torch.randn(3, n_steps, 4, requires_grad=True)
    dropped = raw if is_one_tensor else torch.randn_like(raw, requires_grad=True)
    plain = alpha * dropped.pow(2).mean() + beta * (raw[:, 1:] - raw[:, :-1]).pow(2).mean()
    assert_same_with_gradients(activation_penalty(dropped, raw, alpha, beta), plain, [dropped, raw])


@pytest.mark.parametrize("lead", [0, 12, -200])  # an ordinary target, an almost certain one, and one that underflows
def test_the_softmax_in_bfloat16_keeps_each_gradients_digits(lead):
    logits, tokens = torch.randn(4, 50).bfloat16(), torch.tensor([3, 0, 49, 7])
    logits[torch.arange(4), tokens] += lead
    expected = F.cross_entropy(exact := logits.double().requires_grad_(), tokens)
    expected.backward()
    targets, best, argmax = Targets(tokens[:, None], torch.full((4, 1), 0.25), None), tokens.clone(), logits.argmax(1)
    loss = _softmax_by_numba(logits, targets, torch.ones(1), best, None)
    assert torch.equal(best, argmax)
    assert float(loss) == pytest.approx(expected.item(), abs=5e-3)
    torch.testing.assert_close(logits.double(), exact.grad, rtol=0.02, atol=1e-30)


def test_they_resume_bit_for_bit(use_onednn):
    def fitted(folder, *cbs):
        learn = MAKERS["language model"](cbs=[FastStep()])
        learn.fit_one_cycle(1, 1e-2, cbs=[SaveCheckpoint(folder, every=1), *cbs])
        return nn.utils.parameters_to_vector(learn.model.parameters())

    use_onednn()
    with pytest.raises(Crash):
        fitted("run", CrashAfterStep(3))
    assert torch.equal(fitted("run"), fitted("other"))


def test_a_prediction_agrees_for_any_batch_and_kernel(use_onednn):
    model = train_classifier(DF, label_col="label", model=save_bert(), epochs=0)
    expected, calls = probs_in(model.predict(NEW)), use_onednn()
    assert probs_in(model.predict(NEW)) == pytest.approx(expected, abs=1e-5)
    assert probs_in(model.predict(NEW[2])) == pytest.approx(expected[2:3], abs=1e-5)
    assert calls


@pytest.mark.parametrize("kind", ["lora", "encoder"])
def test_bfloat16_takes_plain_attention_and_casts_a_frozen_weight_once(kind, monkeypatch):
    exact, copies, cast = first_gradients(MAKERS[kind]()), {}, layers.CastWeights.__call__

    def noted(self, weight):
        copies.setdefault(weight, []).append(copy := cast(self, weight))
        return copy

    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: True)
    monkeypatch.setattr(layers.CastWeights, "__call__", noted)
    monkeypatch.setattr("fastai_lmfast.callback.fast_step.only_known_callbacks", lambda learn: True)
    with torch.profiler.profile() as profile:
        ours = first_gradients(MAKERS[kind](cbs=[FastStep()]).to_bf16())
    assert 0 < (ours - exact).norm() < 0.1 * exact.norm()
    assert not any("attention" in event.key and "backward" in event.key for event in profile.key_averages())
    assert bool(copies) == (kind == "lora")
    assert all(len(set(map(id, made))) <= 2 < len(made) for made in copies.values())  # for training and for validation


@settings(max_examples=20)
@given(st.sampled_from(["none", "causal", "bool", "float"]), st.sampled_from([1, 2]), st.none() | st.just(0.3))
def test_plain_attention_is_torchs(mask, n_groups, scale):
    query, (key, value), sees = torch.randn(2, 4, 5, 3), torch.randn(2, 2, 4 // n_groups, 5, 3), torch.rand(2, 1, 5, 5)
    sees[0, 0, 1] = 0  # a row that sees nothing
    masks = {"bool": sees > 0.5, "float": sees.log()}
    options = {"attn_mask": masks.get(mask), "is_causal": mask == "causal", "scale": scale}
    expected = F.scaled_dot_product_attention(query.requires_grad_(), key, value, enable_gqa=n_groups > 1, **options)
    assert_same_with_gradients(plain_attention(query, key, value, **options), expected, query)


def test_the_fused_lstm_keeps_a_nan_saturates_and_goes_backward_twice():
    layer, x = nn.LSTM(3, 40, batch_first=True), 100 * torch.randn(2, 4, 3)
    outputs = fused_lstm(layer, layer.weight_ih_l0.detach(), x)[0]
    torch.testing.assert_close(outputs, layer(x)[0], atol=2e-5, rtol=0)
    first, second = (
        torch.autograd.grad(outputs.sum(), layer.weight_hh_l0, retain_graph=kept)[0] for kept in (True, False)
    )
    assert torch.equal(first, second)
    x[0, 0, 0] = torch.nan
    for dtype in torch.float32, torch.bfloat16:
        assert fused_lstm(layer, layer.weight_ih_l0.detach().to(dtype), x)[0][:, -1, 0].isnan().tolist() == [
            True,
            False,
        ]


def test_a_tiny_lstm_and_a_short_fit_stay_with_torch_in_float32():
    small, tiny_lstm = nn.LSTM(96, 192, batch_first=True), nn.LSTM(8, 8, batch_first=True)
    chosen = [layers.FastLayers(model, True, n) for model, n in [(small, 20_000), (small, 200), (tiny_lstm, 20_000)]]
    assert [(fast.has_kernels, fast.bfloat16) for fast in chosen] == [(True, True), (False, False), (False, False)]


def test_a_strided_bias_is_added_rightly(use_onednn):
    x, weight, bias, calls = torch.randn(9, 5), torch.randn(4, 5), torch.randn(8)[::2], use_onednn()
    torch.testing.assert_close(products.linear(x, weight, bias), F.linear(x, weight, bias))
    assert calls


class Checkpointed(nn.Module):
    def __init__(self, n_tokens):
        super().__init__()
        self.embedding, self.lstm = nn.Embedding(n_tokens, 6), nn.LSTM(6, 6, batch_first=True)
        self.head = nn.Linear(6, n_tokens)

    def forward(self, x):
        return self.head(checkpoint(lambda x: self.lstm(x)[0], self.embedding(x), use_reentrant=False))


def test_gradient_checkpointing_around_an_lstm_trains(use_onednn):
    def learner(*cbs):
        dls = FastLMDataLoaders.from_files(sentences(), bs=8, seq_len=9, seed=0)
        fa.set_seed(0)
        return fa.Learner(dls, Checkpointed(len(dls.vocab)), fa.CrossEntropyLossFlat(), cbs=list(cbs))

    stock, _ = first_gradients(learner()), use_onednn()
    torch.testing.assert_close(first_gradients(learner(FastStep())), stock, atol=2e-5, rtol=1e-3)


def test_two_transformers_train_in_bfloat16_in_two_threads(monkeypatch, recwarn):
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: True)
    learners = [MAKERS["gpt2"](cbs=[FastStep()]).to_bf16().remove_cb(fa.ProgressCallback) for _ in range(2)]
    learners[0].validate()
    assert not [warning for warning in recwarn if "Disabling" in str(warning.message)]
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda learn: learn.fit(2, 1e-3), learners))
    assert F.scaled_dot_product_attention is torch._C._nn.scaled_dot_product_attention
    assert [learn.model.config._attn_implementation for learn in learners] == ["sdpa"] * 2


@pytest.mark.parametrize("n_calls", range(1, 40, 3))
def test_an_interrupt_inside_a_patchs_start_or_end_leaves_nothing_behind(n_calls, use_onednn, monkeypatch):
    def interrupting(method):
        def call(change, *args):
            left[0] -= 1
            if left[0] == 0 and method.__name__ == "__exit__":
                raise KeyboardInterrupt
            method(change, *args)
            if left[0] == 0:
                raise KeyboardInterrupt

        return call

    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: True)
    learn, left, _ = MAKERS["language model"](cbs=[FastStep()]).to_bf16(), [n_calls], use_onednn()
    for name in "__enter__", "__exit__":
        monkeypatch.setattr(Change, name, interrupting(getattr(Change, name)))
    with pytest.raises(KeyboardInterrupt):
        learn.fit(1)
    assert not torch.is_autocast_enabled("cpu")
    assert not [module for module in learn.model.modules() if "forward" in vars(module)]
