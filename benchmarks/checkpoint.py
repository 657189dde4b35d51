"""Checkpoints"""

import shutil
import statistics
from pathlib import Path

from benchmarks import corpora
from benchmarks.measure import (
    SCRATCH,
    apart,
    at_least,
    at_most,
    duration,
    median_seconds,
    megabytes,
    seconds,
    table,
    targets,
)
from fastai_lmfast import Checkpoint

METHOD = """\
Every checkpoint has a vocabulary of 30,000 tokens. The 25 GB one is 400 tensors of zeros, which are stored as holes;
the 1 GB one is 60 random matrices of 16.8 MB. Each figure comes from a new process, after its imports, with the files
in the page cache, and a time is the median of five. Memory is the growth of the process's peak resident size. Loading
everything is `torch.load` of the same weights and vocabulary.
"""
FOLDER, WIDTH = SCRATCH / "checkpoints", 2048


def peak_growth(function):
    def status(name):
        return next(1024 * int(s.split()[1]) for s in Path("/proc/self/status").read_text().splitlines() if name in s)

    Path("/proc/self/clear_refs").write_text("5")  # starts the peak afresh
    before = status("VmRSS")
    function()
    return status("VmHWM") - before


def learner():
    import fastai.text.all as fa

    model = fa.nn.Sequential(*(fa.nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(60)))
    return fa.Learner(fa.DataLoaders(fa.DataLoader([]), device="cpu"), model, fa.MSELossFlat(), path=FOLDER)


def write():
    import torch

    preprocessor, learn = corpora.store("50k").preprocessor, learner()
    zeros = {f"layer{i}": torch.zeros(1).expand(15_625_000) for i in range(400)}
    for name, weights in ("tiny", {"w": torch.ones(1)}), ("1 GB", learn.model), ("25 GB", zeros):
        Checkpoint.save(FOLDER / name, weights, preprocessor=preprocessor)
    learn.save("model")
    torch.save({"model": learn.model.state_dict(), "vocab": preprocessor.vocab}, FOLDER / "everything.pth")


def preprocessor_of(name):
    taken = []
    grown = peak_growth(lambda: taken.append(seconds(lambda: Checkpoint.open(FOLDER / name).get_preprocessor())))
    return taken[0], grown


def everything():
    import torch

    return median_seconds(lambda: torch.load(FOLDER / "everything.pth")["vocab"])


def loading(ours):
    learn = learner()

    def load():
        return Checkpoint.open(FOLDER / "1 GB").load_into(learn.model) if ours else learn.load("model", with_opt=False)

    return peak_growth(load), median_seconds(load)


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
    return [
        METHOD,
        table(["", "Time", "Memory"], *rows, ["`learn.load`, 1 GB", duration(stock_taken), megabytes(stock_grown)]),
        targets(
            at_most("`get_preprocessor()` on 25 GB", opened["25 GB"][0], 0.05, duration),
            at_most("Its memory", opened["25 GB"][1], 30e6, megabytes),
            at_least("Loading everything over `get_preprocessor()`, 1 GB", whole / opened["1 GB"][0], 100),
            at_most("Memory of `load_into`", grown, 2 * 4 * WIDTH**2 + 32e6, megabytes),
            at_most("`load_into` over `learn.load`", taken / stock_taken, 1),
        ),
    ]
