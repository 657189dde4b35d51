"""The data of the benchmarks, made once and kept in the scratch folder."""

import ast
import csv
import os
import random
import string
import sysconfig
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks.measure import SCRATCH
from fastai_lmfast import TokenStore, build_store, read_articles

VOCAB = ["xxunk", "xxpad", *map("w{}".format, range(29_998))]
SIZES = {"50k": (50_000, 50), "500k": (500_000, 50), "5M": (5_000_000, 50), "28k long": (28_000, 3600)}


def real(name):
    if not os.environ.get("LMFAST_TEST_DATA"):
        raise SystemExit("The benchmarks need real text: set LMFAST_TEST_DATA as CONTRIBUTING.md describes.")
    return Path(os.environ["LMFAST_TEST_DATA"]) / name


def store(size):
    "Random ids, in articles whose lengths are log-normal around the size's mean."
    if not (path := SCRATCH / size.replace(" ", "-")).exists():
        (n, mean), rng = SIZES[size], np.random.default_rng(0)
        ends = np.maximum(1, rng.lognormal(np.log(mean) - 0.125, 0.5, n).round()).astype(int).cumsum()
        ids = rng.integers(len(VOCAB), size=ends[-1], dtype=np.uint16)
        TokenStore.from_ids(np.split(ids, ends[:-1]), path, vocab=VOCAB)
    return TokenStore.open(path)


def imdb():
    "The 25,000 reviews of IMDB's training set, with their labels, in a fixed random order."
    if not (path := SCRATCH / "imdb.csv").exists():
        pd.read_csv(real("imdb-train.csv.xz"))[["text", "label"]].sample(frac=1, random_state=0).to_csv(
            path, index=False
        )
    return pd.read_csv(path)


def banking(part="train"):
    "Banking77's questions, with their labels, in a fixed random order."
    return pd.read_csv(real(f"banking77/{part}.csv")).set_axis(["text", "label"], axis=1).sample(frac=1, random_state=0)


def imdb_tree(n=25_000):
    "The first `n` reviews as files in `train` and `test`, by label."
    if not (root := SCRATCH / f"imdb-{n}").exists():
        for i, (review, label) in enumerate(imdb().values[:n]):
            (folder := root / ("test" if i % 2 else "train") / str(label)).mkdir(parents=True, exist_ok=True)
            (folder / f"{i}.txt").write_text(review, encoding="utf-8")
    return root


def imdb_vocab():
    "60,008 tokens, as in fastai's tutorial. That has four times the text, so here rarer tokens count."
    return build_store(imdb(), min_freq=1).vocab


def source_code(megabytes=20):
    "Python files of the installed packages, in a fixed random order. They have many rare words."
    paths, texts, size = sorted(Path(sysconfig.get_path("purelib")).rglob("*.py")), [], 0
    random.Random(0).shuffle(paths)
    while size < megabytes * 10**6:
        if 0 < (path := paths.pop()).stat().st_size < 200_000 and (code := path.read_text("utf-8", "replace")).strip():
            texts.append(code)
            size += len(code)
    return texts


def docstrings():
    "Short texts with a topic: up to 1,100 docstrings of each of four installed packages, in a fixed random order."
    rows = []
    for package in "matplotlib", "pandas", "scipy", "spacy":
        root, texts = Path(sysconfig.get_path("purelib"), package), set()
        for path in (path for path in root.rglob("*.py") if "test" not in str(path.relative_to(root))):
            nodes = (n for n in ast.walk(ast.parse(path.read_bytes())) if isinstance(n, ast.FunctionDef | ast.ClassDef))
            texts |= {" ".join(words[:30]) for n in nodes if len(words := (ast.get_docstring(n) or "").split()) > 8}
        rows += [(text, package) for text in pd.Series(sorted(texts)).sample(min(len(texts), 1100), random_state=0)]
    return pd.DataFrame(rows, columns=["text", "label"]).sample(frac=1, random_state=0)


def all_tokens(tokens):
    return np.fromfile(tokens.path / "tokens.bin", np.uint16)


def text(megabytes, new_words=0.06):
    "Real paragraphs, one a line, over and over. In each round a share of the words get a random ending."
    if not (path := SCRATCH / f"text-{megabytes}-{new_words}.txt").exists():
        lines = [
            line
            for name in ("valid", "test")
            for line in read_articles(real(f"wikitext-2/{name}.txt"), articles="line")
        ]
        lines += (" ".join(t.split()) for t in read_articles(real("gsm8k-test.jsonl"), text_col="question"))
        words, rng = " \n ".join(map(str.strip, lines)).split(" "), random.Random(0)
        changeable = [i for i, word in enumerate(words) if word.isalpha()]
        with path.with_suffix(".part").open("wb") as file:
            while (room := megabytes * 10**6 - file.tell()) > 0:
                changed = words.copy()
                for i in rng.sample(changeable, int(new_words * len(words))):
                    changed[i] += "".join(rng.choices(string.ascii_lowercase, k=4))
                data = (" ".join(changed).replace(" \n ", "\n") + "\n").encode()
                file.write(data[: data.find(b"\n", room) + 1 or None])
        path.with_suffix(".part").rename(path)
    return path


def chinese():
    "XQuAD's Chinese paragraphs."
    with real("xquad-de-ru-zh.csv").open(encoding="utf-8", newline="") as file:
        return [line for row in csv.DictReader(file) if row["lang"] == "zh" for line in row["text"].split("\n") if line]
