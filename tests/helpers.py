"""What the tests of both fastais share."""

import csv
import ctypes
import io
import json
import os
import pickle
import random
import re
import shutil
import socket
import subprocess
import sys
import textwrap
from importlib import import_module
from itertools import accumulate, pairwise
from pathlib import Path

import numpy as np
import pytest
from hypothesis import strategies as st

from fastai_lmfast import Checkpoint, LMFastError, TokenStore
from fastai_lmfast.common.files import remove_folder

zstd = import_module("compression.zstd" if sys.version_info >= (3, 14) else "backports.zstd")

TESTS = Path(__file__).parent
IS_WINE = os.name == "nt" and hasattr(ctypes.cdll.ntdll, "wine_get_version")


GOLDEN = TESTS / "golden"


WORDS = ["the", "a", "cat", "dog", "sat", "ran", "on", "under", "mat", "tree", "Bob", "NASA", "quickly", "and", ","]


article_lengths = st.lists(st.sampled_from([0, 1, 1, 2, 3, 7, 20, 300]), min_size=1, max_size=25)


def counting_articles(lengths):
    "Articles in which every token is different, so that a token tells where it came from."
    return [list(range(start, stop)) for start, stop in pairwise(accumulate(lengths, initial=0))]


def counting_store(lengths, path=None):
    return TokenStore.from_ids(counting_articles(lengths), path)


def random_store(n=200, path=None, seed=0, longest=40):
    rng = random.Random(seed)
    articles = [[2] + [rng.randrange(3, 24) for _ in range(rng.randrange(3, longest))] for _ in range(n)]
    return TokenStore.from_ids(articles, path, vocab=["xxunk", "xxpad", "xxbos", *"abcdefghijklmnopqrstu"])


def sentences(n=120, seed=0):
    rng = random.Random(seed)
    return [" ".join(rng.choices(WORDS, k=rng.randrange(4, 25))) + f" {i}." for i in range(n)]


def lists(batches):
    return [[tensor.tolist() for tensor in batch] for batch in batches]


def articles_of(store):
    return [article.tolist() for article in store]


def assert_the_other_fastais_checkpoint_loads(fa, other):
    "`fa` is this fastai's text module, and `other` the major version that wrote the checkpoint."
    checkpoint = Checkpoint.open(GOLDEN / f"awd-lstm-fastai{other}")
    preprocessor, config = checkpoint.get_preprocessor(), {"emb_sz": 2, "n_hid": 3, "n_layers": 2}
    model = fa.get_language_model(fa.AWD_LSTM, len(preprocessor.vocab), fa.awd_lstm_lm_config | config).eval()
    checkpoint.load_into(model)
    model.reset()
    scores = model(fa.torch.tensor([[2, 9, 10]]))[0][0, -1].tolist()
    assert max(abs(a - b) for a, b in zip(scores, checkpoint.meta["scores after 2 9 10"], strict=True)) < 1e-7
    assert preprocessor.decode([2]) == "xxbos"
    with pytest.raises(LMFastError, match=f"tokenised by fastai {other}"):
        preprocessor.encode("The cat")


def released_pickles(fastai):
    "Put the golden pickles here, beside the stores that they name, and return what they should give."
    for store in "store-1", "store-1-fastai1":
        shutil.copytree(GOLDEN / store, store)
    shutil.copytree(GOLDEN / "pickles-1", ".", dirs_exist_ok=True)
    return json.loads(Path(f"expected-fastai{fastai}.json").read_text())


def unpickled(name):
    return pickle.loads(Path(name).read_bytes())


def files_of(folder):
    return {path.name: path.read_bytes() for path in Path(folder).iterdir()}


def flip(path, at):
    np.memmap(path, np.uint8, "r+")[at] ^= 1  # in place, since Windows won't truncate a mapped file


def remove(folder):
    "`shutil.rmtree`, also where Windows would refuse because a store in it is still mapped."
    remove_folder(Path(folder).absolute(), LMFastError)


def posix_only(what):
    return pytest.mark.skipif(os.name != "posix", reason=f"needs POSIX's {what}")


def start(code, *args, launcher=(), env=None, **options):
    "Start `code` as a script in a new process, where the helpers and the current test's file can be imported."
    script = Path(f"script_{random.SystemRandom().getrandbits(32):x}.py")
    script.write_text(textwrap.dedent(code), encoding="utf-8")
    folders = [
        TESTS.parent,
        TESTS,
        TESTS / os.environ.get("PYTEST_CURRENT_TEST", "").removeprefix("tests/").partition("/")[0],
    ]
    env = {**os.environ, "PYTHONPATH": os.pathsep.join(map(str, folders)), **(env or {})}
    command = [sys.executable, *launcher, str(script), *map(str, args)]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, env=env, **options)


def finish(process, status=0):
    try:
        out, err = process.communicate(timeout=900)
    finally:
        process.kill()
    status = abs(status) if os.name == "nt" else status  # a signal's number
    assert process.returncode == status, out[-2000:] + err[-6000:]
    return re.sub(r"(?m)^tokenising: \d+%\n", "", out)  # whether a job is slow enough for these is up to the machine


def run(code, *args, status=0, **options):
    "Run `code` in a new process, and return what it printed."
    return finish(start(code, *args, **options), status)


def run_on_two_ranks(code):
    if os.name != "posix":
        pytest.skip("needs POSIX's process groups on loopback")
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    launcher = "-m torch.distributed.run --nnodes=1 --nproc-per-node=2 --master-addr=127.0.0.1 --local-addr=127.0.0.1"
    return run(code, launcher=[*launcher.split(), f"--master-port={port}"], env={"GLOO_SOCKET_IFNAME": "lo"})


FILES = TESTS / "faults/files"


def rows_in(text):
    return list(csv.DictReader(io.StringIO(text)))
