"""The two switches that change the update: negatives, and bfloat16 on a CPU."""

import math
from functools import partial

import fastai.text.all as fa
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import sentences
from hypothesis import given, settings
from hypothesis import strategies as st
from learners import GPU, STAND_IN, Crash, CrashAt, classifier, frame, lm, weights
from steps import CpuAutocast, Record, Sharpen, shapes_seen
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from fastai_lmfast import (
    Checkpoint,
    CheckpointError,
    FastLMDataLoaders,
    FastStep,
    FastTextDataLoaders,
    SaveCheckpoint,
    TokenPerplexity,
    TokenStore,
)
from fastai_lmfast.cli.main import main
from fastai_lmfast.step.loss import CrossEntropy, Fusion, linear_cross_entropy
from fastai_lmfast.step.lstm import fused_lstm
from fastai_lmfast.training import fitting as train

V = 300
pytestmark = pytest.mark.filterwarnings("ignore:.*CUDA is not available")


@pytest.fixture
def bfloat16(monkeypatch):
    "Says whether the CPU has the instructions. torch emulates them where it hasn't."
    monkeypatch.setattr("fastai_lmfast.step.layers.MIN_WORK", 0)  # or a tiny model would stay in float32
    return lambda has: monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: has)


def loaders(n=40, device="cpu"):
    "Each article counts up from a random token. The last third of the vocabulary never occurs."
    starts = np.random.default_rng(0).integers(2, 190, n)
    store = TokenStore.from_ids([range(start, start + 10) for start in starts], vocab=[f"w{i}" for i in range(V)])
    return FastLMDataLoaders.from_store(store, bs=4, seq_len=10, device=device)


def flat(learn):
    return torch.cat([p.detach().flatten().cpu() for p in learn.model.parameters()])


@pytest.mark.parametrize("device", ["cpu", GPU, STAND_IN])
@pytest.mark.parametrize(("has_bias", "reduction"), [(True, "mean"), (False, "sum")])
def test_the_mean_of_many_draws_is_near_the_exact_loss_and_gradient(has_bias, reduction, device):
    torch.manual_seed(0)
    head, targets = nn.Linear(6, V, has_bias).to(device), torch.tensor([5, 1, 9, 5, 1, 250, 0], device=device)
    inputs = [hidden := torch.randn(7, 6, device=device).requires_grad_(), *head.parameters()]

    def result(loss):
        return torch.cat([t.flatten() for t in (loss.detach(), *torch.autograd.grad(loss, inputs))]).cpu()

    exact = result(F.cross_entropy(head(hidden), targets, ignore_index=1, reduction=reduction))
    fusion = Fusion(CrossEntropy(ignore_index=1, reduction=reduction), torch.float32, negatives=60)
    draws = torch.stack([result(linear_cross_entropy(hidden, head, targets, fusion)) for _ in range(60)])
    assert (draws - exact).norm(dim=1).mean() > 3 * (draws.mean(0) - exact).norm()
    assert abs(draws.mean(0)[0] / exact[0] - 1) < 0.01
    for n in V - 4, V:  # four tokens are targets
        torch.testing.assert_close(
            result(linear_cross_entropy(hidden, head, targets, fusion._replace(negatives=n))), exact
        )


def test_with_the_whole_vocabulary_it_is_the_plain_learner():
    (ours := lm(loaders(), cbs=FastStep(negatives=V))).fit(1, 1e-2)
    (plain := lm(loaders())).fit(1, 1e-2)
    torch.testing.assert_close(flat(ours), flat(plain), atol=1e-4, rtol=0)


def test_it_learns_as_the_exact_step_does_and_validates_on_the_whole_softmax():
    def perplexity(step):
        (learn := lm(loaders(400), drop_mult=0.1, metrics=TokenPerplexity(), cbs=step)).fit_one_cycle(2, 3e-2)
        reported = learn.recorder.values[-1][-1]
        learn.remove_cb(step)
        assert learn.validate()[1] == pytest.approx(reported, rel=1e-4)
        return reported, learn.get_preds()[0][..., 200:].sum(-1).mean()

    (sampled, of_absent), (exact, exactly_of_absent) = perplexity(FastStep(negatives=40)), perplexity(FastStep())
    assert sampled != exact
    assert abs(math.log(sampled / exact)) < 0.15
    assert of_absent < 1.5 * exactly_of_absent


