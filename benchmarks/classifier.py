"""Both stages of ULMFiT"""

import os
import shutil
import time

import fastai.text.all as fa

from benchmarks import corpora
from benchmarks.measure import (
    apart,
    at_least,
    at_most,
    check,
    drain,
    duration,
    empty_cache,
    megabytes,
    peak_growth,
    per_batch,
    resident_growth,
    table,
    targets,
)
from fastai_lmfast import FastTextDataLoaders, build_store

METHOD = """\
IMDB's 25,000 training reviews as a tree of files, half in `train` and half in `test`. Preparing is `from_folder` for
the language model and again for the classifier, with a first batch of each, on both cores and after imports. CPU time
counts worker processes. Each classifier reuses the tokens that its first stage
wrote. A batch has 64 texts, and its time is over 100 batches for stock and over whole epochs for us. These are single
runs, with the kernels already compiled. On a CPU the training step takes far longer than either batch.
Our first time is loading the kernels, tokenising, and Python's work for each file: each stage lists it, and reads it
once for the cache's key and once for its text.
"""


def cpu_and_wall():
    return sum(os.times()[:4]), time.perf_counter()


def both_stages(kind, path):
    start = cpu_and_wall()
    dls = kind.from_folder(path, is_lm=True, valid_pct=0.1)
    labelled = kind.from_folder(path, valid="test", text_vocab=dls.vocab)
    for loaders in dls, labelled:
        loaders.one_batch()
    return [now - then for now, then in zip(cpu_and_wall(), start)], labelled


def measure(is_ours):
    kind, path = FastTextDataLoaders if is_ours else fa.TextDataLoaders, corpora.imdb_tree()
    shutil.rmtree(path.with_name(f"{path.name}_tok"), ignore_errors=True)
    fa.SpacyTokenizer()
    with empty_cache():
        (first, _), (second, dls) = both_stages(kind, path), both_stages(kind, path)
        loaders = [dls.train] if is_ours else [dls.train.new(num_workers=n) for n in (0, 2)]
        return first, second, [per_batch(lambda dl=dl: dl, *((10**9, 5) if is_ours else (100, 1))) for dl in loaders]


def memory(repeats):
    path = corpora.imdb_tree(5000, repeats)
    FastTextDataLoaders.from_folder(path, valid="test").one_batch()
    return peak_growth(lambda: drain(FastTextDataLoaders.from_folder(path, valid="test").train))


def many_labels():
    df = corpora.imdb().assign(label=[" ".join(str((i * k) % 10_000) for k in (1, 7, 13)) for i in range(25_000)])
    build_store(df, text_col="text")
    options = {"label_delim": " ", "y_block": fa.MultiCategoryBlock(vocab=list(map(str, range(10_000))))}
    FastTextDataLoaders.from_df(df[:100], bs=8, **options)
    return resident_growth(lambda: drain(FastTextDataLoaders.from_df(df, **options).train))


def report():
    with empty_cache():
        build_store(corpora.imdb_tree())  # compiles the kernels
    stock, ours = apart(measure, False), apart(measure, True)
    short, long = apart(memory, 1), apart(memory, 10)
    check(at_most("Memory with 10,000 labels", tagged := apart(many_labels), 300e6, megabytes))
    rows = [
        [f"Preparing, {when}: {what}", duration(stock[i][j]), duration(ours[i][j])]
        for i, when in enumerate(["the first time", "again"])
        for j, what in enumerate(["CPU time", "the wait"])
    ]
    rows.append(["A classifier's batch", duration(stock[2][0]), duration(ours[2][0])])
    rows.append(["The same with `num_workers=2`", duration(stock[2][1]), ""])
    return [
        METHOD,
        table(["", "Stock", "Ours"], *rows),
        targets(
            at_least("Stock over ours, CPU time to prepare", stock[0][0] / ours[0][0], 8),
            at_most("Ours over stock, preparing again", ours[1][0] / stock[1][0], 1),
            at_least("Stock in one process over ours, a batch", stock[2][0] / ours[2][0], 50),
        ),
        f"Only the current batch is held: opening 5,000 cached reviews and reading an epoch takes {megabytes(short)} "
        f"of private memory, and {megabytes(long)} when each is ten times as long. 25,000 reviews, each with three of "
        f"10,000 labels, take {megabytes(tagged)}, from the cached store to the end of an epoch.\n",
    ]
