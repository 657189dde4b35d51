"""Using a trained model"""

import re
import subprocess
import sys
import time
from pathlib import Path

import fastai.text.all as fa
import pandas as pd

from benchmarks import corpora
from benchmarks.labels import tf_idf_accuracy
from benchmarks.measure import (
    SCRATCH,
    apart,
    at_least,
    at_most,
    check,
    duration,
    empty_cache,
    megabytes,
    percent,
    resident_growth,
    seconds,
    table,
    times,
)
from benchmarks.step import SMALL, awd_lstm, imdb_loaders
from fastai_lmfast import FastTextDataLoaders, generate
from fastai_lmfast.cli.main import main

METHOD = """\
On both cores, after imports, in single runs. The words come from the default AWD-LSTM with 60,008 tokens, by fastai's
`predict` and by `generate`. Labelling is `test_dl` and `get_preds`, with a small classifier (96 wide embeddings, two
layers of 192).
"""
COMMAND = """\
`lmfast train --model scratch`, beside scikit-learn's `TfidfVectorizer` and `LinearSVC` with theirs.
Both are scored on 1,000 texts that neither has seen, and the time is the whole command's. The docstrings are the first
30 words of those in four installed packages, labelled by package. The classifier's default schedule was chosen on
them, so that row flatters it.
"""


def words():
    learn = awd_lstm(imdb_loaders(60_008), is_small=False)
    learn.model[1].decoder.bias.data[learn.dls.vocab.index("xxbos")] = -1e4  # so that ours doesn't stop early
    prompt = "I liked this movie because"
    return [seconds(lambda: learn.predict(prompt, 60, no_bar=True)), seconds(lambda: generate(learn, prompt, 60))]


def labelling(is_ours):
    df = corpora.imdb()
    dls = (FastTextDataLoaders if is_ours else fa.TextDataLoaders).from_df(df[:500])
    learn = fa.text_classifier_learner(dls, fa.AWD_LSTM, config=fa.awd_lstm_clas_config | SMALL, pretrained=False)
    with learn.no_bar():
        return seconds(lambda: learn.get_preds(dl=dls.test_dl(list(df.text[-5000:]))))


def accuracies(df, run):
    train, valid = df[:-1000], df[-1000:]
    theirs = tf_idf_accuracy(train, valid)
    for name, part in ("train", train), ("valid", valid):
        part.to_csv(SCRATCH / f"{name}.csv", index=False)
    flags = ["--valid", SCRATCH / "valid.csv", "--label-col", "label", "--model", "scratch", "--out", run]
    start = time.perf_counter()
    out = subprocess.check_output(
        [Path(sys.executable).with_name("lmfast"), "train", SCRATCH / "train.csv", *flags], text=True
    )
    return float(re.search(r"Accuracy ([\d.]+)%", out)[1]) / 100, theirs, time.perf_counter() - start


def predict_memory(run, n_rows):
    words = " ".join(corpora.imdb().text[:12_000]).split()
    pd.DataFrame({"text": [" ".join(words[12 * i : 12 * i + 12]) for i in range(n_rows)]}).to_csv(SCRATCH / "new.csv")
    return resident_growth(
        lambda: main(["predict", run, str(SCRATCH / "new.csv"), "--out", str(SCRATCH / "predictions.csv")])
    )


def report():
    stock, ours = apart(words)
    rows = {"60 words": (stock, ours), "Labelling 5,000 reviews": (apart(labelling, False), apart(labelling, True))}
    endings = corpora.imdb()[:5000].assign(text=lambda df: [" ".join(text.split()[-40:]) for text in df.text])
    docstrings = corpora.docstrings()
    with empty_cache() as folder:
        scores = {
            "4,000 IMDB reviews, the last 40 words of each": accuracies(endings, folder / "imdb"),
            f"{len(docstrings) - 1000:,} docstrings": accuracies(docstrings, folder / "docstrings"),
        }
        few, many = (apart(predict_memory, str(folder / "imdb"), n_rows) for n_rows in (20_000, 200_000))
    check(
        at_least("`predict` over `generate`", stock / ours, 8),
        *(at_most(f"Points behind TF-IDF, {name}", s[1] - s[0], 0.03, percent) for name, s in scores.items()),
        at_most("Memory for 200,000 rows over 20,000", many / few, 1.2),
    )
    return [
        METHOD,
        table(
            ["", "Stock", "Ours", "Stock over ours"],
            *([name, duration(a), duration(b), times(a / b)] for name, (a, b) in rows.items()),
        ),
        COMMAND,
        table(
            ["Trained on", "Our accuracy", "TF-IDF's", "Our time"],
            *([name, percent(a), percent(b), duration(t)] for name, (a, b, t) in scores.items()),
        ),
        f"`lmfast predict` grows the peak resident size by {megabytes(few)} for 20,000 rows of 12 words, and by "
        f"{megabytes(many)} for 200,000.\n",
    ]
