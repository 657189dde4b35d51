"""Rare labels, more labels, and serving"""

import json
import statistics
import subprocess
import sys
import tempfile
import time

import numpy as np
import pandas as pd
from sklearn.linear_model import LogisticRegressionCV

from benchmarks import corpora
from benchmarks.measure import SCRATCH, at_least, at_most, check, duration, megabytes, percent, table, times
from fastai_lmfast import train_classifier

RARE = """\
Each draw takes 14 of Banking77's labels, with 100 down to 3 training rows, and is scored on their 40 test rows each.
The head alone is fitted, on the default encoder. The peer is scikit-learn's `LogisticRegressionCV` with
`class_weight="balanced"`, on the same features.
"""
SERVING = """\
From starting Python to the answer for one text, with an export of the default encoder, on both cores. A time is the
median of three processes, taken in turn, and memory is the peak resident size.
"""
SERVERS = {
    "`pipeline`": "from transformers import pipeline; pipeline('text-classification', folder)(text)",
    "`Classifier.open`": "from fastai_lmfast import Classifier; Classifier.open(folder).predict(text)",
    "onnxruntime": """
import numpy as np, onnxruntime, tokenizers
encoded = tokenizers.Tokenizer.from_file(f"{folder}/tokenizer.json").encode(text)
inputs = {"input_ids": np.array([encoded.ids]), "attention_mask": np.array([encoded.attention_mask])}
onnxruntime.InferenceSession(f"{folder}/model.onnx").run(None, inputs)""",
}


def imbalanced(seed):
    "A training table and its test rows."
    train, test, sizes = corpora.banking(), corpora.banking("test"), np.geomspace(100, 3, 14).round().astype(int)
    counts = train.label.value_counts().sort_index()
    labels = np.random.default_rng(seed).choice(counts.index[counts >= 100], len(sizes), replace=False)
    rows = [train[train.label == label].sample(n, random_state=seed) for label, n in zip(labels, sizes)]
    return pd.concat(rows), test[test.label.isin(labels)]


def rare_labels(seed):
    train, test = imbalanced(seed)
    plain, balanced = (train_classifier(train, epochs=0, class_weight=weight) for weight in (None, "balanced"))
    peer = LogisticRegressionCV(Cs=[1, 10, 100, 1000], cv=3, class_weight="balanced", scoring="balanced_accuracy")
    peer.fit(plain.embed(train), train.label)
    return [plain.evaluate(test).accuracy, balanced.evaluate(test).accuracy, peer.score(plain.embed(test), test.label)]


def grown_table():
    "The accuracy of a classifier that starts from an earlier one, that of a fresh one, and the first of the two."
    train, test = corpora.banking(), corpora.banking("test")
    labels = sorted(set(train.label))[:11]
    grown, test = train[train.label.isin(labels)].groupby("label").head(30), test[test.label.isin(labels)]
    later = train_classifier(grown, model=train_classifier(grown[grown.label != labels[-1]]))
    return later.evaluate(test).accuracy, train_classifier(grown).evaluate(test).accuracy, later


def first_answer(code, folder):
    start = f"folder, text = {folder!r}, 'Where is my card?'\n"
    end = "\nprint([s.split()[1] for s in open('/proc/self/status') if 'VmHWM' in s][0])"
    began = time.perf_counter()
    done = subprocess.run([sys.executable, "-c", start + code + end], capture_output=True, check=True)
    return time.perf_counter() - began, 1024 * json.loads(done.stdout.splitlines()[-1])


def serving(folder):
    runs = [[first_answer(code, folder) for code in SERVERS.values()] for _ in range(3)]
    return [list(map(statistics.median, zip(*own))) for own in zip(*runs)]


def report():
    draws, (later, fresh, classifier) = np.array([rare_labels(seed) for seed in range(3)]), grown_table()
    with tempfile.TemporaryDirectory(dir=SCRATCH) as folder:
        classifier.export(folder, onnx=True)
        peer, ours, onnx = served = serving(folder)
    plain, balanced, regression = draws.mean(0)
    check(
        at_least("What balancing gains", balanced - plain, 0.03, percent),
        at_least("Balanced, less the balanced regression", balanced - regression, 0, percent),
        at_least("A grown table, less a fresh start", later - fresh, -0.01, percent),
        at_least("`pipeline` over onnxruntime", peer[0] / onnx[0], 2.5),
        at_most("`Classifier.open` over `pipeline`, time", ours[0] / peer[0], 1),
        at_most("`Classifier.open` over `pipeline`, memory", ours[1] / peer[1], 1),
    )
    names = "The default", '`class_weight="balanced"`', "A balanced logistic regression"
    accuracies = ([name, *map(percent, [*row, row.mean()])] for name, row in zip(names, draws.T))
    starts = ([name, duration(t), times(peer[0] / t), megabytes(size)] for name, (t, size) in zip(SERVERS, served))
    return [
        RARE,
        table(["Accuracy", "Draw 0", "Draw 1", "Draw 2", "Mean"], *accuracies),
        f"A table of 10 labels with 30 rows each grows by one label. Starting from the earlier classifier gets "
        f"{percent(later)} on the test rows, and starting afresh {percent(fresh)}.\n",
        SERVING,
        table(["", "Time", "`pipeline` over it", "Memory"], *starts),
    ]
