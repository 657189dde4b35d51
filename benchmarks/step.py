"""The training step"""

import re
import statistics
import time
from contextlib import contextmanager
from functools import partial
from itertools import pairwise
from unittest.mock import patch

import fastai.text.all as fa
import torch
from torch.nn import LSTM
from torch.utils._python_dispatch import TorchDispatchMode

from benchmarks import corpora
from benchmarks.measure import (
    apart,
    at_least,
    at_most,
    check,
    duration,
    median_seconds,
    megabytes,
    percent,
    resident_growth,
    seconds,
    table,
    times,
)
from fastai_lmfast import FastLMDataLoaders, FastStep, FastTextDataLoaders, build_store
from fastai_lmfast.common.devices import has_bfloat16
from fastai_lmfast.step.loss import CrossEntropy, Fusion, linear_cross_entropy
from fastai_lmfast.step.products import matmul, prefers_onednn

SMALL, NEGATIVES = {"emb_sz": 96, "n_hid": 192, "n_layers": 2}, 2048
HAS_BFLOAT16 = has_bfloat16(torch.device("cpu"))
METHOD = f"""\
A real `Learner` on IMDB reviews through our loader, on one core at 32×72. The small AWD-LSTM has 96 wide embeddings
and two layers of 192; the default one is fastai's. Negatives are {NEGATIVES:,}. A time is the median step after the
first, each in a process of its own. Each epoch is long enough to use the compiled kernels, which one of under some
ten seconds does without. Memory is the growth of the peak resident size during the fit, so it counts
gradients and the optimizer's state, and not the weights. The share of the peak is the time that the step's matrix
products would take at the speed of one large product in its precision, over the step's time.
"""
# Each kind of step: its name, its negatives, and whether it is in bfloat16.
STEPS = {
    "exact": ("`FastStep()`", None, False),
    "negatives": ("Negatives", NEGATIVES, False),
    "bf16": ("bfloat16", None, True),
    "both": ("Negatives and bfloat16", NEGATIVES, True),
}


def with_step(learn, kind):
    if kind == "stock":
        return learn
    _, negatives, is_half = STEPS[kind]
    learn.add_cb(FastStep(negatives=negatives))
    return learn.to_bf16() if is_half else learn


class Rounding(TorchDispatchMode):
    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        is_product = function.overloadpacket in (torch.ops.aten.mm, torch.ops.aten.addmm)
        if not (is_product and args[-1].dtype == torch.bfloat16):
            return function(*args, **(kwargs or {}))
        product = function.overloadpacket(*(t.float() for t in args))
        return kwargs["out"].copy_(product) if kwargs and "out" in kwargs else product.bfloat16()


@contextmanager
def simulated_bfloat16():
    "The numbers of a CPU with the instructions, though not its speed. torch's own emulation is twenty times slower."
    with patch.object(torch.cpu, "_is_avx512_bf16_supported", lambda: True), Rounding():
        yield


class Clock(fa.Callback):
    "Times so many steps, and then ends the fit."

    def __init__(self, n_steps):
        self.n_steps, self.times, self.batches = n_steps, [], []

    def before_batch(self):
        self.batches.append((self.x, self.y))
        self.times.append(time.perf_counter())
        if len(self.times) > self.n_steps:
            raise fa.CancelFitException

    def median(self):
        return statistics.median(end - start for start, end in pairwise(self.times[1:]))


def awd_lstm(dls, is_small, **kwargs):
    config = fa.awd_lstm_lm_config | (SMALL if is_small else {})
    learn = fa.language_model_learner(dls, fa.AWD_LSTM, config, drop_mult=0.3, pretrained=False, **kwargs)
    return learn.remove_cb(fa.ProgressCallback)


def imdb_loaders(n_tokens, n_reviews=500, **kwargs):
    store = build_store(corpora.imdb()[:n_reviews], vocab=corpora.imdb_vocab()[:n_tokens])
    return FastLMDataLoaders.from_store(store, **kwargs)


