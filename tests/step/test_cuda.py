"""`graphs` and `kernel`. On a CPU the graphs are an eager stand-in, and the kernel runs in Triton's interpreter."""

from functools import partial

import fastai.text.all as fa
import pytest
import torch
from helpers import random_store
from hypothesis import given, settings
from hypothesis import strategies as st
from learners import GPU, TINY, Crash, CrashAt, Instrument, frame
from steps import DEVICES, CpuAutocast, record_eagerly
from torch import nn

from fastai_lmfast import FastLMDataLoaders, FastStep, FastTextDataLoaders, LazyCheckpoint, SaveCheckpoint
from fastai_lmfast.common.devices import TESTED
from fastai_lmfast.step.cuda import graphs
from fastai_lmfast.step.loss import CrossEntropy, Fusion, linear_cross_entropy, softmax_by_torch

on_each_device = pytest.mark.parametrize("device", DEVICES)
with_triton = pytest.mark.parametrize("device", [pytest.param("cpu", marks=pytest.mark.stand_in), GPU])


@pytest.fixture(autouse=True)
def replays(monkeypatch):
    "Every `Replay` that the test makes."
    made, make = [], graphs.Replay
    monkeypatch.setitem(graphs.RECORDERS, "cpu", record_eagerly)
    monkeypatch.setattr(graphs, "Replay", lambda *args: made.append(make(*args)) or made[-1])
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)  # it has no LSTM in half precision on every CPU
    return made


def learner(kind, device, *cbs, precision=None, drop_mult=1e-12, **options):
    fa.set_seed(0)
    if precision:
        cbs += ((CpuAutocast if device == "cpu" else fa.MixedPrecision)(precision, **options),)
    common = {"drop_mult": drop_mult, "pretrained": False, "cbs": list(cbs), "metrics": fa.accuracy}
    if kind == "lm":  # 10 full batches and a short one
        dls = FastLMDataLoaders.from_store(random_store(20), bs=4, seq_len=8, device=device)
        learn = fa.language_model_learner(dls, fa.AWD_LSTM, fa.awd_lstm_lm_config | TINY, **common)
    else:  # up to 7 chunks, of which 3 are kept, and a short last batch
        dls = FastTextDataLoaders.from_df(frame(100), bs=9, seq_len=5, drop_last=False, device=device)
        # The head has no hidden layer, since rounding can flip a ReLU, and the two fits would then drift apart.
        sizes = {"seq_len": 5, "max_len": 15, "lin_ftrs": [], "config": fa.awd_lstm_clas_config | TINY}
        learn = fa.text_classifier_learner(dls, fa.AWD_LSTM, **sizes, **common)
    learn.model.to(device)
    return learn


def flat(learn):
    return torch.cat([p.detach().flatten().cpu() for p in learn.model.parameters()])


def frozen(learn):
    learn.freeze()
    learn.fit(2, 1e-2)


def with_all_else(learn):
    learn.lr_find(num_it=8, end_lr=1e-3, show_plot=False, suggest_funcs=None)
    learn.fine_tune(1, 1e-2, cbs=fa.GradientAccumulation(12))
    learn.save("model")
    learn.export()
    assert b"fastai_lmfast.step.cuda.graphs" not in fa.Path("export.pkl").read_bytes()


FITS = {"unfrozen": lambda learn: learn.fit(2, 1e-2), "frozen": frozen, "with all else": with_all_else}
CASES = [(fit, None) for fit in FITS] + [(fit, half) for fit in ("unfrozen", "frozen") for half in ("fp16", "bf16")]


