"""fastai 1"""

import os
import time
from functools import partial

import numpy as np

from benchmarks import corpora
from benchmarks.measure import (
    BS,
    SEQ_LEN,
    Phases,
    apart,
    at_least,
    check,
    duration,
    empty_cache,
    median_seconds,
    per_batch,
    table,
    targets,
    times,
)

METHOD = """\
fastai 1.0.61 in its own environment. Batches are from the corpora above, through `train_dl` at 64×72. Stock's
time a batch is over 500 batches and ours over whole epochs. Starting an epoch is `on_epoch_begin` and the first
batch. Each figure is the median of three.
"""


RECIPE = """\
ULMFiT on both cores, in single runs. Preparing is `from_folder` on all 25,000 reviews. The other phases have 500
reviews with that vocabulary, cut to its 10,000 commonest tokens, and a small AWD-LSTM (96 wide embeddings, two layers
of 192), for one epoch with validation. Ours has `FastStep(negatives=2048)`.
"""
STEP = "A step on one core, at 32×72 with 60,000 tokens, is the median of those after the first.\n"
SMALL = {"emb_sz": 96, "n_hid": 192, "n_layers": 2}


def recipe(is_ours):
    import fastai.text as fa

    from fastai_lmfast import generate, v1

    lm_bunch, bunch = (
        (v1.FastLMDataBunch, v1.FastClasDataBunch) if is_ours else (fa.TextLMDataBunch, fa.TextClasDataBunch)
    )
    phase, path, df = Phases(), corpora.imdb_tree(), corpora.imdb()[:500][["label", "text"]]
    with empty_cache() as folder:
        with phase("Preparing both stages"):
            vocab = lm_bunch.from_folder(path, valid="test").vocab
            bunch.from_folder(path, valid="test", vocab=vocab)
        fa.np.random.seed(0)
        arguments = folder, df[100:], df[:100], None, None, fa.Vocab(vocab.itos[:10_000])
        options = {"pretrained": False, "callback_fns": [partial(v1.FastStep, negatives=2048)] * is_ours}
        learn = fa.language_model_learner(
            lm_bunch.from_df(*arguments), fa.AWD_LSTM, fa.awd_lstm_lm_config | SMALL, **options
        )
        with phase("The language model"):
            learn.fit_one_cycle(1, 2e-2)
        learn.model[1].decoder.bias.data[vocab.stoi["xxbos"]] = -1e4  # so that ours doesn't stop early
        with phase("300 words"):
            generate(learn, "I liked it", 300) if is_ours else learn.predict("I liked it", 300)
        config = fa.awd_lstm_clas_config | SMALL
        learn = fa.text_classifier_learner(bunch.from_df(*arguments), fa.AWD_LSTM, config=config, **options)
        with phase("The classifier"):
            learn.fit_one_cycle(1, 1e-2)
        with phase("`get_preds` on the 400 training reviews"):
            learn.get_preds(fa.DatasetType.Fix)
    return phase


def step(is_small, kind):
    import fastai.text as fa

    from fastai_lmfast import build_store, v1

    fa.torch.set_num_threads(1)
    store, starts = build_store(corpora.imdb(), min_freq=1), []

    class Clock(fa.Callback):
        def on_batch_begin(self, **kwargs):
            starts.append(time.perf_counter())

        def on_batch_end(self, **kwargs):
            is_done = len(starts) > (10 if is_small and kind == "negatives" else 3)
            return dict.fromkeys(["stop_epoch", "stop_training", "skip_validate"], is_done)

    data, config = (
        v1.FastLMDataBunch.from_store(store, bs=32, bptt=72),
        fa.awd_lstm_lm_config | (SMALL if is_small else {}),
    )
    learn = fa.language_model_learner(data, fa.AWD_LSTM, config, 0.3, pretrained=False)
    fast = [v1.FastStep(learn, negatives=2048 if kind == "negatives" else None)] if kind != "stock" else []
    learn.fit(1, callbacks=[*fast, Clock()])
    return float(np.median(np.diff(starts[1:])))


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
    stock_phases, phases = (apart(recipe, is_ours, python=python) for is_ours in (False, True))
    gains = {name: stock_phases[name] / seconds for name, seconds in phases.items()}
    steps = {
        name: [apart(step, name == "Small", kind, python=python, cores=1) for kind in ("stock", "exact", "negatives")]
        for name in ("Small", "Default")
    }
    check(
        *(at_least(name, gain, 5 if "Preparing" in name else 1) for name, gain in gains.items()),
        *(at_least(f"{name}, negatives", s[0] / s[2], 15 if name == "Small" else 3.5) for name, s in steps.items()),
    )
    return [
        RECIPE,
        table(
            ["", "Stock", "Ours", "Stock over ours"],
            *([name, duration(stock_phases[name]), duration(phases[name]), times(gains[name])] for name in phases),
        ),
        STEP,
        table(
            ["AWD-LSTM", "Stock", "`FastStep`", "With negatives", "Stock over that"],
            *([name, *map(duration, s), times(s[0] / s[2])] for name, s in steps.items()),
        ),
        METHOD,
        table(
            ["Corpus", "Stock, a batch", "Ours, a batch", "Stock, starting an epoch", "Ours, starting an epoch"], *rows
        ),
        targets(
            at_least("Stock over ours a batch, worst corpus", min(s[0] / o[0] for s, o in results.values()), 25),
            at_least("Stock over ours to start an epoch of 5M", stock[1] / ours[1], 5),
        ),
    ]
