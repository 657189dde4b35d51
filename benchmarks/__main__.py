"""Runs the benchmarks, or those that are named, and writes their sections of the page."""

import ast
import os
import platform
import re
import sys
from importlib.metadata import version
from pathlib import Path

import psutil

from benchmarks.measure import SCRATCH, apart

PAGE = Path("nbs/benchmarks.md")
NAMES = [
    "recipe",
    "first_run",
    "using",
    "step",
    "build",
    "classifier",
    "loader",
    "stores",
    "huggingface",
    "fraction",
    "checkpoint",
    "collate",
    "fastai1",
    "quality",
]


def title(name):
    return ast.get_docstring(ast.parse(Path(__file__).with_name(f"{name}.py").read_text()))


def introduction():
    cpu = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    packages = ", ".join(
        f"{name} {version(name)}"
        for name in ("fastai", "torch", "numpy", "numba", "spacy", "transformers", "gigatoken", "litdata", "datasets")
    )
    return (
        "# Benchmarks\n\n`make bench` measures every figure here and writes this page; `ONLY=loader` does one "
        "section. Each ratio is taken beside its peer in one run. A figure is from a CPU unless it says otherwise. "
        "The machines are shared virtual ones. Their speed drifts by a half within minutes, so ratios are rough, and "
        "differs threefold between them, so times compare only within a section.\n\n"
        f"Hardware: {cpu[1] if cpu else platform.machine()}, {len(os.sched_getaffinity(0))} cores, "
        f"{psutil.virtual_memory().total / 2**30:.0f} GiB of memory, {platform.system()}. "
        f"Python {platform.python_version()}, {packages}.\n\n"
    )


def main(names):
    if unknown := set(names) - set(NAMES):
        raise SystemExit(f"There is no benchmark {min(unknown)!r}; choose from {', '.join(NAMES)}.")
    SCRATCH.mkdir(exist_ok=True)
    os.environ.update(LMFAST_CACHE_DIR=str(SCRATCH / "cache"), LMFAST_PROGRESS="0", MPLBACKEND="agg")
    for name in names or NAMES:
        print(section := f"## {title(name)}\n\n" + "\n".join(apart(f"benchmarks.{name}:report")) + "\n", flush=True)
        old = re.split(r"^(?=## )", PAGE.read_text() if PAGE.exists() else "", flags=re.MULTILINE)[1:]
        sections = {text.partition("\n")[0][3:]: text.rstrip() + "\n\n" for text in [*old, section]}
        PAGE.write_text((introduction() + "".join(sections.get(title(n), "") for n in NAMES)).rstrip() + "\n")


if __name__ == "__main__":
    main(sys.argv[1:])