@pytest.mark.parametrize("kind", ["lm", "classifier"])
@pytest.mark.parametrize(("fit", "precision"), CASES)
@on_each_device
def test_the_weights_are_the_plain_learners(kind, fit, precision, device, replays):
    def update(*cbs, precision=precision):
        start = flat(learn := learner(kind, device, *cbs, precision=precision))
        learn.opt_func = partial(fa.Adam, eps=1e-2)  # with a small eps, Adam magnifies the rounding of a zero
        FITS[fit](learn)
        return flat(learn) - start

    ours, plain = update(FastStep(graphs=True, kernel=device == "cuda")), update()
    rounding = 3 * (plain - update(precision=None)).norm() if precision else 1e-3 * plain.norm()
    assert (ours - plain).norm() <= rounding
    assert sum(replay.n_calls for replay in replays) >= 16
    assert len(replays) <= (3 if fit == "with all else" else 1) * (2 if kind == "lm" else 5)


@pytest.mark.gpu
def test_both_are_on_by_default_on_a_gpu(replays, monkeypatch, capsys):
    from fastai_lmfast.step.cuda import softmax as kernel

    calls, softmax = [], kernel.softmax_by_triton
    monkeypatch.setattr(kernel, "softmax_by_triton", lambda *args: calls.append(args) or softmax(*args))
    (learn := learner("lm", "cuda", FastStep())).fit(1)
    assert (len(replays), len(calls)) == (2, len(learn.dls.train) + len(learn.dls.valid))
    assert "FastStep" not in capsys.readouterr().out


@on_each_device
def test_each_replay_draws_fresh_masks(device, replays):
    encoder, words = fa.AWD_LSTM(9, 8, 8, 2).to(device), torch.randint(9, (4, 6), device=device)
    replayed, outputs = graphs.EncoderGraphs(encoder, graphs.RECORDERS[device]), []
    encoder.encoder_dp.embed_p = 0
    for _ in range(3):
        replayed.start_batch()
        encoder.reset()
        outputs.append(replayed.of_tokens(words))
    assert (len(replays), replays[0].n_calls, len(torch.stack(outputs).unique(dim=0))) == (1, 3, 3)


@pytest.mark.parametrize("kind", ["lm", "classifier"])
@on_each_device
def test_a_run_with_dropout_resumes_and_loads(kind, device, monkeypatch):
    def fit(*cbs):
        learn = learner(kind, device, FastStep(graphs=True), precision="fp16", drop_mult=1, init_scale=2.0**22)
        learn.fit_one_cycle(2, 1e-2, cbs=list(cbs))
        return learn

    with pytest.raises(Crash):
        fit(SaveCheckpoint("run", every=1), CrashAt(5))
    resumed, unbroken = fit(SaveCheckpoint("run")), fit()
    tolerance = {"atol": 0, "rtol": 0} if device == "cpu" else {"atol": 2e-3, "rtol": 0}
    torch.testing.assert_close(flat(resumed), flat(unbroken), **tolerance)
    lazy = learner(kind, device, FastStep(graphs=True), LazyCheckpoint("run"))
    lazy.fit(1, 0.0)
    torch.testing.assert_close(flat(lazy), flat(resumed))


@on_each_device
def test_the_number_of_graphs_is_bounded(device, replays, monkeypatch):
    def more_dropout(cb):
        cb.model[0].input_dp.p += 1e-3

    learner("lm", device, FastStep(graphs=True), fa.Callback(after_batch=more_dropout)).fit(2)
    assert len(replays) == graphs.MAX_CHANGES + 2  # and one for validation
    replays.clear()
    monkeypatch.setattr(graphs, "MAX_GRAPHS", 2)
    learner("classifier", device, FastStep(graphs=True)).fit(1)
    assert len(replays) == 3


@on_each_device
def test_a_failure_is_an_error_if_demanded_and_one_notice_if_not(device, monkeypatch, capsys):
    def fail(functions):
        raise RuntimeError("operation not permitted when stream is capturing")

    monkeypatch.setitem(graphs.RECORDERS, device, fail)
    monkeypatch.setitem(TESTED, "graphs", {device})
    with pytest.raises(RuntimeError, match=r"FastStep\(graphs=True\).*not permitted"):
        learner("lm", device, FastStep(graphs=True)).fit(1)
    (ours := learner("lm", device, FastStep(kernel=False))).fit(2)
    (plain := learner("lm", device)).fit(2)
    torch.testing.assert_close(flat(ours), flat(plain), atol=1e-4, rtol=0)
    assert capsys.readouterr().out.count("the encoder runs as before") == 1


