"""The standard is the same Learner without `FastStep`, and the judge of rounding is that Learner in float64."""

import copy
from functools import partial

import fastai.text.all as fa
import pytest
import torch
from helpers import IS_WINE, random_store, run
from hypothesis import given, settings
from hypothesis import strategies as st
from learners import GPU, STAND_IN, TINY, Crash, CrashAt, classifier, frame, lm, weights
from steps import DEVICES, CpuAutocast, Record, Sharpen, shapes_seen
from torch import nn

from fastai_lmfast import (
    DataFraction,
    FastLMDataLoaders,
    FastStep,
    FastTextDataLoaders,
    LazyCheckpoint,
    SaveCheckpoint,
    TokenLoss,
)
from fastai_lmfast.step import loss as fused


@pytest.fixture(autouse=True)
def several_chunks(monkeypatch):
    monkeypatch.setattr(fused, "_chunk_rows", lambda n_tokens, device: 17)


def loaders(device="cpu"):
    return FastLMDataLoaders.from_store(random_store(60), bs=5, seq_len=10, device=device)


def trained(*cbs, double=False, device="cpu", config=(), fit=None, loss_func=None, **kwargs):
    fa.set_seed(0)
    config = fa.awd_lstm_lm_config | TINY | dict(config)
    learn = fa.language_model_learner(
        loaders(device), fa.AWD_LSTM, config, 1e-12, pretrained=False, cbs=[*cbs, record := Record()], **kwargs
    )
    learn.loss_func = loss_func or learn.loss_func
    learn.model.to(device, torch.float64 if double else torch.float32)
    if double:  # fastai's flat losses would cast the logits to float32
        loss = learn.loss_func.func
        learn.loss_func = lambda pred, y: loss(pred.flatten(0, 1), y.flatten().as_subclass(type(pred))).float()
    (fit or partial(fa.Learner.fit_one_cycle, n_epoch=1, lr_max=slice(1e-3, 1e-2), wd=0.1))(learn)
    assert len(record.seen) >= 6
    return torch.cat(record.seen), torch.cat([p.detach().cpu().double().flatten() for p in learn.model.parameters()])


@pytest.mark.parametrize(
    ("min_work", "negatives", "is_fused"), [(1 << 23, None, False), (1 << 23, 99, True), (9, None, True)]
)
def test_a_tiny_step_is_left_to_torch_unless_it_has_negatives(min_work, negatives, is_fused, monkeypatch):
    class Look(fa.Callback):
        def after_loss(self):
            kinds.add(type(self.pred).__name__ == "LazyLogits")

    monkeypatch.setattr("fastai_lmfast.step.layers.MIN_BATCH_WORK", min_work)
    kinds = set()
    torch.testing.assert_close(trained(FastStep(negatives=negatives), Look()), trained(), rtol=1e-3, atol=1e-4)
    assert kinds == {is_fused}


def fine_tune(learn):
    learn.fine_tune(1, 1e-2)


CASES = {
    "default": {},
    "untied, without a bias": {"config": {"tie_weights": False, "out_bias": False}},
    "torch's smoothing": {"loss_func": fa.CrossEntropyLossFlat(label_smoothing=0.2, ignore_index=5)},
    "fastai's smoothing": {"loss_func": fa.LabelSmoothingCrossEntropyFlat(eps=0.2)},
    "sum": {"loss_func": fa.CrossEntropyLossFlat(reduction="sum")},
    "no penalties": {"alpha": 0, "beta": 0, "wd_bn_bias": True},
    "frozen, then not": {"fit": fine_tune},
    "accumulated and clipped": {"cbs": [partial(fa.GradientAccumulation, 10), partial(fa.GradientClip, 0.05)]},
    "a fraction": {"cbs": [partial(DataFraction, 0.5)]},
}


ON_THE_STAND_IN = ["fastai's smoothing"]  # it is slow


