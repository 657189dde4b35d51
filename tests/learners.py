"""Tiny fastai 2 learners."""

from importlib import import_module

import fastai.text.all as fa
import pandas as pd
import pytest
import torch
from helpers import sentences

from fastai_lmfast.resume import callbacks

TINY = {"emb_sz": 8, "n_hid": 12, "n_layers": 2}


GPU, STAND_IN = pytest.param("cuda", marks=pytest.mark.gpu), pytest.param("standin", marks=pytest.mark.stand_in)


def frame(n=120, seed=0):
    return pd.DataFrame({"text": sentences(n, seed), "label": ["odd" if i % 2 else "even" for i in range(n)]})


def lm(dls, seed=0, **kwargs):
    fa.set_seed(seed)
    return fa.language_model_learner(dls, fa.AWD_LSTM, fa.awd_lstm_lm_config | TINY, **{"pretrained": False, **kwargs})


def classifier(dls, seed=0, **kwargs):
    fa.set_seed(seed)
    return fa.text_classifier_learner(
        dls, fa.AWD_LSTM, config=fa.awd_lstm_clas_config | TINY, pretrained=False, **kwargs
    )


def bigram(dls, **kwargs):
    "The quickest model that there is."
    n = len(dls.vocab)
    return fa.Learner(dls, torch.nn.Embedding(n, n), loss_func=fa.CrossEntropyLossFlat(), **kwargs)


def with_special_case():
    "A customised spaCy tokenizer."
    tok = fa.SpacyTokenizer()
    tok.pipe.__self__.tokenizer.add_special_case("cat", [{"ORTH": "c"}, {"ORTH": "at"}])
    return tok


def weights(model):
    return {name: tensor.tolist() for name, tensor in getattr(model, "model", model).state_dict().items()}


class Crash(BaseException):
    "Like Ctrl-C, it gets past every handler."


class Instrument(fa.Callback):
    "Stands for a power cut or for an onlooker, which are no part of a script. So a fit's settings leave it out."


def _step_callbacks(learn):
    instruments = {type(cb).__name__ for cb in learn.cbs if isinstance(cb, Instrument)}
    return [name for name in callbacks.step_callbacks(learn) if name not in instruments]


import_module("fastai_lmfast.resume.settings").step_callbacks = _step_callbacks


class CrashAt(Instrument):
    "Dies before the training batch with this number, counted over all fits."

    def __init__(self, step):
        self.left = step

    def before_batch(self):
        if self.training:
            self.left -= 1
            if self.left == -1:
                raise Crash


class Watch(Instrument):
    "Keeps the inputs of each epoch."

    order = 200

    def __init__(self):
        self.trained, self.validated = [], []

    def before_train(self):
        self.trained.append([])

    def before_validate(self):
        self.validated.append([])

    def before_batch(self):
        (self.trained if self.training else self.validated)[-1].append(self.xb[0].tolist())


class CrashAfterStep(Instrument):
    order = 200

    def __init__(self, step):
        self.step = step

    def after_batch(self):
        if self.training and self.train_iter == self.step:
            raise Crash


@pytest.fixture(autouse=True)
def stock_in_one_process(monkeypatch):
    "With several workers, stock fastai's order of equally frequent tokens depends on which finishes first."
    monkeypatch.setattr("fastai.text.core.parallel_tokenize", in_order)


def in_order(items, tok=None, rules=None, **kwargs):
    return enumerate(fa.TokenizeWithRules(tok or fa.WordTokenizer(), rules)(items))
