"""Checkpoints"""

import json
import shutil
import statistics

import xxhash

from benchmarks import corpora
from benchmarks.measure import (
    SCRATCH,
    apart,
    at_least,
    at_most,
    check,
    duration,
    median_seconds,
    megabytes,
    resident_growth,
    seconds,
    table,
    targets,
)
from fastai_lmfast import Checkpoint
from fastai_lmfast.checkpoint.sources import CHECKPOINT, WEIGHTS

METHOD = """\
Every checkpoint has a vocabulary of 30,000 tokens. The 25 GB one is 400 tensors of zeros, in a sparse file; the 1 GB
one is 60 random matrices of 16.8 MB. Each figure comes from a new process, after its imports, with the files in the
page cache, and a time is the median of five. Memory is the growth of the process's peak resident size. Loading
everything is `torch.load` of the same weights and vocabulary.
"""
FOLDER, WIDTH = SCRATCH / "checkpoints", 2048


def write_holes(folder, n_tensors=400, size=62_500_000):
    "Turn a tiny checkpoint into one of 25 GB of zeros, which take no room on disk."
    digest, names = xxhash.xxh3_64_hexdigest(bytes(size)), [f"layer{i}" for i in range(n_tensors)]
    entries = {
        name: {"dtype": "U8", "shape": [size], "data_offsets": [i * size, (i + 1) * size]}
        for i, name in enumerate(names)
    }
    with (folder / WEIGHTS).open("wb") as file:
        file.write(len(header := json.dumps(entries).encode()).to_bytes(8, "little") + header)
        file.truncate(file.tell() + n_tensors * size)
    (folder / "manifest.json").unlink()
    index = {"header": xxhash.xxh3_64_hexdigest(header), "tensors": {name: [name, digest] for name in names}}
    CHECKPOINT.write(
        folder, {"meta": {}, "run": None, "tensors": {WEIGHTS: index}}, {WEIGHTS: "only verify reads this"}
    )


def learner():
    import fastai.text.all as fa

    model = fa.nn.Sequential(*(fa.nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(60)))
    return fa.Learner(fa.DataLoaders(fa.DataLoader([]), device="cpu"), model, fa.MSELossFlat(), path=FOLDER)


def write():
    import torch

    preprocessor, learn = corpora.store("50k").preprocessor, learner()
    for name, weights in ("tiny", {"w": torch.ones(1)}), ("1 GB", learn.model), ("25 GB", {"w": torch.ones(1)}):
        Checkpoint.save(FOLDER / name, weights, preprocessor=preprocessor)
    write_holes(FOLDER / "25 GB")
    learn.save("model")
    torch.save({"model": learn.model.state_dict(), "vocab": preprocessor.vocab}, FOLDER / "everything.pth")


def preprocessor_of(name):
    taken = []
    grown = resident_growth(lambda: taken.append(seconds(lambda: Checkpoint.open(FOLDER / name).get_preprocessor())))
    return taken[0], grown


def everything():
    import torch

    return median_seconds(lambda: torch.load(FOLDER / "everything.pth")["vocab"])


def loading(ours):
    learn = learner()

    def load():
        return Checkpoint.open(FOLDER / "1 GB").load_into(learn.model) if ours else learn.load("model", with_opt=False)

    return resident_growth(load), median_seconds(load)


def report():
    apart(write)
    runs = {name: [apart(preprocessor_of, name) for _ in range(5)] for name in ("tiny", "1 GB", "25 GB")}
    opened = {name: list(map(statistics.median, zip(*results))) for name, results in runs.items()}
    whole, (grown, taken), (stock_grown, stock_taken) = apart(everything), apart(loading, True), apart(loading, False)
    shutil.rmtree(FOLDER)
    rows = [[f"Open and `get_preprocessor()`, {name}", duration(t), megabytes(m)] for name, (t, m) in opened.items()]
    rows += [
        ["Loading everything, 1 GB", duration(whole), ""],
        ["`load_into`, 1 GB", duration(taken), megabytes(grown)],
    ]
    check(
        at_most("`get_preprocessor()` on 25 GB", opened["25 GB"][0], 0.05, duration),
        at_most("Its memory", opened["25 GB"][1], 30e6, megabytes),
        at_most("Memory of `load_into`", grown, 2 * 4 * WIDTH**2 + 32e6, megabytes),
    )
    return [
        METHOD,
        table(["", "Time", "Memory"], *rows, ["`learn.load`, 1 GB", duration(stock_taken), megabytes(stock_grown)]),
        targets(
            at_least("Loading everything over `get_preprocessor()`, 1 GB", whole / opened["1 GB"][0], 100),
            at_most("`load_into` over `learn.load`", taken / stock_taken, 1),
        ),
    ]
