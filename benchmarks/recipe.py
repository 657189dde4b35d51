"""All of IMDB, from raw text to predictions"""

import os

import fastai.text.all as fa
import numpy as np

from benchmarks import corpora
from benchmarks.labels import tf_idf_accuracy
from benchmarks.measure import Phases, apart, at_least, at_most, check, duration, empty_cache, percent, table, times
from benchmarks.step import HAS_BFLOAT16, SMALL, with_step
from fastai_lmfast import FastTextDataLoaders

METHOD = """\
ULMFiT from nothing on 23,000 reviews, on both cores and after imports, scored on the other 2,000. The AWD-LSTM is a
small one (96 wide embeddings, two layers of 192), at 64×72. The language model gets one one-cycle epoch at 0.02, and
the unfrozen classifier three at 0.01, each with validation. Ours is `FastTextDataLoaders` and
`FastStep(negatives=2048)`, {precision}.
Stock has no worker processes, which would take a core from its step. These are single runs.
[The default AWD-LSTM's step](#the-training-step), that of fastai's book, is below.
"""
ESTIMATED = """\
**Stock's fits were not run to their end.** The times marked * are estimates, from the time a token of their first
{n} steps, so stock has no scores here.
"""
# A number of steps after which stock's fits stop. Unset, they run to their end, which takes about an hour.
STOCK_STEPS = int(os.environ.get("LMFAST_BENCH_STOCK_STEPS", "0"))
FITS = "The language model", "The classifier"


class CountTokens(fa.Callback):
    "Counts the training tokens, and ends the fit after any `n_steps`."

    def __init__(self, n_steps):
        self.n_steps, self.n_tokens = n_steps, 0

    def before_batch(self):
        if self.training and self.n_steps and self.train_iter == self.n_steps:
            raise fa.CancelFitException
        self.n_tokens += self.training * int((self.x != 1).sum())


def split():
    reviews = corpora.imdb()
    return reviews[2000:], reviews[:2000]


def job(is_ours):
    "Each phase's seconds, each fit's tokens, and the scores."
    (train, test), phase, n_tokens, scores = split(), Phases(), {}, {}
    kind, n_steps = (FastTextDataLoaders, 0) if is_ours else (fa.TextDataLoaders, STOCK_STEPS)
    step = "stock" if not is_ours else "both" if HAS_BFLOAT16 else "negatives"
    fa.SpacyTokenizer()

    def fit(name, learn, n_epochs, lr):
        with phase(name), learn.no_bar():
            learn.unfreeze()
            with_step(learn, step).fit_one_cycle(n_epochs, lr, cbs=(count := CountTokens(n_steps)))
        n_tokens[name] = count.n_tokens

    with empty_cache() as folder:
        fa.set_seed(0)
        shared, model = {"text_col": "text", "bs": 64, "seed": 0}, {"pretrained": False, "path": folder}
        with phase("Preparing the language model's data"):
            dls = kind.from_df(train, is_lm=True, valid_pct=0.01, **shared)
        config = fa.awd_lstm_lm_config | SMALL
        lm = fa.language_model_learner(dls, fa.AWD_LSTM, config, 0.1, metrics=fa.Perplexity(), **model)
        fit(FITS[0], lm, 1, 2e-2)
        lm.save_encoder("encoder")
        with phase("Preparing the classifier's data"):
            dls = kind.from_df(train, label_col="label", valid_pct=0.04, text_vocab=dls.vocab, **shared)
        config = fa.awd_lstm_clas_config | SMALL
        learn = fa.text_classifier_learner(dls, fa.AWD_LSTM, config=config, drop_mult=0.5, metrics=fa.accuracy, **model)
        fit(FITS[1], learn.load_encoder("encoder"), 3, 1e-2)
        valid_accuracy = None if n_steps else learn.recorder.values[-1][-1]
        with phase("Labelling 2,000 new reviews"), learn.no_bar():
            probs, _ = learn.get_preds(dl=dls.test_dl(list(test.text)))
    if not n_steps:
        scores["The language model's perplexity"] = lm.recorder.values[-1][-1]
        scores["Accuracy on the validation rows"] = valid_accuracy
        scores["Accuracy on the new reviews"] = float(np.mean(np.array(dls.vocab[1])[probs.argmax(1)] == test.label))
    return phase, n_tokens, scores


def report():
    (ours, n_tokens, scores), (stock, stock_tokens, stock_scores) = apart(job, True), apart(job, False)
    whole, estimated = "**The whole job**", []
    if STOCK_STEPS:
        stock |= {name: stock[name] * n_tokens[name] / stock_tokens[name] for name in FITS}
        estimated = [*FITS, whole]
    for phases in ours, stock:
        phases[whole] = sum(phases.values())
    check(
        at_least("Accuracy", scores["Accuracy on the new reviews"], 0.905, percent),
        at_most("The whole job", ours[whole], 190, duration),
        *(at_least(name, stock[name] / ours[name], {whole: 14, FITS[1]: 2.2}.get(name, 1)) for name in ours),
    )

    def score(name, value):
        return "" if value is None else f"{value:.1f}" if "perplexity" in name else percent(value)

    rows = [
        [name, duration(stock[name]) + "*" * (name in estimated), duration(seconds), times(stock[name] / seconds)]
        for name, seconds in ours.items()
    ]
    rows += [[name, score(name, stock_scores.get(name)), score(name, value), ""] for name, value in scores.items()]
    precision = "with `to_bf16()`" if HAS_BFLOAT16 else "in float32, since this CPU has no bfloat16 instructions"
    return [
        METHOD.format(precision=precision),
        *[ESTIMATED.format(n=STOCK_STEPS)] * bool(STOCK_STEPS),
        table(["", "Stock", "Ours", "Stock over ours"], *rows),
        f"TF-IDF with a linear SVM gets {percent(tf_idf_accuracy(*split()))} on the new reviews.\n",
    ]