def peak(is_half):
    "Operations a second in a large product."
    a, b = (torch.randn(shape, dtype=torch.bfloat16 if is_half else None) for shape in [(2304, 1152), (4608, 1152)])
    return 2 * a.numel() * len(b) / min(seconds(lambda: matmul(a, b.T)) for _ in range(5))


def operations(learn, x, y, negatives):
    "Those of a step's matrix products: two for each weight and token, once forward and twice backward."
    n_weights = sum(
        4 * m.hidden_size * (m.input_size + m.hidden_size) for m in learn.model.modules() if type(m) is LSTM
    )
    if y.ndim == 2:
        n_tokens, width = learn.model[1].decoder.weight.shape
        n_weights += width * (min(n_tokens, len(y.unique()) + negatives) if negatives else n_tokens)
    return 6 * n_weights * x.numel()


def on_cpu(n_tokens, model, n_steps, kind):
    torch.set_num_threads(1)
    if "classifier" in model:  # reviews of one length, so that each step is the same work
        reviews = corpora.imdb()[:10_000]
        reviews = reviews.assign(text=reviews.text.str.split().str[:100].str.join(" "))
        dls = FastTextDataLoaders.from_df(reviews, text_vocab=corpora.imdb_vocab()[:n_tokens], bs=32, device="cpu")
        config = fa.awd_lstm_clas_config | (SMALL if "small" in model else {})
        learn = fa.text_classifier_learner(dls, fa.AWD_LSTM, config=config, pretrained=False)
        learn.remove_cb(fa.ProgressCallback)
    else:
        learn = awd_lstm(imdb_loaders(n_tokens, 1500, bs=32, seq_len=72, device="cpu"), is_small=model == "small")
    learn, clock = with_step(learn, kind), Clock(n_steps)
    torch.optim.AdamW(learn.model.parameters())  # imports much of torch, which isn't the fit's memory
    grown = resident_growth(lambda: learn.fit(1, cbs=clock))
    _, negatives, is_half = STEPS.get(kind, (None, None, False))
    work = statistics.median(operations(learn, x, y, negatives) for x, y in clock.batches[1:-1])
    return clock.median(), grown, work / peak(is_half) / clock.median()


def whole_fit_memory(is_fast):
    torch.set_num_threads(1)
    dls = imdb_loaders(60_008, 40, bs=32, seq_len=72, device="cpu", valid_pct=0.4)
    learn = awd_lstm(dls, is_small=True, metrics=[fa.accuracy, fa.Perplexity()], cbs=[FastStep()] * is_fast)
    torch.optim.AdamW(learn.model.parameters())
    return resident_growth(lambda: learn.fit(1))


def loss_alone():
    "Our fused loss and torch's, forward and backward, for the small model's head."
    torch.set_num_threads(1)
    head, hidden, y = (
        torch.nn.Linear(96, 60_008),
        torch.randn(2304, 96, requires_grad=True),
        torch.randint(60_008, [2304]),
    )
    options = torch.nn.LinearCrossEntropyOptions(batch_chunk_size=256)
    theirs = partial(
        torch.nn.functional.linear_cross_entropy, hidden, head.weight, y, linear_bias=head.bias, options=options
    )
    ours = partial(linear_cross_entropy, hidden, head, y, Fusion(CrossEntropy(), torch.float32))
    return [median_seconds(lambda loss=loss: loss().backward(), 3) for loss in (ours, theirs)]


