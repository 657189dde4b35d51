"""From raw text to a trained epoch"""

import tempfile
import time

import fastai.text.all as fa
import numpy as np
import pandas as pd

from benchmarks import corpora
from benchmarks.measure import SCRATCH, apart, duration, seconds, table, times
from fastai_lmfast import FastLMDataLoaders, read_articles, use_settings

METHOD = """\
What a user waits for, with `from_df` and each library's defaults, on all cores and after imports. The text is the
*new words* text of [Building a store](#building-a-store). The first batch is from 10 MB. An epoch is one `fit` on 2 MB
at 64×72, with validation. The real model is a small AWD-LSTM (96 wide embeddings, two layers, 192 wide) on this CPU.
The simulated one sleeps for 30 ms a batch, as a stand-in for a model on a GPU. Figures are medians of three runs,
taken in turn.
"""


def small_lm(dls, seed=0, **kwargs):
    fa.set_seed(seed)
    config = fa.awd_lstm_lm_config | {"emb_sz": 96, "n_hid": 192, "n_layers": 2}
    learn = fa.language_model_learner(dls, fa.AWD_LSTM, config, drop_mult=0.3, pretrained=False, **kwargs)
    return learn.remove_cb(fa.ProgressCallback)


class Simulated(fa.Module):
    def __init__(self):
        self.weight = fa.nn.Parameter(fa.torch.ones(1))

    def forward(self, x):
        time.sleep(0.03)
        return self.weight


def measure(ours):
    kind, frames = FastLMDataLoaders if ours else fa.TextDataLoaders, {}
    for size in 2, 10:
        frames[size] = pd.DataFrame({"text": list(read_articles(corpora.text(size), articles="line"))})
    fa.SpacyTokenizer()
    with tempfile.TemporaryDirectory(dir=SCRATCH) as cache, use_settings(cache_dir=cache):
        first = [seconds(lambda: kind.from_df(frames[10], is_lm=True, seed=0).one_batch()) for _ in ("new", "again")]
        dls = kind.from_df(frames[2], is_lm=True, seed=0)
        simulated = fa.Learner(dls, Simulated(), lambda pred, y: pred.sum()).remove_cb(fa.ProgressCallback)
        return [*first, *(seconds(lambda: learn.fit(1)) for learn in (simulated, small_lm(dls)))]  # noqa: B023


def report():
    stock, ours = np.median([[apart(measure, False), apart(measure, True)] for _ in range(3)], 0)
    names = (
        "Raw text to first batch",
        "The same again",
        "An epoch, simulated 30 ms step",
        "An epoch, real model on this CPU",
    )
    rows = [[name, duration(a), duration(b), times(a / b)] for name, a, b in zip(names, stock, ours)]
    return [
        METHOD,
        table(["", "Stock fastai 2", "Ours", "Stock over ours"], *rows),
        "A faster loader saves only the time that the loop spent waiting for it. Once a step takes far longer than "
        "stock's batch, as a large model's or any model's on a CPU does, an epoch gains next to nothing, and neither "
        "does one whose loader already keeps up. `Throughput` shows which case you are in.\n",
    ]