def test_adding_a_gradient_in_place_is_adding_it():
    def fit(is_hooked):
        learn = lm(loaders(), cbs=[FastStep(negatives=20), fa.GradientAccumulation(8)])
        for p in learn.model.parameters() if is_hooked else ():
            p.register_hook(lambda gradient: layouts.add(gradient.layout))
        learn.fit(1, 1e-2)
        return flat(learn)

    layouts = set()
    torch.testing.assert_close(fit(True), fit(False))
    assert layouts == {torch.strided}


def test_training_makes_neither_the_whole_logits_nor_a_dense_gradient_of_the_embedding():
    learn, seen = lm(loaders(), cbs=FastStep(negatives=20)), []
    learn.fit(1, cbs=fa.Callback(before_step=lambda cb: seen.append(cb.model[0].encoder.weight.grad)))
    assert all(gradient is seen[0] and not gradient.is_sparse for gradient in seen)
    learn.dls.valid = learn.dls.valid.new(learn.dls.valid.store[:0])
    with shapes_seen() as shapes:
        learn.fit(1)
    assert (40, V) not in shapes
    assert (40, 64) in shapes


@pytest.mark.parametrize(
    ("is_half", "device"), [(False, "cpu"), (True, "cpu"), pytest.param(False, "standin", marks=STAND_IN.marks)]
)
def test_it_resumes_bit_for_bit_under_accumulation(is_half, device, bfloat16):
    bfloat16(True)

    def fit(*cbs, negatives=20):
        learn = lm(loaders(13, device), cbs=[FastStep(negatives=negatives), fa.GradientAccumulation(8)])
        (learn.to_bf16() if is_half else learn).fit_one_cycle(2, 1e-2, cbs=list(cbs))
        return weights(learn)

    with pytest.raises(Crash):
        fit(SaveCheckpoint("run", every=1), CrashAt(3))
    with pytest.raises(CheckpointError, match="negatives 20 -> None"):
        fit(SaveCheckpoint("run"), negatives=None)
    assert fit(SaveCheckpoint("run")) == fit()


def test_a_fit_that_stopped_in_bf16_resumes_in_fp16(capsys):
    def fit(mode, *cbs):
        model = nn.Sequential(nn.Embedding(V, 4), nn.Linear(4, V))
        learn = fa.Learner(loaders(), model, fa.CrossEntropyLossFlat(), cbs=CpuAutocast(mode))
        learn.fit(1, cbs=[SaveCheckpoint("run", every=1), *cbs])

    with pytest.raises(Crash):
        fit("bf16", CrashAt(2))
    fit("fp16")
    assert "resuming" in capsys.readouterr().out


@pytest.mark.parametrize(
    "options",
    [
        lambda: {"loss_func": fa.LabelSmoothingCrossEntropyFlat()},
        lambda: {"loss_func": fa.CrossEntropyLossFlat(weight=torch.arange(float(V)))},
        lambda: {"cbs": [Sharpen()]},
    ],
)
def test_what_cannot_be_sampled_gets_the_exact_step_and_one_notice(options, capsys):
    def fit(*cbs):
        fa.set_seed(0)
        model = nn.Sequential(nn.Embedding(V, 4), nn.Linear(4, V))
        learn = fa.Learner(loaders(), model, **{"loss_func": fa.CrossEntropyLossFlat(), **options()})
        learn.fit(2, 1e-2, cbs=list(cbs))
        return flat(learn)

    torch.testing.assert_close(fit(FastStep(negatives=5)), fit(), atol=1e-4, rtol=0)
    assert capsys.readouterr().out.count("without negatives") == 1


@pytest.mark.parametrize("event", ["after_loss", "after_batch"])
def test_reading_the_logits_after_a_sampled_loss_is_an_error(event):
    with pytest.raises(RuntimeError, match=r"FastStep.*negatives"):
        lm(loaders(), cbs=[FastStep(negatives=5), fa.Callback(**{event: lambda cb: cb.pred.max()})]).fit(1)


@pytest.mark.parametrize("wrong", [0, -1, 2.5, True, "9"])
def test_a_wrong_number_is_refused_at_once(wrong):
    with pytest.raises((TypeError, ValueError), match="negatives"):
        FastStep(negatives=wrong)


@settings(max_examples=30)
@given(*[st.integers(1, 6)] * 4, st.sets(st.integers(0, 6), max_size=6))
def test_our_lstm_is_torchs_whatever_is_frozen(n_rows, n_steps, n_inputs, n_units, frozen):
    torch.manual_seed(n_rows)
    layer, x = nn.LSTM(n_inputs, n_units, batch_first=True), torch.randn(n_rows, n_steps, n_inputs)
    leaves = [x, *(hidden := tuple(torch.randn(1, n_rows, n_units) for _ in range(2))), *layer.parameters()]
    leaves = [t for i, t in enumerate(leaves) if t.requires_grad_(i not in frozen).requires_grad]

    def result(forward):
        outputs, (h, c) = forward(x, hidden)
        return outputs, h, c, torch.autograd.grad(outputs.square().sum() + h.sum() + c.sin().sum(), leaves)

    ours = result(partial(fused_lstm, layer, layer.weight_ih_l0.detach()))
    torch.testing.assert_close(ours, result(layer), atol=1e-5, rtol=1e-4)