def profile(model):
    "The share of a tuned step that each kind of work takes."
    torch.set_num_threads(1)
    dls = imdb_loaders(60_008, 1500, bs=32, seq_len=72, device="cpu")
    learn = with_step(awd_lstm(dls, is_small=model == "small"), "both" if HAS_BFLOAT16 else "negatives")
    learn.fit(1, cbs=Clock(3))
    with torch.profiler.profile() as profiler:
        learn.fit(1, cbs=Clock(10 if model == "small" else 6))
    events = {event.key: event.self_cpu_time_total for event in profiler.key_averages()}
    kinds = {
        "Matrix products, with any LSTM that is torch's own": "mm$|mm_$|linear_pointwise|rnn_layer",
        "The fused LSTM's loops, with a narrow layer's products": "^_Narrow|^_Wide",
        "The softmax and the sampling": "^_Fused|exp_|amax|softmax|topk|sum$|sub_$",
        "Adam": "adam",
        "Dropout's masks": "bernoulli",
        "The embedding's gradient, and zeroing all gradients": "embedding|index_add|fill_|zero_",
        "AR and TAR": "pow|mean|aten::sub$",
    }
    shares = {
        kind: sum(spent for name, spent in events.items() if re.search(pattern, name)) / sum(events.values())
        for kind, pattern in kinds.items()
    }
    return shares | {"Copies, and all else": 1 - sum(shares.values())}


def cpu_rows():
    "Each model's steps, checked against the least gain that is wanted of each."
    exact = 2.2 if prefers_onednn() else 1.3
    cases = {
        "Small, 60,008 tokens": ((60_008, "small", 4), {"exact": 2, "negatives": 10, "bf16": 3, "both": 15}),
        "Default, 60,008 tokens": ((60_008, "default", 8), {"exact": exact, "negatives": 2.3, "bf16": 1.8, "both": 9}),
        "Small, 2,000 tokens": ((2000, "small", 25), {"exact": 1}),
        "The small classifier, unfrozen": ((60_008, "small classifier", 20), {"exact": 1, "bf16": 2.2}),
        "The default classifier, unfrozen": ((60_008, "classifier", 8), {"exact": 1, "bf16": 2.5}),
    }
    for name, (case, wanted) in cases.items():
        stock, memory, share = apart(on_cpu, *case, "stock", cores=1)
        yield [name, "Stock", duration(stock), "", percent(share), megabytes(memory)]
        for kind in (kind for kind in wanted if HAS_BFLOAT16 or not STEPS[kind][2]):
            took, memory, share = apart(on_cpu, *case, kind, cores=1)
            check(at_least(f"{name}, {kind}", stock / took, wanted[kind]))
            yield ["", STEPS[kind][0], duration(took), times(stock / took), percent(share), megabytes(memory)]


def report():
    corpora.imdb_vocab()
    rows, profiles = list(cpu_rows()), [apart(profile, model, cores=1) for model in ("small", "default")]
    whole_plain, whole_fast = (apart(whole_fit_memory, is_fast, cores=1) for is_fast in (False, True))
    check(at_most("The small model's whole fit, memory", whole_fast / whole_plain, 0.25, percent))
    ours, torchs = apart(loss_alone, cores=1)
    return [
        METHOD,
        table(["Model", "Step", "Time", "Stock over it", "Share of the peak", "Memory"], *rows),
        *["This CPU has no bfloat16 instructions, so the speed of `to_bf16()` is unmeasured.\n"] * (not HAS_BFLOAT16),
        *["It isn't one of AMD's with AVX-512, so oneDNN's gain on those is unmeasured.\n"] * (not prefers_onednn()),
        "What is left of the language model's quickest step, by torch's profiler:\n",
        table(["", "Small", "Default"], *([kind, *(percent(p[kind]) for p in profiles)] for kind in profiles[0])),
        f"The small model's whole fit with 60,008 tokens, validation with `accuracy` and `Perplexity` included, takes "
        f"{megabytes(whole_plain)} plain and {megabytes(whole_fast)} with `FastStep`.\n",
        f"The small model's head and loss alone take {duration(ours)}, and {duration(torchs)} by torch's own "
        "`linear_cross_entropy` in chunks of 256 rows.\n",
    ]
