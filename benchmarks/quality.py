"""Quality"""

import statistics

import fastai.text.all as fa

from benchmarks import corpora
from benchmarks.measure import table
from benchmarks.step import awd_lstm
from fastai_lmfast import FastLMDataLoaders, FastStep, TokenPerplexity, build_store

METHOD = """\
The same small AWD-LSTM is trained for two one-cycle epochs at 32×72 on the 60 articles of WikiText-2's `valid.txt`,
and scored on `test.txt` by perplexity over all tokens. A seed decides the initial weights, the dropout and the
shuffle. All loaders get the same ids, and all models are scored on the same batches.
"""
SEEDS, SHAPE = (0, 1, 2), {"bs": 32, "seq_len": 72}


def perplexity(train, test, loader, seed):
    dls = FastLMDataLoaders.from_store(train, test, seed=seed, **SHAPE)
    fa.set_seed(seed)
    learn = awd_lstm(dls, is_small=True, metrics=TokenPerplexity(), cbs=[FastStep()] * ("FastStep" in loader))
    if loader.startswith("Stock"):
        dls.train = fa.LMDataLoader(list(dls.train_ds.items), shuffle=True, **SHAPE)
    learn.fit_one_cycle(2, 2e-2, cbs=fa.Callback(before_validate=skip_validation))
    return learn.validate()[1]


def skip_validation(cb):
    raise fa.CancelValidException


def report():
    train = build_store(corpora.real("wikitext-2/valid.txt"))
    test = build_store(corpora.real("wikitext-2/test.txt"), vocab=train.vocab)
    loaders = "Stock `LMDataLoader`", "Our loader", "Our loader and `FastStep`"
    results = [[perplexity(train, test, loader, seed) for seed in SEEDS] for loader in loaders]
    means, spread = list(map(statistics.mean, results)), max(max(scores) - min(scores) for scores in results)
    rows = [
        [loader, *map("{:.1f}".format, scores), f"{mean:.1f} ± {statistics.stdev(scores):.1f}"]
        for loader, scores, mean in zip(loaders, results, means)
    ]
    return [
        METHOD,
        table(["Loader", *map("Seed {}".format, SEEDS), "Mean ± s.d."], *rows),
        f"Lower is better. One loader's seeds lie up to {spread:.1f} apart, which is the noise in the means.\n",
    ]
