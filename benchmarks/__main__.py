"""Runs the benchmarks, or those that are named, and writes their sections of the page."""

import ast
import os
import platform
import re
import sys
from importlib.metadata import version
from pathlib import Path
from unittest.mock import patch

import psutil

from benchmarks.measure import SCRATCH, apart

PAGE = Path("nbs/benchmarks.md")
NAMES = [
    "recipe",
    "gpu_recipe",
    "first_run",
    "using",
    "labels",
    "long_texts",
    "shipping",
    "encoder",
    "chat",
    "step",
    "cores",
    "gpu_step",
    "perplexity",
    "build",
    "loader",
    "huggingface",
    "checkpoint",
    "collate",
    "fastai1",
]


def title(name):
    return ast.get_docstring(ast.parse(Path(__file__).with_name(f"{name}.py").read_text()))


def introduction(old):
    "The page's opening, with its table of headline figures, which is written by hand."
    packages = ", ".join(
        f"{name} {version(name)}"
        for name in ("fastai", "torch", "numpy", "numba", "spacy", "transformers", "gigatoken", "litdata", "datasets")
    )
    return (
        "# Benchmarks\n\n`make bench` measures every figure here and writes this page; `ONLY=loader` does one "
        "section. Each ratio is taken beside its peer in one run. A figure is from a CPU unless it says otherwise. "
        "Each section names its machine. They are shared virtual ones, whose speed drifts by a half within minutes, "
        "so ratios are rough, and times compare only within a section.\n\n"
        f"Software: {platform.system()}, Python {platform.python_version()}, {packages}.\n\n"
    ) + "".join(re.findall(r"(?:^\|.*\n)+\n", old, flags=re.MULTILINE))


def machine():
    cpu = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    flags = Path("/proc/cpuinfo").read_text().split()
    vectors = " with bfloat16" if "avx512_bf16" in flags else " with AVX-512" if "avx512f" in flags else " with AVX2"
    name = cpu[1] + vectors * ("avx2" in flags) if cpu else platform.machine()
    return f"*{name}, {len(os.sched_getaffinity(0))} cores, {psutil.virtual_memory().total / 2**30:.0f} GiB of memory.*"


def gpu():
    "The GPU's name and its software, or `None`."
    import torch

    if not torch.cuda.is_available():
        return None
    software = ", ".join(f"{name} {version(name)}" for name in ("torch", "triton", "fastai"))
    return f"*One {torch.cuda.get_device_name()}; Python {platform.python_version()}, {software}.*"


def section(name):
    "Its text, or `None` if it needs a GPU and there is none."
    if name.startswith("gpu_"):
        if not (card := apart("benchmarks.__main__:gpu")):
            return None
        where, hidden = f"{machine()} {card}", {}
    else:
        where, hidden = machine(), {"CUDA_VISIBLE_DEVICES": ""}
    with patch.dict(os.environ, hidden):
        body = "\n".join(apart(f"benchmarks.{name}:report"))
    return f"## {title(name)}\n\n{where}\n\n{body}\n"


def main(names):
    if unknown := set(names) - set(NAMES):
        raise SystemExit(f"There is no benchmark {min(unknown)!r}; choose from {', '.join(NAMES)}.")
    SCRATCH.mkdir(exist_ok=True)
    os.environ.update(LMFAST_CACHE_DIR=str(SCRATCH / "cache"), LMFAST_PROGRESS="0", MPLBACKEND="agg")
    for name in names or NAMES:
        if not (new := section(name)):
            print(f"There is no GPU, so {name} keeps its figures.")
            continue
        print(new, flush=True)
        top, *old = re.split(r"^(?=## )", PAGE.read_text(), flags=re.MULTILINE)
        top = top if name.startswith("gpu_") else introduction(top)  # a GPU's sections name their own software
        sections = {text.partition("\n")[0][3:]: text.rstrip() + "\n\n" for text in [*old, new]}
        PAGE.write_text((top + "".join(sections.get(title(n), "") for n in NAMES)).rstrip() + "\n")


if __name__ == "__main__":
    main(sys.argv[1:])
