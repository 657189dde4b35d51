"""The data of the benchmarks, made once and kept in the scratch folder."""

import csv
import os
import random
import string
from pathlib import Path

import numpy as np

from benchmarks.measure import SCRATCH
from fastai_lmfast import TokenStore, read_articles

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


def chinese(rounds):
    "Real Chinese paragraphs, one a line. Each round after the first has every line's characters shuffled."
    with real("xquad-de-ru-zh.csv").open(encoding="utf-8", newline="") as file:
        lines = [line for row in csv.DictReader(file) if row["lang"] == "zh" for line in row["text"].split("\n")]
    rng = random.Random(0)
    lines += ["".join(rng.sample(line, len(line))) for line in lines * (rounds - 1)]
    (path := SCRATCH / f"chinese-{rounds}.txt").write_text("\n".join(lines), encoding="utf-8")
    return path
