"""Fractions"""

import statistics
import tempfile
import time

import fastai.text.all as fa
import numpy as np
import xxhash

from benchmarks import corpora
from benchmarks.measure import (
    SCRATCH,
    at_least,
    at_most,
    drain,
    duration,
    median_seconds,
    percent,
    seconds,
    table,
    targets,
)
from benchmarks.step import awd_lstm
from fastai_lmfast import DataFraction, FastLMDataLoader, FastLMDataLoaders, TokenStore, build_store, use_settings

METHOD = """\
A loader epoch is shuffled 64×72 batches through `FastLMDataLoader` on 5 million articles, the shuffle included;
figures are medians of five. A selection is timed on a newly opened store. Filtering reads each record, hashes it with
XXH3 and keeps one in a hundred, and makes no batches. The fit is one epoch of a small AWD-LSTM on 3 MB of WikiText-2
and GSM8K with a random ending on 6% of the words, with 2,000 tokens in its vocabulary and a tenth of the articles for
validation, which stays whole.
"""


def selections(path):
    with tempfile.TemporaryDirectory(dir=SCRATCH) as cache, use_settings(cache_dir=cache):
        stores = TokenStore.open(path), TokenStore.open(path)
        return [seconds(lambda: store.fraction(0.01)) for store in stores]  # noqa: B023 (called at once)


def filter_by_hash(store):
    tokens, offsets = memoryview(corpora.all_tokens(store)), np.fromfile(store.path / "offsets.bin", np.int64).tolist()
    records = map(tokens.__getitem__, map(slice, offsets, offsets[1:]))
    return seconds(lambda: [record for record in records if xxhash.xxh3_64_intdigest(record) < 2**64 // 100])


class TrainingPhase(fa.Callback):
    order = -50

    def before_train(self):
        self.started = time.perf_counter()

    def before_validate(self):
        self.taken = time.perf_counter() - self.started


def fit(dls, fraction):
    learn, phase = awd_lstm(dls, is_small=True), TrainingPhase()
    whole = seconds(lambda: learn.fit_one_cycle(1, 1e-2, cbs=[DataFraction(fraction), phase]))
    return phase.taken, whole


def report():
    store = corpora.store("5M")
    loaders = [FastLMDataLoader(part, shuffle=True) for part in (store, store.fraction(0.01))]
    full, small = (median_seconds(lambda: drain(loader)) for loader in loaders)  # noqa: B023 (called at once)
    first, repeat = map(statistics.median, zip(*(selections(store.path) for _ in range(5))))
    filtering = filter_by_hash(store)
    dls = FastLMDataLoaders.from_store(
        build_store(corpora.text(3), articles="line", max_vocab=2000), valid_pct=0.1, bs=32
    )
    fit(dls, 0.02)  # torch warms up
    (phase, whole), (phase_10, whole_10) = fit(dls, 1), fit(dls, 0.1)
    rows = {"A full loader epoch": full, "A loader epoch at 1%": small, "The first selection of 1%": first}
    rows |= {"The same selection again": repeat, "Filtering each record by hash": filtering}
    rows |= {"The fit at 100%: training phase": phase, "The fit at 10%: training phase": phase_10}
    return [
        METHOD,
        table(["", "Time"], *([name, duration(value)] for name, value in rows.items())),
        targets(
            at_most("An epoch at 1%, of a full one", small / full, 0.02, percent),
            at_most("The first selection, of a full epoch", first / full, 1, percent),
            at_most("A repeat, of the first selection", repeat / first, 0.1, percent),
            at_least("Filtering over an epoch at 1% with a repeated selection", filtering / (small + repeat), 50),
            at_most("The training phase at 10%, of that at 100%", phase_10 / phase, 0.12, percent),
        ),
        f"With validation, the whole fit at 10% takes {percent(whole_10 / whole)} of the time: {duration(whole_10)} "
        f"against {duration(whole)}.\n",
    ]
