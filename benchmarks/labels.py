"""From a labelled file to a classifier"""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import torch

from benchmarks import corpora
from benchmarks.measure import at_least, at_most, check, duration, empty_cache, percent, seconds, table
from fastai_lmfast import Checkpoint, Classifier, find_label_errors
from fastai_lmfast.common.devices import has_bfloat16

METHOD = """\
`lmfast train --label-col` with its defaults, on both cores, beside scikit-learn's `TfidfVectorizer` and `LinearSVC`
with theirs. The time is the whole command's, with the encoder downloaded already. The scores are on Banking77's 3,080
test rows, on which no default was chosen. The calibration error is the mean gap between `confidence` and accuracy,
over fifteen equal ranges. These are single runs. Fine-tuning is in {precision}.
"""
PRECISION = "bfloat16, which this CPU has" if has_bfloat16(torch.device("cpu")) else "float32"
MINILM, THRESHOLD = "sentence-transformers/all-MiniLM-L6-v2", []


def tf_idf_accuracy(train, test):
    from sklearn.feature_extraction.text import TfidfVectorizer
    from sklearn.pipeline import make_pipeline
    from sklearn.svm import LinearSVC

    return make_pipeline(TfidfVectorizer(), LinearSVC()).fit(train.text, train.label).score(test.text, test.label)


def threshold_on_other_rows(classifier, test):
    "The threshold for 95% on one half of the rows, and the accuracy and the coverage that it gives on the other."
    threshold = classifier.evaluate(test[::2], "label").threshold_for(0.95)
    scores = classifier.evaluate(test[1::2], "label", threshold=threshold)
    return threshold, scores.accuracy, scores.coverage


def swapped_labels_found(df):
    "With 5% of the labels swapped, the fraction of as many top suspects that are the swapped ones."
    swapped, labels, rng = df.sample(frac=0.05, random_state=0), sorted(set(df.label)), np.random.default_rng(0)
    df = df.copy()
    df.loc[swapped.index, "label"] = [
        rng.choice([other for other in labels if other != label]) for label in swapped.label
    ]
    return find_label_errors(df, label_col="label").index[: len(swapped)].isin(swapped.index).mean()


def lmfast(*words):
    return subprocess.check_output([Path(sys.executable).with_name("lmfast"), *words], text=True)


def scores_of(train, test, *options):
    with empty_cache() as folder:
        for name, part in ("train", train), ("test", test):
            part.to_csv(folder / f"{name}.csv", index=False)
        flags = "--label-col", "label", "--out", folder / "run", "--cache-dir", folder, *options
        took = seconds(lambda: lmfast("train", folder / "train.csv", *flags))
        scores = json.loads(lmfast("eval", folder / "run", folder / "test.csv", "--json"))
        kept = "fine-tuned" if Checkpoint.open(folder / "run").meta["fine-tuned"] else "the head"
        if len(train) == 3000:
            THRESHOLD.extend(threshold_on_other_rows(Classifier.open(folder / "run"), test))
    found = scores["accuracy"], tf_idf_accuracy(train, test), scores["calibration_error"], took, kept
    print(len(train), found, file=sys.stderr)
    return found


def scores_table(found):
    check(*(at_least(f"{name}, beside TF-IDF", o[0], o[1], percent) for name, o in found.items()))
    rows = ([name, percent(a), percent(b), f"{e:.3f}", duration(t), kept] for name, (a, b, e, t, kept) in found.items())
    return table(["Trained on", "Accuracy", "TF-IDF's", "Calibration error", "Time", "Kept"], *rows)


def report():
    banking, test = corpora.banking(), corpora.banking("test")
    parts = {"five for each label": banking.groupby("label").head(5), "3,000": banking[:3000], "all 10,003": banking}
    found = {f"Banking77, {name}": scores_of(part, test) for name, part in parts.items()}
    few, some, every = found.values()
    check(
        *(at_least("Banking77", o[0], wanted, percent) for o, wanted in [(few, 0.75), (some, 0.9), (every, 0.925)]),
        *(at_most("Calibration error", o[2], 0.05, percent) for o in found.values()),
        at_most("Time for 3,000 rows", some[3], 300, duration),
    )
    found["Five for each label, with all-MiniLM-L6-v2"] = scores_of(
        parts["five for each label"], test, "--model", MINILM
    )
    (threshold, accuracy, coverage), precision_at_top = THRESHOLD, swapped_labels_found(banking[:3000])
    check(
        at_least("Above the threshold", accuracy, 0.93, percent), at_least("Suspects", precision_at_top, 0.85, percent)
    )
    return [
        METHOD.format(precision=PRECISION),
        scores_table(found),
        f"With 5% of the 3,000 rows' labels swapped at random, {percent(precision_at_top)} of as many top suspects of "
        f"`find_label_errors` are the swapped ones. For the 3,000 rows' model, `threshold_for(0.95)` on half of the "
        f"test rows is {threshold:.2f}. On the other half it answers {percent(coverage)}, of which "
        f"{percent(accuracy)} are right.\n",
    ]