@pytest.mark.parametrize(
    ("case", "device"),
    [
        *((case, "cpu") for case in CASES),
        *(pytest.param(case, *GPU.values, marks=GPU.marks) for case in CASES),
        *(pytest.param(case, *STAND_IN.values, marks=STAND_IN.marks) for case in ON_THE_STAND_IN),
    ],
)
def test_losses_gradients_and_weights_are_the_plain_learners(case, device, capsys):
    def result(*more, **options):
        cbs = [make() for make in CASES[case].get("cbs", [])]
        where = "cpu" if options.get("double") and device == "standin" else device  # which has no float64
        return trained(*cbs, *more, device=where, **{k: v for k, v in CASES[case].items() if k != "cbs"}, **options)

    for ours, plain, exact in zip(result(FastStep()), result(), result(double=True)):
        assert (ours - exact).norm() <= 3 * (plain - exact).norm() < 1e-4 * exact.norm()
    assert "FastStep" not in capsys.readouterr().out


def embedding_model(*more):
    fa.set_seed(0)
    return nn.Sequential(nn.Embedding(24, 8), nn.Linear(8, 24), *more)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("mode", "options"), [("bf16", {}), ("fp16", {}), ("fp16", {"init_scale": 2.0**26})])
def test_half_precision_and_skipped_steps(mode, options, device):
    def result(*cbs, dtype=torch.float32):
        learn = fa.Learner(
            loaders(device),
            embedding_model().to(device, dtype),
            fa.CrossEntropyLossFlat(),
            cbs=[*cbs, record := Record()],
        )
        learn.fit(1, 1e-2)
        return torch.cat([p.detach().double().flatten() for p in learn.model.parameters()]), len(record.seen)

    half = partial(CpuAutocast if device == "cpu" else fa.MixedPrecision, mode, **options)
    (ours, n_steps), (plain, n_plain), (exact, n_all) = (
        result(half(), FastStep()),
        result(half()),
        result(dtype=torch.float64),
    )
    assert (n_steps < n_all) == bool(options)
    assert abs(n_steps - n_plain) <= 1
    assert ours.isfinite().all()
    assert (ours - exact).norm() <= 1.5 * (plain - exact).norm()


@given(
    st.integers(1, 40), st.integers(2, 30), st.sampled_from([0, 0.3]), st.sampled_from(["mean", "sum"]), st.booleans()
)
def test_the_fused_loss_is_torchs(n_rows, n_tokens, smoothing, reduction, has_bias):
    torch.manual_seed(n_rows)
    head, targets = nn.Linear(3, n_tokens, has_bias).double(), torch.randint(n_tokens, [n_rows])
    inputs = [hidden := (30 * torch.randn(n_rows, 3)).double().requires_grad_(), *head.parameters()]
    ours = fused.linear_cross_entropy(
        hidden, head, targets, fused.Fusion(fused.CrossEntropy(1, smoothing, reduction), torch.float64, 8.0)
    )
    plain = nn.functional.cross_entropy(
        head(hidden), targets, ignore_index=1, label_smoothing=smoothing, reduction=reduction
    )
    torch.testing.assert_close(ours, plain, equal_nan=True)
    if plain.isfinite():
        torch.testing.assert_close(torch.autograd.grad(3 * ours, inputs), torch.autograd.grad(3 * plain, inputs))


def test_the_whole_logits_never_exist_in_training():
    for cbs in [], [FastStep()]:
        learn = lm(FastLMDataLoaders.from_store(random_store(60), valid_pct=0, bs=5, seq_len=10), cbs=cbs)
        with shapes_seen() as seen:
            learn.fit(1)
        assert bool(seen & {(50, 24), (5, 10, 24)}) == (not cbs)


class TrainMetrics(fa.Callback):
    def after_create(self):
        self.recorder.train_metrics = True


@pytest.mark.parametrize(
    ("options", "notice"),
    [
        (lambda: {"model": embedding_model(nn.Tanh())}, "does more"),
        (lambda: {"cbs": [Sharpen()]}, "does more"),
        (lambda: {"loss_func": fa.FocalLossFlat()}, "the loss isn't"),
        (lambda: {"loss_func": fa.CrossEntropyLossFlat(weight=torch.arange(24.0))}, "the loss isn't"),
        (lambda: {"cbs": [TrainMetrics()], "metrics": fa.accuracy}, "metrics on training"),
        (lambda: {"opt_func": fa.ranger}, "the optimizer"),
        (lambda: {"opt_func": partial(fa.Adam, decouple_wd=False)}, "the optimizer"),
    ],
)
def test_what_it_cannot_speed_up_runs_as_before_with_one_notice(options, notice, capsys):
    results = []
    for cbs in [], [FastStep()]:
        learn = fa.Learner(
            loaders(), **{"model": embedding_model(), "loss_func": fa.CrossEntropyLossFlat(), **options()}
        ).add_cbs(cbs)
        for _ in range(2):
            learn.fit(1, 1e-2)
        results.append([learn.model.state_dict(), list(map(float, learn.recorder.values[0]))])
    torch.testing.assert_close(*results, atol=1e-5, rtol=1e-4)
    out = capsys.readouterr().out
    assert (out.count("FastStep:"), notice in out) == (1, True)


