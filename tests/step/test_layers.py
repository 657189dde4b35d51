"""The faster layers give torch's results, with either kernel for products."""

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

from fastai_lmfast import (
    FastLMDataLoaders,
    FastStep,
    FastTextDataLoaders,
    SaveCheckpoint,
    causal_lm_learner,
    sequence_classifier_learner,
    train_classifier,
)
from fastai_lmfast.step import layers, products
from fastai_lmfast.step.attention import plain_attention
from fastai_lmfast.step.lstm import fused_lstm, is_fused_quicker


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
        monkeypatch.setattr(layers, "is_fused_quicker", lambda *_: True)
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
    assert F.scaled_dot_product_attention is torch._C._nn.scaled_dot_product_attention


@settings(max_examples=20)
@given(st.sampled_from(["none", "causal", "bool", "float"]), st.sampled_from([1, 2]), st.none() | st.just(0.3))
def test_plain_attention_is_torchs(mask, n_groups, scale):
    query, (key, value), sees = torch.randn(2, 4, 5, 3), torch.randn(2, 2, 4 // n_groups, 5, 3), torch.rand(2, 1, 5, 5)
    masks = {"bool": (sees > 0.5) | torch.eye(5).bool(), "float": sees.log()}
    options = {"attn_mask": masks.get(mask), "is_causal": mask == "causal", "scale": scale, "enable_gqa": n_groups > 1}
    expected = F.scaled_dot_product_attention(query, key, value, **options)
    torch.testing.assert_close(plain_attention(query, key, value, **options), expected)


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


def test_a_tiny_lstm_and_a_short_float32_fit_stay_with_torch():
    layer, x = nn.LSTM(96, 192, batch_first=True), torch.zeros(64, 72, 96)
    cases = (x, torch.bfloat16, 1), (x[:2], torch.bfloat16, 500), (x, torch.float32, 500), (x, torch.float32, 5)
    assert [is_fused_quicker(layer, *case) for case in cases] == [True, False, True, False]
