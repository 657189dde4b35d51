"""The book's recipe on a GPU"""

import os
import shutil

import fastai.text.all as fa

from benchmarks import corpora
from benchmarks.measure import Phases, apart, at_least, check, duration, empty_cache, percent, table, times
from benchmarks.step import STEPS
from fastai_lmfast import FastStep, FastTextDataLoaders, generate

METHOD = """\
ULMFiT as fastai's book has it, from a folder of 25,000 IMDB reviews to predictions, with the default AWD-LSTM at
128×80 in fp16. Each fit is one epoch with validation, and nothing is pretrained. Exact is `FastTextDataLoaders`,
`FastStep` and `generate`; tuned adds `negatives=2048`. Our columns include compiling the kernel and recording the
graphs. Stock has the workers that make it quickest. These are single runs, and each column has its own shuffle. After
so short a fit from nothing, the scores differ widely, and no run has yet measured how much of that is chance.
"""


def job(step, options):
    is_ours, phase, scores, path, bs = step != "stock", Phases(), {}, corpora.imdb_tree(), 128
    kind, new_texts = FastTextDataLoaders if is_ours else fa.TextDataLoaders, list(corpora.imdb().text[-5000:])
    shutil.rmtree(path.with_name(f"{path.name}_tok"), ignore_errors=True)
    fa.SpacyTokenizer()

    def two_fits(learn, name, lr):
        if is_ours:
            learn.add_cb(FastStep(negatives=STEPS[step][1], graphs=True, kernel=True))
        for state, freeze, rate in ("frozen", learn.freeze, 2e-2), ("unfrozen", learn.unfreeze, lr):
            with phase(f"The {name}, {state}"), learn.no_bar():
                freeze()
                learn.fit_one_cycle(1, rate)

    with empty_cache() as folder:
        fa.set_seed(0)
        shared = {"pretrained": False, "path": folder}
        with phase("Preparing the language model's data"):
            dls = kind.from_folder(path, is_lm=True, valid_pct=0.1, seed=0, bs=bs, seq_len=80, **options)
        metrics = [fa.accuracy, fa.Perplexity()]
        fa.set_seed(0)  # for the same initial weights, since stock's splitter reseeds torch and ours doesn't
        learn = fa.language_model_learner(dls, fa.AWD_LSTM, drop_mult=0.3, metrics=metrics, **shared)
        two_fits(learn.to_fp16(), "language model", 2e-3)
        scores["The language model's perplexity"] = f"{learn.recorder.values[-1][-1]:.0f}"
        learn.save_encoder("encoder")
        learn.model[1].decoder.bias.data[dls.vocab.index("xxbos")] = -1e4  # so that ours doesn't stop early
        with phase("100 words"):
            generate(learn, "I liked it", 100) if is_ours else learn.predict("I liked it", 100, no_bar=True)
        with phase("Preparing the classifier's data"):
            dls = kind.from_folder(path, valid_pct=0.2, seed=0, text_vocab=dls.vocab, bs=bs, **options)
        fa.set_seed(0)
        learn = fa.text_classifier_learner(dls, fa.AWD_LSTM, metrics=fa.accuracy, **shared)
        two_fits(learn.to_fp16().load_encoder("encoder"), "classifier", 2e-3)
        scores["The classifier's accuracy"] = percent(learn.recorder.values[-1][-1])
        with phase(f"Labelling {len(new_texts):,} new texts"), learn.no_bar():
            learn.get_preds(dl=dls.test_dl(new_texts))
    return phase | {"**The whole recipe**": sum(phase.values())}, scores


def report():
    n_workers = min(8, len(os.sched_getaffinity(0)))
    ways = {
        f"Stock, `num_workers={n_workers}`": ("stock", {"num_workers": n_workers}),
        "Exact": ("exact", {}),
        "Tuned": ("negatives", {}),
    }
    runs, scores = zip(*(apart(job, *way) for way in ways.values()))
    gains = {name: runs[0][name] / runs[1][name] for name in runs[0]}
    rows = [[name, *(duration(run[name]) for run in runs), times(gain)] for name, gain in gains.items()]
    rows += [[name, *(own[name] for own in scores), ""] for name in scores[0]]
    check(*(at_least(name, gain, 5 if "whole" in name else 1) for name, gain in gains.items()))
    return [METHOD, table(["", *ways, "Stock over exact"], *rows)]
