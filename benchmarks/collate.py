"""Collating"""

import pickle
import time

import numpy as np
import torch

from benchmarks import corpora
from benchmarks.measure import at_least, at_most, drain, duration, median_seconds, percent, table, targets
from fastai_lmfast import FastLMDataLoader, FastLMDataLoaders, LMPreLoader

METHOD = """\
Time a batch over a whole epoch of about 200 batches, starting and stopping the workers included; the median of three.
torch's `DataLoader` reads the same `LMPreLoader` with as many worker processes. The training step is simulated by a
30 ms sleep.
"""
NUMBERS = np.random.default_rng(0).random(50_000)


def waits(batch):
    time.sleep(0.01)
    return batch


def in_numpy(batch):
    for _ in range(16):
        np.sin(NUMBERS * 100)
    return batch


def in_python(batch):
    sum(i * i for i in range(400_000))
    return batch


def waiting_share(loader):
    start, stepping = time.perf_counter(), 0
    for _ in loader:
        before = time.perf_counter()
        time.sleep(0.03)
        stepping += time.perf_counter() - before
    return 1 - stepping / (time.perf_counter() - start)


def report():
    store = corpora.store("50k")[:18_500]

    def ours(function, **workers):
        return FastLMDataLoader(store, shuffle=True, collate_fn=function, **workers)

    def torchs(function, n):
        return torch.utils.data.DataLoader(LMPreLoader(store, shuffle=True), None, collate_fn=function, num_workers=n)

    def timed(loader):
        return median_seconds(lambda: drain(loader), 3) / len(loader)

    cases = {"Waits 10 ms": (waits, 4), "Computes in numpy": (in_numpy, 2), "Computes in Python": (in_python, 2)}
    wait, numpy, python = results = [
        [
            timed(dl)
            for dl in (ours(f, collate_workers=0), ours(f, collate_workers=n), ours(f, num_workers=n), torchs(f, n))
        ]
        for f, n in cases.values()
    ]
    rows = [[name, str(n), *map(duration, result)] for (name, (_, n)), result in zip(cases.items(), results)]
    dls = FastLMDataLoaders.from_store(corpora.store("5M"), valid_pct=0.2)
    return [
        METHOD,
        table(["`collate_fn`", "Workers", "Serial", "Threads", "Processes", "torch's `DataLoader`"], *rows),
        targets(
            at_least("Serial over 4 threads, waiting", wait[0] / wait[1], 3.5),
            at_least("Serial over 2 threads, numpy", numpy[0] / numpy[1], 1.6),
            at_least("Serial over 2 processes, Python", python[0] / python[2], 1.6),
            at_most(
                "Waiting for data behind the simulated step",
                waiting_share(ours(waits, collate_workers=2)),
                0.02,
                percent,
            ),
        ),
        f"Behind the same step, the loop waits {percent(waiting_share(ours(waits, collate_workers=0)))} of the time "
        f"with a serial `collate_fn`, and {percent(waiting_share(torchs(waits, 2)))} with torch's `DataLoader`. "
        f"The training loader of 5 million articles pickles to {len(pickle.dumps(dls.train)):,} bytes.\n",
    ]
