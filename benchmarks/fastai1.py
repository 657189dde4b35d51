"""fastai 1"""

import os

import numpy as np

from benchmarks import corpora
from benchmarks.measure import (
    BS,
    SEQ_LEN,
    apart,
    at_least,
    duration,
    median_seconds,
    per_batch,
    table,
    targets,
)

METHOD = """\
fastai 1.0.61 in its own environment, on the corpora above, through each `DataBunch`'s `train_dl` at 64×72. Stock's
time a batch is over 500 batches and ours over whole epochs. Starting an epoch is `on_epoch_begin` and the first
batch. Each figure is the median of three.
"""


def both(size):
    from fastai.text import TextLMDataBunch, Vocab

    from fastai_lmfast.v1 import FastLMDataBunch

    store, shape = corpora.store(size), {"bs": BS, "bptt": SEQ_LEN}
    ids = np.fromiter(np.split(corpora.all_tokens(store).astype(np.int64), store.lengths.cumsum()[:-1]), object)
    stock = TextLMDataBunch.from_ids(".", Vocab(corpora.VOCAB), ids, ids[:1000], **shape)
    results = []
    for data, most in (stock, 500), (FastLMDataBunch.from_store(store, store[:1000], **shape), 10**9):

        def epoch(loader=data.train_dl):
            loader.dataset.on_epoch_begin()
            return loader

        results.append([per_batch(epoch, most, 3), median_seconds(lambda: next(iter(epoch())), 3)])
    return results


def report():
    python = os.environ.get("LMFAST_V1_PYTHON", ".venv-v1/bin/python")
    results = {size: apart(both, size, python=python) for size in ("50k", "5M")}
    rows = [[size, *map(duration, (stock[0], ours[0], stock[1], ours[1]))] for size, (stock, ours) in results.items()]
    stock, ours = results["5M"]
    return [
        METHOD,
        table(
            ["Corpus", "Stock, a batch", "Ours, a batch", "Stock, starting an epoch", "Ours, starting an epoch"], *rows
        ),
        targets(
            at_least("Stock over ours a batch, worst corpus", min(s[0] / o[0] for s, o in results.values()), 25),
            at_least("Stock over ours to start an epoch of 5M", stock[1] / ours[1], 5),
        ),
    ]
