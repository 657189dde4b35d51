"""What a second core gives a step"""

import subprocess
import sys
from contextlib import contextmanager, nullcontext

import fastai.text.all as fa
import torch

from benchmarks import corpora
from benchmarks.measure import apart, at_least, check, duration, percent, table, times
from benchmarks.step import HAS_BFLOAT16, NEGATIVES, SMALL, Clock, awd_lstm, imdb_loaders
from fastai_lmfast import FastStep, FastTextDataLoaders

METHOD = f"""\
The steps of the section above at 64 rows, in {"bfloat16" if HAS_BFLOAT16 else "float32"}, and with negatives for our
language models. The classifier reads the first 100 words of a review. The serial share is what Amdahl's law makes of
the gain, so it includes any waiting for memory, and the gain on eight cores is an **estimate** from that share.
The last two columns are on two cores, beside one process that spins.
"""
MODELS = {"The small classifier": 12, "The small language model": 10, "The default language model": 3}  # steps


@contextmanager
def busy_process():
    process = subprocess.Popen([sys.executable, "-c", "while True: pass"])
    try:
        yield
    finally:
        process.kill()


def learner(model):
    if "language" in model:
        return awd_lstm(imdb_loaders(60_008, 3000, bs=64, seq_len=72, device="cpu"), is_small="small" in model)
    reviews = corpora.imdb()[:10_000]
    reviews = reviews.assign(text=reviews.text.str.split().str[:100].str.join(" "))
    dls = FastTextDataLoaders.from_df(reviews, text_vocab=corpora.imdb_vocab(), bs=64, device="cpu")
    learn = fa.text_classifier_learner(dls, fa.AWD_LSTM, config=fa.awd_lstm_clas_config | SMALL, pretrained=False)
    return learn.remove_cb(fa.ProgressCallback)


def steps(is_fast, conditions):
    "Each model's step under each of `conditions`: one core, two, or two beside a busy process."

    def step(learn, n_steps, condition):
        torch.set_num_threads(1 if condition == "one" else 2)
        with busy_process() if condition == "busy" else nullcontext():
            learn.fit(1, cbs=(clock := Clock(n_steps)))
        return clock.median()

    results = {}
    for model, n_steps in MODELS.items():
        learn = learner(model)
        if is_fast:
            learn.add_cb(FastStep(negatives=NEGATIVES if "language" in model else None))
            learn = learn.to_bf16() if HAS_BFLOAT16 else learn
        results[model] = [step(learn, n_steps if is_fast or "classifier" in model else 2, c) for c in conditions]
    return results


def report():
    corpora.imdb_vocab()
    ours, stock = apart(steps, True, ["one", "two", "busy"], cores=2), apart(steps, False, ["two", "busy"], cores=2)
    rows = []
    for model, (one, two, busy) in ours.items():
        serial = max(0, 2 * two / one - 1)
        check(
            at_least(f"{model}, a second core", one / two, 1.7), at_least(f"{model}, busy", stock[model][1] / busy, 1)
        )
        gains = times(one / two), percent(serial), times(1 / (serial + (1 - serial) / 8))
        rows.append(
            [model, *map(duration, (stock[model][0], one, two)), *gains, *map(duration, (stock[model][1], busy))]
        )
    header = [
        "",
        "Stock, two cores",
        "One core",
        "Two",
        "Gain",
        "Serial",
        "Eight, estimated",
        "Stock, busy",
        "Ours, busy",
    ]
    return [METHOD, table(header, *rows)]
