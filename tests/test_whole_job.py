"""A short pass through everything. `make test-fastai27` also runs it under fastai 2.7."""

import os

import fastai
import fastai.text.all as fa
import pytest
from helpers import lists
from learners import Crash, CrashAt, classifier, frame, lm, weights

from fastai_lmfast import (
    Checkpoint,
    DataFraction,
    FastLMDataLoaders,
    FastStep,
    FastTextDataLoaders,
    LazyCheckpoint,
    SaveCheckpoint,
)


def test_a_language_model():
    assert fastai.__version__.startswith(os.environ.get("EXPECTED_FASTAI", "2."))
    options = {"is_lm": True, "seed": 1, "bs": 8, "seq_len": 30}
    dls, stock = (kind.from_df(frame(), **options) for kind in (FastLMDataLoaders, fa.TextDataLoaders))
    assert (dls.vocab, lists(dls.valid)) == (stock.vocab, lists(stock.valid))
    dls.show_batch()

    def fit(*cbs):
        (learn := lm(FastLMDataLoaders.from_df(frame(), **options))).fit_one_cycle(2, cbs=[DataFraction(0.5), *cbs])
        return learn

    with pytest.raises(Crash):
        fit(SaveCheckpoint("run", every=1), CrashAt(2))
    learn = fit(SaveCheckpoint("run"))
    assert weights(learn) == weights(fit())
    assert lm(dls, cbs=LazyCheckpoint("run")).validate() == learn.validate()
    learn.export()
    assert fa.load_learner("export.pkl").predict("The cat", 2).startswith("The cat")
    assert Checkpoint.open("export.pkl").get_preprocessor().vocab == dls.vocab


def test_a_classifier_after_a_fast_step():
    lm_dls = FastTextDataLoaders.from_df(frame(), is_lm=True, bs=8)
    lm(lm_dls, cbs=FastStep()).fit(1, cbs=SaveCheckpoint("lm"))
    options = {"text_vocab": lm_dls.vocab, "seed": 1, "bs": 8, "num_workers": 0}
    dls = FastTextDataLoaders.from_df(frame(), **options)
    stock = fa.TextDataLoaders.from_df(frame(), label_col="label", **options)  # under pandas 3, 2.7 needs the name
    assert lists(dls.valid) == lists(stock.valid)
    (learn := classifier(dls, cbs=[FastStep(), LazyCheckpoint("lm")])).fine_tune(1)
    learn.export()
    assert fa.load_learner("export.pkl").predict("The cat")[0] == learn.predict("The cat")[0]