class Products(TorchDispatchMode):
    "Counts the multiplications in products of matrices, by type."

    def __init__(self):
        super().__init__()
        self.counts = {torch.float32: 0, torch.bfloat16: 0}

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        assert "rnn" not in str(function)
        if "linear_pointwise" in str(function):
            self.counts[args[0].dtype] += args[0].numel() * args[1].shape[0]
        elif function.overloadpacket in (torch.ops.aten.mm, torch.ops.aten.addmm, torch.ops.aten.addmm_):
            self.counts[args[-1].dtype] += args[-2].numel() * args[-1].shape[1]
        return function(*args, **(kwargs or {}))


def transformer(**kwargs):
    from tiny_causal import tiny, tiny_dls

    from fastai_lmfast import causal_lm_learner

    return causal_lm_learner(tiny_dls(), tiny(attn_pdrop=0.0, embd_pdrop=0.0, resid_pdrop=0.0), **kwargs)


MAKERS = {
    "language model": lambda **kwargs: lm(loaders(20), **kwargs),
    "classifier": lambda **kwargs: classifier(
        FastTextDataLoaders.from_df(frame(40), bs=16, seq_len=9, seed=0), seq_len=9, **kwargs
    ),
    "transformer": transformer,
}


@pytest.mark.parametrize("is_frozen", [False, True])
@pytest.mark.parametrize("kind", MAKERS)
def test_to_bf16_takes_the_products_in_bfloat16_and_keeps_the_rest_in_float32(
    kind, is_frozen, bfloat16, capsys, monkeypatch
):

    def first_gradient(learn):
        learn.freeze() if is_frozen else learn.unfreeze()
        learn.fit(1, cbs=(record := Record()))
        return record.seen[0]

    bfloat16(True)
    plain = first_gradient(MAKERS[kind]())
    learn = MAKERS[kind](cbs=[FastStep()]).to_bf16()
    with Products() as products:
        ours = first_gradient(learn)
    assert products.counts[torch.float32] < products.counts[torch.bfloat16] / 100
    assert 0 < (ours - plain)[1:].norm() < (0.2 if kind == "classifier" else 0.03) * plain[1:].norm()
    states = [t for state in learn.opt.state.values() for t in state.values() if isinstance(t, torch.Tensor)]
    assert {t.dtype for t in [*learn.model.parameters(), *states, learn.get_preds()[0]]} == {torch.float32}
    assert not torch.is_autocast_enabled("cpu")
    assert "FastStep" not in capsys.readouterr().out


def test_without_the_instructions_it_stays_in_float32_with_one_notice(bfloat16, capsys):
    bfloat16(False)
    (ours := lm(loaders(), cbs=FastStep()).to_bf16()).fit(2)
    (plain := lm(loaders(), cbs=FastStep())).fit(2)
    assert weights(ours) == weights(plain)
    assert capsys.readouterr().out.count("no bfloat16 instructions") == 1


def test_the_command_uses_both_unless_told(bfloat16, monkeypatch):
    chosen, precision = [], train._precision
    monkeypatch.setattr(train, "_precision", lambda *args: chosen.append(precision(*args)) or chosen[-1])

    def step_of(run, *flags):
        sizes = "--emb-sz 8 --n-hid 8 --n-layers 1 --epochs 1 --words 0 --min-freq 1 --no-gpu"
        assert main([*f"train a.txt --articles line --out {run} {sizes}".split(), *flags]) == 0
        fit = Checkpoint.open(run).record["fits"][0]
        return fit["negatives"], chosen[-1]

    fa.Path("a.txt").write_text("\n".join(sentences(60)))
    bfloat16(True)
    assert step_of("tiny") == (None, "fp32")
    monkeypatch.setattr(train, "NEGATIVES", 10)
    monkeypatch.setattr(train, "TINY_MODEL", 10)
    assert step_of("both") == (10, "bf16")
    assert step_of("exact", "--negatives", "0") == (None, "bf16")
    assert step_of("full", "--no-mixed-precision") == (10, "fp32")
    assert step_of("stock", "--no-fast-step") == (None, "fp32")
    bfloat16(False)
    assert step_of("older") == (10, "fp32")
