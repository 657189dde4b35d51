"""The book's IMDB recipe"""

import gc
import os
import shutil
import time
from contextlib import contextmanager

import fastai.text.all as fa
import torch

from benchmarks import corpora
from benchmarks.measure import apart, at_least, check, duration, empty_cache, percent, table, times
from benchmarks.step import HAS_BFLOAT16, SMALL, STEPS, with_step
from fastai_lmfast import FastStep, FastTextDataLoaders, generate

METHOD = """\
ULMFiT as fastai's book has it, from a folder of IMDB reviews to predictions, after imports: a language model frozen
and unfrozen, 100 words from it, a classifier on its encoder frozen and unfrozen, and labels for new texts. Each fit is
one epoch with validation and the book's metrics, and nothing is pretrained. Exact is `FastTextDataLoaders`, `FastStep`
and `generate`, with fastai's own updates. Tuned adds `negatives=2048`, and on a CPU that has the instructions
`to_bf16()`. These are single runs, with one seed, and garbage is collected before each phase.
"""
ON_A_CPU = """\
On a CPU the job is smaller than the book's: 300 reviews, and a small AWD-LSTM (96 wide embeddings, two layers of
192) at 32×72. The vocabulary is that of all of IMDB, 60,008 tokens, which makes each step the one that
the whole corpus would take. So few reviews teach a model from nothing little, and the classifier's accuracy on its 60
validation reviews is near chance; [the time to a perplexity](#the-time-to-a-perplexity) compares longer fits.
"""


def job(step, options):
    has_gpu, is_ours, phases, scores = torch.cuda.is_available(), step != "stock", {}, {}
    n, size, bs, seq_len = (25_000, {}, 128, 80) if has_gpu else (300, SMALL, 32, 72)
    path, vocab = corpora.imdb_tree(n), None if has_gpu else corpora.imdb_vocab()
    kind, new_texts = FastTextDataLoaders if is_ours else fa.TextDataLoaders, list(corpora.imdb().text[-(n // 5) :])
    shutil.rmtree(path.with_name(f"{path.name}_tok"), ignore_errors=True)
    fa.SpacyTokenizer()

    @contextmanager
    def phase(name):
        gc.collect()  # or a pause of 0.3 s, which the phases before have earned, lands on whichever comes next
        start = time.perf_counter()
        yield
        if has_gpu:
            torch.cuda.synchronize()
        phases[name] = time.perf_counter() - start

    def two_fits(learn, name, lr):
        if not has_gpu:
            with_step(learn, step)
        elif is_ours:
            learn.add_cb(FastStep(negatives=STEPS[step][1], graphs=True, kernel=True))
        for state, freeze, rate in ("frozen", learn.freeze, 2e-2), ("unfrozen", learn.unfreeze, lr):
            with phase(f"The {name}, {state}"), learn.no_bar():
                freeze()
                learn.fit_one_cycle(1, rate)

    with empty_cache() as folder:
        fa.set_seed(0)
        shared = {"pretrained": False, "path": folder}
        with phase("Preparing the language model's data"):
            dls = kind.from_folder(
                path, is_lm=True, valid_pct=0.1, seed=0, text_vocab=vocab, bs=bs, seq_len=seq_len, **options
            )
        config, metrics = fa.awd_lstm_lm_config | size, [fa.accuracy, fa.Perplexity()]
        learn = fa.language_model_learner(dls, fa.AWD_LSTM, config, 0.3, metrics=metrics, **shared)
        two_fits(learn.to_fp16() if has_gpu else learn, "language model", 2e-3)
        scores["The language model's perplexity"] = f"{learn.recorder.values[-1][-1]:.0f}"
        learn.save_encoder("encoder")
        learn.model[1].decoder.bias.data[dls.vocab.index("xxbos")] = -1e4  # so that ours doesn't stop early
        with phase("100 words"):
            generate(learn, "I liked it", 100) if is_ours else learn.predict("I liked it", 100, no_bar=True)
        with phase("Preparing the classifier's data"):
            dls = kind.from_folder(path, valid_pct=0.2, seed=0, text_vocab=dls.vocab, bs=bs, **options)
        config = fa.awd_lstm_clas_config | size
        learn = fa.text_classifier_learner(dls, fa.AWD_LSTM, config=config, metrics=fa.accuracy, **shared)
        two_fits((learn.to_fp16() if has_gpu else learn).load_encoder("encoder"), "classifier", 2e-3)
        scores["The classifier's accuracy"] = percent(learn.recorder.values[-1][-1])
        with phase(f"Labelling {len(new_texts):,} new texts"), learn.no_bar():
            learn.get_preds(dl=dls.test_dl(new_texts))
    return phases | {"**The whole recipe**": sum(phases.values())}, scores


def comparison(tuned):
    "The table, with this kind of step as the `tuned` one."
    corpora.imdb_vocab()
    n_workers = min(8, len(os.sched_getaffinity(0)))
    ways = {
        "Stock": ("stock", {}),
        f"Stock, `num_workers={n_workers}`": ("stock", {"num_workers": n_workers}),
        "Exact": ("exact", {}),
        "Tuned": (tuned, {}),
    }
    runs, scores = zip(*(apart(job, *way) for way in ways.values()))
    gains = {name: min(runs[0][name], runs[1][name]) / runs[3][name] for name in runs[0]}
    rows = [[name, *(duration(run[name]) for run in runs), times(gain)] for name, gain in gains.items()]
    rows += [[name, *(own[name] for own in scores), ""] for name in scores[0]]
    check(*(at_least(name, gain, 5 if "whole" in name else 1) for name, gain in gains.items()))
    return table(["", *ways, "The better stock over tuned"], *rows)


def report():
    if HAS_BFLOAT16:
        return [METHOD, ON_A_CPU, comparison("both")]
    return [METHOD, ON_A_CPU + "This CPU has no bfloat16 instructions.\n", comparison("negatives")]
