"""The classifier whose export, loaders and unfinished run release 0.2 wrote into `golden/`. It never changes."""

import fastai.text.all as fa
import pandas as pd
import torch

from fastai_lmfast import FastTextDataLoaders

SIZE = {"emb_sz": 2, "n_hid": 3, "n_layers": 1}


def golden_frame():
    "Rows 2 and 5 are blank; the first is for training, and the second for validation."
    texts = [f"the {'oven is hot' if i % 2 else 'sail is up'}{' up' * (i // 2)}" for i in range(24)]
    texts[2] = texts[5] = ""
    columns = {"text": texts, "label": ["boat", "cake"] * 12, "tags": ["boat", "cake hot"] * 12}
    return pd.DataFrame(columns).assign(held=lambda df: df.index % 5 == 0)


def golden_classifier():
    dls = FastTextDataLoaders.from_df(golden_frame(), valid_col="held", bs=4, min_freq=1, device="cpu")
    config = fa.awd_lstm_clas_config | SIZE
    learn = fa.text_classifier_learner(
        dls, fa.AWD_LSTM, config=config, drop_mult=1e-12, lin_ftrs=[2], ps=[0.0], pretrained=False
    )
    for p in learn.model.parameters():  # the same under any version of torch's generator
        p.data.copy_(torch.arange(1, p.numel() + 1).sin().view_as(p))
    return learn


def golden_classifier_fit(*cbs):
    (learn := golden_classifier()).fit_one_cycle(2, 0.01, cbs=list(cbs))
    return torch.cat([p.detach().flatten() for p in learn.model.parameters()])
