"""The programs whose files release 0.5 stored in `golden/0.5`. They use only documented names."""

import fastai.text.all as fa
import pandas as pd
from helpers import GOLDEN
from tiny import topic_rows

from fastai_lmfast import FastLMDataLoaders, SaveCheckpoint, TokenStore, train_classifier

TEXTS = ["the oak", "a sail"]
LSTM = {"emb_sz": 4, "n_hid": 4, "n_layers": 1, "bs": 4, "seq_len": 8, "epochs": 1, "classifier_epochs": 1}
CALLS = {"encoder": {"model": "encoder", "epochs": 2, "bs": 8, "lr": 0.01}, "ulmfit": LSTM}


def two_stages(run, *cbs, lr=0.01, **options):
    fa.set_seed(0)
    store = TokenStore.open(GOLDEN / "store-1")
    dls = FastLMDataLoaders.from_store(store, store, bs=2, seq_len=3, device="cpu")
    config = fa.awd_lstm_lm_config | {"emb_sz": 2, "n_hid": 3, "n_layers": 1}
    learn = fa.language_model_learner(dls, fa.AWD_LSTM, config, pretrained=False, cbs=list(cbs))
    learn.add_cb(SaveCheckpoint(run, every=1, keep=1, monitor="valid_loss", **options))
    learn.fit_one_cycle(1, 0.1)
    learn.fit_one_cycle(2, lr)
    return learn


def topics():
    "Its labels are integers."
    rows = pd.DataFrame(topic_rows(), columns=["text", "label"])
    return rows.assign(label=rows.label.map({"boat": 2, "tree": 10}))


def classifier(kind, out):
    return train_classifier(topics(), out=out, every=2, gpu=False, seed=0, **CALLS[kind])
