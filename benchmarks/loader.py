"""Batches"""

import subprocess
import sys

import numpy as np
import torch

from benchmarks import corpora, peers
from benchmarks.measure import (
    BS,
    SEQ_LEN,
    apart,
    at_least,
    at_most,
    drain,
    duration,
    forget,
    megabytes,
    peak_growth,
    per_batch,
    seconds,
    table,
    targets,
    times,
)
from fastai_lmfast import LMPreLoader, TokenStore
from fastai_lmfast.stream import kernels

METHOD = """\
Time for one shuffled 64×72 batch, after the epoch's first. The corpora are random ids in 50 thousand, 500 thousand
and 5 million articles of about 50 tokens, and 28 thousand of about 3,600. Our figures and the baseline's are medians
of nine whole epochs, taken in turn; a peer's is the median of three runs of up to 200 batches. No loader has worker
processes. The baseline is slicing one unshuffled uint16 array in memory into the same two int64 tensors. `from_df`
must tokenise its corpus first, so it runs on the smallest only. litdata, `datasets` and the nanoGPT loop shuffle
fixed blocks, not articles, and their rows don't continue from batch to batch.
"""


def baseline(tokens):
    length = (len(tokens) - 1) // BS
    xs, ys = (tokens[shift : BS * length + shift].reshape(BS, length) for shift in (0, 1))
    for at in range(0, length, SEQ_LEN):
        columns = slice(at, at + SEQ_LEN)
        yield torch.from_numpy(xs[:, columns].astype(np.int64)), torch.from_numpy(ys[:, columns].astype(np.int64))


def ours(size):
    from fastai_lmfast import FastLMDataLoaders

    store = corpora.store(size)
    tokens, pre = corpora.all_tokens(store), LMPreLoader(store, shuffle=True)
    dls = FastLMDataLoaders.from_store(store, store[:1000])
    drain(pre)
    loaders = {
        "The baseline": lambda: baseline(tokens),
        "`LMPreLoader`": lambda: pre,
        "`FastLMDataLoaders`": lambda: dls.train,
    }
    rounds = [
        [
            *(per_batch(make, repeats=1) for make in loaders.values()),
            seconds(lambda: drain(pre)) / seconds(lambda: drain(baseline(tokens))),
        ]
        for _ in range(9)
    ]
    return dict(zip([*loaders, "epoch"], np.median(rounds, 0)))


def growth():
    "A batch of 50k, of 5M and of 5M unshuffled, in turn in one process, so that the machine's drift cancels."
    cases = ("50k", True), ("5M", True), ("5M", False)
    loaders = [LMPreLoader(corpora.store(size), shuffle=shuffle) for size, shuffle in cases]
    drain(loaders[1])
    return np.median([[per_batch(pre.__iter__, repeats=3) for pre in loaders] for _ in range(9)], 0).tolist()


def load_kernels():
    "Small work runs as Python, so a small epoch would not load the compiled loops unless it is told to."
    for kernel in kernels.fill_spans, kernels.fill_block:
        kernel.patience = 0
    drain(LMPreLoader(TokenStore.from_ids([range(5000)]), shuffle=True))


def kernels_cost():
    taken = []
    grown = peak_growth(lambda: taken.append(seconds(load_kernels)), every=0.005)
    return taken[0], grown


def memory(size):
    load_kernels()

    def two_epochs():
        pre = LMPreLoader(corpora.store(size).split(0.2)[0], shuffle=True)
        drain(pre), drain(pre)

    return peak_growth(two_epochs, every=0.005)


def cold(size):
    load_kernels()
    path, batches = corpora.store(size).path, []

    def first_batch():
        batches.append(iter(LMPreLoader(TokenStore.open(path), shuffle=True)))
        next(batches[0])

    forget(path)
    return seconds(first_batch), seconds(lambda: drain(batches[0]))


def import_time():
    code = "import time; t = time.perf_counter(); import fastai_lmfast; print(time.perf_counter() - t)"
    return float(subprocess.check_output([sys.executable, "-c", code]))


def chart(row, path):
    import matplotlib.pyplot as plt

    names = sorted(row, key=row.get, reverse=True)
    ax = plt.subplots(figsize=(7.5, 3.4), layout="constrained")[1]
    colors = ["#d9541e" if "LM" in name and "fastai" not in name else "#8a94a0" for name in names]
    bars = ax.barh([name.replace("`", "") for name in names], [row[name] * 1e6 for name in names], color=colors)
    ax.bar_label(bars, [duration(row[name]) for name in names], padding=3)
    ax.set(
        xscale="log", xlim=(1, 8e6 * max(row.values())), xlabel="µs for a 64×72 batch, on 50,000 articles (log scale)"
    )
    ax.spines[["top", "right"]].set_visible(False)
    ax.figure.savefig(path, dpi=110)


def report():
    sizes = list(corpora.SIZES)
    columns = {size: apart(ours, size) for size in sizes}
    epoch = {size: columns[size].pop("epoch") for size in sizes}
    for name, (peer, on) in peers.PEERS.items():
        for size in on or sizes:
            columns[size][name] = apart(peer, size)
    small = columns["50k"]
    chart(small, "nbs/images/batches.png")
    rows = [[name, *(duration(columns[s][name]) if name in columns[s] else "" for s in sizes)] for name in small]

    def ratios(a, b):
        return [columns[size][a] / columns[size][b] for size in sizes]

    over_baseline = ratios("`LMPreLoader`", "The baseline")
    of_50k, of_5m, in_order = apart(growth)
    loading_time, loading_memory = apart(kernels_cost)
    colds = {size: apart(cold, size) for size in ("5M", "28k long")}
    return [
        METHOD,
        "![](images/batches.png)\n",
        table(["Loader", *sizes], *rows),
        targets(
            at_most("`LMPreLoader` over the baseline, worst corpus", max(over_baseline), 2),
            at_most("A whole epoch of 5M, shuffle included, over the baseline's", epoch["5M"], 3),
            at_least(
                "Stock on ready tensors over ours, worst corpus", min(ratios(peers.READY, "`FastLMDataLoaders`")), 100
            ),
            at_least("`TextDataLoaders.from_df` over ours", small[peers.FROM_DF] / small["`FastLMDataLoaders`"], 1000),
            at_most("A batch of 5M over one of 50k, taken in turn", of_5m / of_50k, 2),
            *(
                at_most(
                    f"Peak private memory: open, split, two epochs of {size}",
                    apart(memory, size),
                    64e6 + 48 * n,
                    megabytes,
                )
                for size, (n, _) in corpora.SIZES.items()
            ),
            at_most("`import fastai_lmfast`", import_time(), 0.1, duration),
        ),
        "Against the baseline, "
        f"a shuffled batch costs {', '.join(map(times, over_baseline))} on the four corpora. Short "
        "articles in a store larger than the processor's cache cost the most, because each is a few reads from a "
        f"random place in main memory. Taken in turn, a batch is {duration(of_50k)} on 50k, {duration(of_5m)} on 5M, "
        f"and {duration(in_order)} on 5M unshuffled, where the same code reads in order.\n",
        f"A process loads the compiled loops once, when its work grows large, in {duration(loading_time)} and "
        f"{megabytes(loading_memory)}. The memory figures above and the times below leave that out.\n",
        "With the store dropped from the page cache first (the disk is virtual, and its host may still cache):\n",
        table(
            ["Corpus", "Open to first batch", "Rest of the epoch"], *([s, *map(duration, c)] for s, c in colds.items())
        ),
    ]