@with_triton
@settings(max_examples=15)
@given(
    st.integers(1, 6), st.sampled_from([3, 64, 70, 9001]), st.sampled_from([0, 0.3]), st.booleans(),
    st.sampled_from([torch.float32, torch.float16]),
)  # fmt: skip
def test_the_kernel_is_torchs_softmax(device, n_rows, n_tokens, smoothing, has_bias, dtype):
    from fastai_lmfast.step.cuda.softmax import softmax_by_triton

    torch.manual_seed(n_rows)
    head, targets = nn.Linear(5, n_tokens, has_bias).to(device), torch.randint(n_tokens, [n_rows], device=device)
    inputs = [hidden := (3 * torch.randn(n_rows, 5, device=device)).requires_grad_(), *head.parameters()]
    results = []
    for softmax in softmax_by_triton, softmax_by_torch:
        best = torch.empty_like(targets)
        fusion = Fusion(CrossEntropy(1, smoothing, "sum"), dtype, 8.0, softmax, best)
        loss = linear_cross_entropy(hidden, head, targets, fusion)
        results.append([loss, *torch.autograd.grad(loss, inputs)])
        assert best.max() < n_tokens
    torch.testing.assert_close(*results, atol=1e-4 if dtype == torch.float32 else 3e-2, rtol=1e-3)


@with_triton
def test_the_kernel_trains_an_awd_lstm_and_a_transformer(device):
    from tiny_causal import tiny, tiny_dls

    from fastai_lmfast import causal_lm_learner

    for make in (
        partial(learner, "lm", device),
        lambda *cbs: causal_lm_learner(
            tiny_dls(device=device), tiny(attn_pdrop=0.0, embd_pdrop=0.0, resid_pdrop=0.0), cbs=list(cbs)
        ),
    ):
        learners = make(FastStep(kernel=True)), make()
        for learn in learners:
            learn.fit(1, 1e-3)
        torch.testing.assert_close(*map(flat, learners), atol=1e-4, rtol=0)


@on_each_device
def test_a_fit_that_resumes_at_a_short_batch_records_the_full_ones_and_frees_them(device, replays):
    with pytest.raises(Crash):
        learner("lm", device, FastStep(graphs=True), SaveCheckpoint("run", every=1), CrashAt(10)).fit(2)
    shapes = []
    note = Instrument(before_backward=lambda cb: shapes.append(replays[-1].inputs[0].shape[1]))
    learner("lm", device, FastStep(graphs=True), SaveCheckpoint("run", every=1), note).fit(2)
    assert shapes[-2] == 8
    assert not any(hasattr(replay, "forward") for replay in replays[-2:])


@on_each_device
def test_a_hook_that_is_added_in_an_epoch_is_not_passed_over(device):
    def hook(cb):
        if cb.iter == 2:
            cb.model[0].rnns[0].register_forward_hook(lambda *_: None)

    with pytest.raises(RuntimeError, match="isn't a stock AWD-LSTM"):
        (learn := learner("lm", device, FastStep(graphs=True), fa.Callback(before_backward=hook))).fit(1)
    assert learn.train_iter == 3


@pytest.mark.gpu
@pytest.mark.parametrize("replayed", [False, True])
def test_an_lstms_small_gradients_survive_bfloat16(replayed):
    def gradient(*cbs, **options):
        shrink = fa.Callback(before_backward=lambda cb: cb.learn.loss_grad.mul_(1e-5))
        note = fa.Callback(before_step=lambda cb: seen.append(cb.model[0].rnns[0].weight_hh_l0_raw.grad.clone()))
        seen = []
        learner("lm", "cuda", shrink, note, *cbs, **options).fit(1, 0.0)
        return seen[0]

    ours, exact = gradient(FastStep(graphs=replayed), precision="bf16"), gradient()
    assert (ours - exact).norm() < 0.03 * exact.norm()
