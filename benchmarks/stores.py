"""Joining and importing"""

import os
import shutil
import statistics

import numpy as np

from benchmarks import corpora
from benchmarks.measure import at_most, check, duration, empty_cache, megabytes, peak_growth, seconds, table, times
from fastai_lmfast import TokenStore, build_store

METHOD = """\
One gigabyte of ids: IMDB under GPT-2's tokenizer, over and over, in nanoGPT's format. `from_token_files` imports it,
and `concat` joins the two halves of that store. The copy is `shutil.copyfile` and `fsync`. Times are medians of
three, taken in turn, with the input in the page cache. Memory is the peak growth of private memory.
"""
GPT2 = "distilbert/distilgpt2"


def synced_copy(source, target):
    with open(shutil.copyfile(source, target), "rb") as file:
        os.fsync(file.fileno())


def report():
    with empty_cache() as folder:
        imdb = build_store(corpora.imdb(), tok=GPT2)
        np.tile(corpora.all_tokens(imdb), -(-500_000_000 // imdb.n_tokens)).tofile(file := folder / "train.bin")
        store = TokenStore.from_token_files(file, tok=imdb.preprocessor)
        jobs = {
            "A synced copy": lambda: synced_copy(file, folder / "out/copy"),
            "`from_token_files`": lambda: TokenStore.from_token_files(file, folder / "out", tok=imdb.preprocessor),
            "`concat`": lambda: TokenStore.concat([store[: len(store) // 2], store[len(store) // 2 :]], folder / "out"),
        }

        def measured(measure, job):
            (folder / "out").mkdir()
            result = measure(job)
            shutil.rmtree(folder / "out")
            os.sync()
            return result

        grown = [measured(peak_growth, job) for job in jobs.values()]
        taken = list(
            map(statistics.median, zip(*([measured(seconds, job) for job in jobs.values()] for _ in range(3))))
        )
    for name, time, memory in list(zip(jobs, taken, grown))[1:]:
        check(at_most(name, time / taken[0], 4), at_most(f"{name}, memory", memory, 300e6, megabytes))
    rows = [[name, duration(t), times(t / taken[0]), megabytes(m)] for name, t, m in zip(jobs, taken, grown)]
    return [METHOD, table(["", "Time", "Over the copy", "Memory"], *rows)]