def test_stock_loaders_classifiers_lr_find_and_predictions():
    def results(make, dls, *cbs):
        learn = make(copy.deepcopy(dls), cbs=list(cbs))
        learn.lr_find(num_it=12, end_lr=0.01, show_plot=False, suggest_funcs=None)
        learn.fit(1)
        return learn.get_preds(dl=[learn.dls.valid.one_batch()])[0].as_subclass(torch.Tensor), learn.validate()[0]

    stock = fa.TextDataLoaders.from_df(frame(60), is_lm=True, bs=4, seq_len=20, num_workers=0)
    for make, dls in (lm, stock), (classifier, FastTextDataLoaders.from_df(frame(60), bs=8)):
        torch.testing.assert_close(results(make, dls, FastStep()), results(make, dls), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(("first", "second"), [(True, True), (True, False), (False, True)])
def test_a_run_resumes_with_or_without_it(first, second):
    def fit(is_fast, *cbs):
        (learn := lm(loaders(), cbs=[FastStep()] * is_fast)).fit_one_cycle(2, 1e-2, cbs=list(cbs))
        return learn.model.state_dict()

    with pytest.raises(Crash):
        fit(first, SaveCheckpoint("run", every=1), CrashAt(7))
    tolerance = 0 if first and second else 1e-5
    torch.testing.assert_close(fit(second, SaveCheckpoint("run")), fit(True), atol=tolerance, rtol=0)
    assert weights(lm(loaders(), 1, cbs=[FastStep(), LazyCheckpoint("run")])) == weights(
        lm(loaders(), 2, cbs=LazyCheckpoint("run"))
    )


class Interrupt(fa.Callback):
    def after_loss(self):
        if self.train_iter == 3:
            raise KeyboardInterrupt


@pytest.mark.parametrize("when", ["before_step", "after_batch", "interrupted"])
def test_files_are_stock_ones_at_any_time(when):
    def write(learn):
        learn.save("model")
        learn.export()

    class Write(fa.Callback):
        def __call__(self, event):
            if event == when and self.learn.train_iter == 2:
                write(self.learn.remove_cb(self))
                raise Crash

    learn = lm(fa.TextDataLoaders.from_df(frame(60), is_lm=True, bs=4, seq_len=20, num_workers=0), cbs=FastStep())
    with pytest.raises((Crash, KeyboardInterrupt)):
        learn.fit(1, cbs=Interrupt() if when == "interrupted" else Write())
    if when == "interrupted":
        write(learn)
    assert [name for o in (*learn.model.modules(), learn.opt) for name in ("forward", "step") if name in vars(o)] == []
    assert type(learn.loss_func) is fa.CrossEntropyLossFlat
    assert set(torch.load("models/model.pth", weights_only=False)["opt"]["state"][0]) == {"grad_avg", "sqr_avg", "step"}
    assert b"fastai_lmfast" not in fa.Path("export.pkl").read_bytes()
    assert fa.load_learner("export.pkl").predict("The cat", 2, no_bar=True).startswith("The cat")


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 1

    @staticmethod
    def backward(ctx, gradient):
        return -gradient


def each_tokens_loss(cb):
    with fa.NoneReduce(cb.loss_func) as loss_func:
        return loss_func(cb.pred, *cb.yb)


def add_to_loss(cb, term):
    cb.learn.loss_grad = cb.learn.loss_grad + term


# What a callback might do. Each gives a number or a tensor, which must be the plain Learner's too, or nothing.
DEEDS = {
    "accuracy": lambda cb: fa.accuracy(cb.pred, cb.y),
    "the best, as a column": lambda cb: cb.pred.argmax(-1, keepdim=True).ndim,
    "half by the shape": lambda cb: cb.pred[..., : cb.pred.shape[-1] // 2].sum(),
    "as a list": lambda cb: cb.pred[0, 0].tolist()[3],
    "detached": lambda cb: fa.to_detach(cb.pred).sum(),
    "as an array": lambda cb: fa.to_detach(cb.pred).numpy().max(),
    "through apply": lambda cb: fa.apply(lambda t: t.softmax(-1), cb.pred).max(),
    "replaced through apply": lambda cb: setattr(cb.learn, "pred", fa.apply(lambda t: t * 2, cb.pred)),
    "shrunk data": lambda cb: cb.model[1].decoder.bias.data.sub_(0.5)[::2].mul_(2).sum(),
    "cast": lambda cb: fa.TensorBase(cb.pred).mean(),
    "beside the targets": lambda cb: (cb.y[..., None] * cb.pred).mean(),
    "copied": lambda cb: copy.copy(cb.pred.detach()).max(),
    "each token's loss": lambda cb: each_tokens_loss(cb).flatten()[1],
    "the loss again": lambda cb: cb.loss_func(cb.pred, *cb.yb),
    "the loss's class": lambda cb: isinstance(cb.loss_func, fa.CrossEntropyLossFlat),
    "the model again": lambda cb: cb.model(*cb.xb)[0].mean(),
    "sharpened": lambda cb: setattr(cb.learn, "pred", cb.pred * 2),
    "changed in place": lambda cb: cb.pred.data.mul_(2).sum(),
    "a function of its own": lambda cb: setattr(cb.learn, "pred", Reversed.apply(cb.pred)),
    "a hook": lambda cb: cb.pred.register_hook(lambda gradient: gradient * 3) and None,
    "a penalty": lambda cb: add_to_loss(cb, cb.pred.logsumexp(-1).square().mean().as_subclass(type(cb.loss_grad))),
    "a larger loss": lambda cb: add_to_loss(cb, cb.loss_grad),
    "a gradient": lambda cb: torch.autograd.grad(cb.loss_grad, cb.pred, retain_graph=True)[0].abs().sum(),
    "smoothing": lambda cb: setattr(cb.loss_func.func, "label_smoothing", 0.2),
    "summing": lambda cb: setattr(cb.loss_func, "reduction", "sum"),
    "another loss": lambda cb: setattr(cb.learn, "loss_func", fa.LabelSmoothingCrossEntropyFlat()),
    "shrunk weights": lambda cb: cb.model[1].decoder.bias.detach().mul_(0.5).sum(),
}


EVENTS = ["after_pred", "after_loss", "before_backward", "before_step", "after_step", "after_batch"]


MODES = [torch.enable_grad, torch.no_grad, partial(torch.autocast, "cpu", enabled=False)]


deeds = st.tuples(
    st.sampled_from(list(DEEDS)), st.sampled_from(EVENTS), st.sampled_from(MODES), st.sampled_from([1, 60])
)


@pytest.mark.skipif(IS_WINE, reason="Wine crashes after torch has raised a few errors from C++, as some draws make it")
@settings(max_examples=70)
@given(st.lists(deeds, min_size=1, max_size=2), st.booleans())
def test_whatever_a_callback_does_gives_the_plain_result_or_names_faststep(drawn, in_validation):
    def act(deed, mode, seen, cb):
        if cb.training != in_validation and cb.iter >= 1:
            with mode():
                seen.append(float(DEEDS[deed](cb) or 0))

    def result(*cbs):
        store, seen = random_store(8), []
        for deed, event, mode, order in drawn:
            cbs += (fa.Callback(),)
            setattr(cbs[-1], event, partial(act, deed, mode, seen, cbs[-1]))
            cbs[-1].order = order
        learn = lm(FastLMDataLoaders.from_store(store, store, bs=5, seq_len=12), cbs=list(cbs), metrics=fa.accuracy)
        learn.remove_cb(fa.ProgressCallback).fit(1, 1e-2)
        return torch.tensor([*seen, *map(float, learn.recorder.values[0])]), learn.model.state_dict()

    try:
        expected = result()
    except RuntimeError:
        return  # the plain Learner doesn't take it either
    try:
        torch.testing.assert_close(result(FastStep()), expected, atol=2e-4, rtol=1e-3)
    except RuntimeError as e:
        assert "FastStep" in str(e)
        assert any(
            event != "after_pred" or deed in ("a gradient", "shrunk weights", "shrunk data")
            for deed, event, *_ in drawn
        )


def test_validation_never_makes_the_whole_logits_for_the_usual_metrics():
    def scores(*cbs, metrics):
        learn = lm(loaders(), cbs=list(cbs), metrics=metrics)
        with shapes_seen() as seen:
            learn.fit(1)
            values = [*learn.recorder.values[0], *learn.validate()]
        return torch.tensor(list(map(float, values))), bool(seen & {(50, 24), (5, 10, 24)})

    def by_columns(pred, y):
        return (pred.argmax(-1, keepdim=True) == y[..., None]).float().mean()

    usual = [fa.accuracy, fa.error_rate, fa.Perplexity(), TokenLoss(), by_columns]
    for metrics in usual, [*usual, lambda pred, y: pred.max()]:
        (ours, made), (plain, _) = scores(FastStep(), metrics=metrics), scores(metrics=metrics)
        torch.testing.assert_close(ours, plain)
        assert made == (metrics is not usual)


class CpuNonNative(fa.NonNativeMixedPrecision):
    def before_fit(self):
        self.learn.dls._device = torch.device("cuda")  # only to pass fastai's check
        super().before_fit()
        self.learn.dls._device = torch.device("cpu")


def test_the_non_native_loss_scale_keeps_small_gradients():
    model = nn.Sequential(nn.Embedding(24, 8), nn.Linear(8, 24))
    model[1].bias.data[:2] = -17  # these tokens never occur, and are so unlikely that fp16 needs the scale

    def gradient(*cbs):
        keep = fa.Callback(after_backward=lambda self: kept.append(self.model[1].weight.grad[:2].float().clone()))
        kept, half = [], [fa.ModelToHalf(), CpuNonNative(loss_scale=2**14, dynamic=False)]
        fa.Learner(loaders(), copy.deepcopy(model), fa.CrossEntropyLossFlat(), cbs=[*half, keep, *cbs]).fit(1)
        return kept[0]

    ours = gradient(FastStep())
    assert ours.count_nonzero() > 8
    torch.testing.assert_close(ours, gradient(), atol=1e-6, rtol=0.05)


def compiled_inside(model):
    model.compile(backend="eager")
    return model


class Wrapper(nn.Module):
    def __init__(self, module):
        super().__init__()
        self.module = module

    def forward(self, x):
        return self.module(x.as_subclass(torch.Tensor))


@pytest.mark.parametrize("wrap", [compiled_inside, partial(torch.compile, backend="eager"), nn.DataParallel])
def test_it_steps_aside_for_a_wrapped_model(wrap, capsys):
    learners = [
        fa.Learner(loaders(), Wrapper(wrap(embedding_model())), fa.CrossEntropyLossFlat(), cbs=cbs)
        for cbs in ([FastStep()], [])
    ]
    for learn in learners:
        learn.fit(1)
    torch.testing.assert_close(*(learn.model.state_dict() for learn in learners))
    assert "the loss runs as before" in capsys.readouterr().out


def test_a_classifier_gets_no_notice_and_no_default_callback_is_needed(capsys):
    classifier(FastTextDataLoaders.from_df(frame(20), bs=4), cbs=FastStep()).fit(1)
    cbs = [fa.TrainEvalCallback(), FastStep()]
    learn = fa.Learner(loaders(), embedding_model(), fa.CrossEntropyLossFlat(), cbs=cbs, default_cbs=False)
    learn.fit(1)
    assert weights(learn) != weights(embedding_model())
    assert "FastStep" not in capsys.readouterr().out


def test_the_kernel_compiles_for_an_h100():
    pytest.importorskip("triton")
    script = """
        import os
        os.environ["TRITON_CACHE_DIR"] = "triton"
        import triton
        from triton.backends.compiler import GPUTarget
        from fastai_lmfast.step.cuda.softmax import _softmax
        constants = dict(n=60008, block=8192, has_gradient=True)
        types = ["*fp16", "i32", "*i64", *["*fp32"] * 4, *["constexpr"] * 3]
        source = triton.compiler.ASTSource(_softmax, dict(zip(_softmax.arg_names, types)), constants)
        print(len(triton.compile(source, GPUTarget("cuda", 90, 32), dict(num_warps=16)).asm["cubin"]))
    """
    assert int(run(script)) > 0
