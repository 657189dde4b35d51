"""Timing, memory, and the tables that report them."""

import gc
import importlib
import json
import os
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections import deque
from contextlib import contextmanager
from itertools import islice
from pathlib import Path

import psutil

from fastai_lmfast import use_settings

SCRATCH = Path(os.environ.get("LMFAST_BENCH_DIR", ".bench")).absolute()
BS, SEQ_LEN = 64, 72


def seconds(function):
    start = time.perf_counter()
    function()
    return time.perf_counter() - start


def median_seconds(function, repeats=5):
    return statistics.median(seconds(function) for _ in range(repeats))


class Phases(dict):
    "Each phase's seconds, as in `with phases(name): ...`."

    @contextmanager
    def __call__(self, name):
        gc.collect()  # or a pause that the phases before have earned lands on whichever comes next
        start = time.perf_counter()
        yield
        if (torch := sys.modules.get("torch")) and torch.cuda.is_available():
            torch.cuda.synchronize()
        self[name] = time.perf_counter() - start
        print(f"{name}: {duration(self[name])}", file=sys.stderr)  # a long benchmark shows that it is alive


def drain(batches):
    deque(batches, maxlen=0)


def per_batch(make_batches, most=10**9, repeats=5):
    "Seconds a batch after an epoch's first, which pays for the shuffle. The median of `repeats` epochs."
    times = []
    for _ in range(repeats):
        next(batches := iter(make_batches()))
        start, count = time.perf_counter(), 0
        for _ in islice(batches, most):
            count += 1
        times.append((time.perf_counter() - start) / count)
    return statistics.median(times)


def private_memory(process):
    "Bytes that a process doesn't share with a file, with shared pages split among their sharers."
    lines = Path(f"/proc/{process.pid}/smaps_rollup").read_text().splitlines()
    return 1024 * sum(int(line.split()[1]) for line in lines if line.startswith(("Pss_Anon", "Pss_Shmem")))


def peak_growth(function, every=0.05):
    "The most by which the private memory of this process and its children grows while `function` runs."
    me, done = psutil.Process(), threading.Event()

    def total():
        size = 0
        for process in [me, *me.children(recursive=True)]:
            try:
                size += private_memory(process)
            except OSError:  # it has just ended
                continue
        return size

    def watch():
        while not done.wait(every):
            sizes.append(total())

    gc.collect()
    sizes = [total()]
    (watcher := threading.Thread(target=watch)).start()
    try:
        kept = function()
        sizes.append(total())
        del kept
    finally:
        done.set()
        watcher.join()
    return max(sizes) - sizes[0]


def resident_growth(function):
    "The most by which this process's resident size grows while `function` runs. It misses no brief peak."

    def status(name):
        return next(1024 * int(s.split()[1]) for s in Path("/proc/self/status").read_text().splitlines() if name in s)

    Path("/proc/self/clear_refs").write_text("5")  # starts the peak afresh
    before = status("VmRSS")
    function()
    return status("VmHWM") - before


@contextmanager
def empty_cache():
    with tempfile.TemporaryDirectory(dir=SCRATCH) as folder, use_settings(cache_dir=folder):
        yield Path(folder)


def forget(*folders):
    "Drop the files in `folders` from the page cache."
    for path in (path for folder in folders for path in Path(folder).iterdir()):
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def apart(function, *args, cores=None, python=sys.executable):
    "`function(*args)` in a new process, on so many `cores`. Arguments and result are JSON."
    name = function if isinstance(function, str) else f"{function.__module__}:{function.__name__}"
    result = SCRATCH / f"result-{os.getpid()}.json"
    command = [python, "-W", "ignore", "-m", "benchmarks.measure", name, json.dumps(args), str(result)]
    pin = None if cores is None else lambda: os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:cores])
    subprocess.run(command, check=True, preexec_fn=pin, stdout=subprocess.DEVNULL)
    return json.loads(result.read_text())


def duration(s):
    scale, unit = next((scale, unit) for scale, unit in [(1, "s"), (1e-3, "ms"), (0, "µs")] if s >= scale)
    value = s / (scale or 1e-6)
    return f"{value:.{2 if value < 10 else 1 if value < 100 else 0}f} {unit}"


def megabytes(n):
    return f"{n / 1e6:,.0f} MB" if n >= 1e6 else "under 1 MB"


def times(ratio):
    return f"{ratio:,.{2 if ratio < 10 else 1 if ratio < 100 else 0}f}×"


def percent(share):
    return f"{share:.1%}"


def table(header, *rows):
    return "\n".join("| " + " | ".join(row) + " |" for row in [header, ["---"] * len(header), *rows]) + "\n"


def at_most(what, value, target, show=times):
    return what, show(value), f"at most {show(target)}", value <= target


def at_least(what, value, target, show=times):
    return what, show(value), f"at least {show(target)}", value >= target


def check(*rows):
    "Tell whoever runs the benchmark whether each figure meets its target."
    for what, value, wanted, is_met in rows:
        print(f"{'met   ' if is_met else 'MISSED'} {what}: {value}, wanted {wanted}", file=sys.stderr)


def targets(*rows):
    "`check`, and a list for the page, of figures that no table shows."
    check(*rows)
    return "".join(f"- {what}: {value}\n" for what, value, *_ in rows)


if __name__ == "__main__":
    module, name = sys.argv[1].split(":")
    value = getattr(importlib.import_module(module), name)(*json.loads(sys.argv[2]))
    Path(sys.argv[3]).write_text(json.dumps(value))
