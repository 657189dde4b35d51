"""From a labelled file to a classifier"""

import json
import subprocess
import sys
from pathlib import Path

import torch

from benchmarks import corpora
from benchmarks.measure import at_least, at_most, check, duration, empty_cache, percent, seconds, table
from fastai_lmfast import Checkpoint
from fastai_lmfast.common.devices import has_bfloat16

METHOD = """\
`lmfast train --label-col` with its defaults, on both cores, beside scikit-learn's `TfidfVectorizer` and `LinearSVC`
with theirs. The time is the whole command's, with the encoder downloaded already. Banking77 is scored on its 3,080
test rows, and IMDB on 1,000 other reviews; the defaults were chosen on neither. The calibration error is the mean gap
between `confidence` and accuracy, over fifteen equal ranges. These are single runs. Fine-tuning is in
{precision}.
"""


def tf_idf_accuracy(train, test):
    from sklearn.feature_extraction.text import TfidfVectorizer
    from sklearn.pipeline import make_pipeline
    from sklearn.svm import LinearSVC

    return make_pipeline(TfidfVectorizer(), LinearSVC()).fit(train.text, train.label).score(test.text, test.label)


def lmfast(*words):
    return subprocess.check_output([Path(sys.executable).with_name("lmfast"), *words], text=True)


def scores_of(train, test):
    with empty_cache() as folder:
        for name, part in ("train", train), ("test", test):
            part.to_csv(folder / f"{name}.csv", index=False)
        flags = "--label-col", "label", "--out", folder / "run", "--cache-dir", folder
        took = seconds(lambda: lmfast("train", folder / "train.csv", *flags))
        scores = json.loads(lmfast("eval", folder / "run", folder / "test.csv", "--json"))
        kept = "fine-tuned" if Checkpoint.open(folder / "run").meta["fine-tuned"] else "the head"
    found = scores["accuracy"], tf_idf_accuracy(train, test), scores["calibration_error"], took, kept
    print(len(train), found, file=sys.stderr)
    return found


def report():
    banking, test, imdb = corpora.banking(), corpora.banking("test"), corpora.imdb()
    parts = {"five for each label": banking.groupby("label").head(5), "3,000": banking[:3000], "all 10,003": banking}
    found = {f"Banking77, {name}": scores_of(part, test) for name, part in parts.items()}
    few, some, every = found.values()
    check(
        *(at_least("Banking77", o[0], wanted, percent) for o, wanted in [(few, 0.75), (some, 0.9), (every, 0.925)]),
        *(at_most("Calibration error", o[2], 0.05, percent) for o in found.values()),
        at_most("Time for 3,000 rows", some[3], 300, duration),
    )
    found |= {f"IMDB, {n:,} reviews": scores_of(imdb[:n], imdb[-1000:]) for n in (200, 1000)}
    check(*(at_least(f"{name}, beside TF-IDF", o[0], o[1], percent) for name, o in found.items()))
    rows = ([name, percent(a), percent(b), f"{e:.3f}", duration(t), kept] for name, (a, b, e, t, kept) in found.items())
    precision = "bfloat16, which this CPU has" if has_bfloat16(torch.device("cpu")) else "float32"
    header = ["Trained on", "Accuracy", "TF-IDF's", "Calibration error", "Time", "Kept"]
    return [METHOD.format(precision=precision), table(header, *rows)]
