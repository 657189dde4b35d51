"""A first run"""

import compileall
import json
import os
import shutil
import subprocess
import sys
import tempfile

from benchmarks import corpora
from benchmarks.measure import SCRATCH, at_least, at_most, check, duration, table, times

METHOD = """\
Preparing both stages from a folder of reviews, with a first batch of each, in a new process with no kernel compiled
and nothing cached, as in a hosted notebook. The clock starts once fastai is imported, so it counts our import, spaCy's,
and any compiling. The last row is `load_learner` and one `predict` on a small classifier's export. A time is the median
of three processes, taken in turn, except for 25,000 reviews.
"""
START = """
import sys, time, warnings
from fastai.text.all import *
warnings.simplefilter("ignore")
who, path, start = *sys.argv[1:], time.perf_counter()
"""
PREPARE = """
if who == "ours":
    from fastai_lmfast import FastTextDataLoaders as TextDataLoaders
dls = TextDataLoaders.from_folder(path, is_lm=True, valid_pct=0.1, seed=0, bs=4 if path.endswith("-10") else 64)
labelled = TextDataLoaders.from_folder(path, valid="test", text_vocab=dls.vocab, bs=dls.bs)
dls.one_batch(), labelled.one_batch()
print("\\n", time.perf_counter() - start)
config = awd_lstm_clas_config | {"emb_sz": 96, "n_hid": 192, "n_layers": 2}
text_classifier_learner(labelled, AWD_LSTM, config=config, pretrained=False).export(Path(f"{who}.pkl").absolute())
"""
PREDICT = """
load_learner(f"{who}.pkl").predict("I liked this film a lot.")
print("\\n", time.perf_counter() - start)
"""


def cold(script, who, path):
    shutil.rmtree(path.with_name(f"{path.name}_tok"), ignore_errors=True)
    with tempfile.TemporaryDirectory(dir=SCRATCH) as empty:
        env = os.environ | {"NUMBA_CACHE_DIR": empty, "LMFAST_CACHE_DIR": empty}
        out = subprocess.check_output(
            [sys.executable, "-c", START + script, who, path], env=env, cwd=SCRATCH, text=True
        )
    return json.loads(out.splitlines()[-1])


def both(script, n, repeats=3):
    pairs = [[cold(script, who, corpora.imdb_tree(n)) for who in ("stock", "ours")] for _ in range(repeats)]
    return [sorted(figures)[repeats // 2] for figures in zip(*pairs)]


def report():
    compileall.compile_dir("fastai_lmfast", quiet=1)  # as pip does for fastai; a checkout may have no bytecode
    most, ten, some, export = both(PREPARE, 25_000, 1), both(PREPARE, 10), both(PREPARE, 1000), both(PREDICT, 1000)
    check(
        at_most("Ours less stock, 10 reviews", ten[1] - ten[0], 0.5, "{:.2f} s".format),
        at_least("Stock over ours, 1,000 reviews", some[0] / some[1], 1),
        at_least("Stock over ours, 25,000 reviews", most[0] / most[1], 4),
        at_most("Ours over stock, an export's first text", export[1] / export[0], 2),
    )
    results = {"10 reviews": ten, "1,000 reviews": some, "25,000 reviews": most, "An export's first text": export}
    rows = ([name, duration(stock), duration(ours), times(stock / ours)] for name, (stock, ours) in results.items())
    return [METHOD, table(["", "Stock", "Ours", "Stock over ours"], *rows)]
