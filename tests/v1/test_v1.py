"""Runs in an environment with fastai 1.0.61, unpatched."""

import json
import threading
from functools import partial
from pathlib import Path

import fastai.text as fa
import numpy as np
import pandas as pd
import pytest
import torch
from helpers import (
    GOLDEN,
    TESTS,
    article_lengths,
    assert_the_other_fastais_checkpoint_loads,
    counting_articles,
    counting_store,
    lists,
    random_store,
    released_pickles,
    run,
    sentences,
    unpickled,
)
from hypothesis import assume, given
from hypothesis import strategies as st
from torch.utils.data import DataLoader

import fastai_lmfast
from fastai_lmfast import Checkpoint, build_store
from fastai_lmfast.v1 import DataFraction, FastLMDataBunch, LanguageModelPreLoader, LazyCheckpoint

SHAPE = {"bs": 4, "bptt": 10}
TINY = {"emb_sz": 8, "n_hid": 12, "n_layers": 2}
BOTH = FastLMDataBunch, fa.TextLMDataBunch


def ragged(articles):
    return np.fromiter((np.array(a, np.int64) for a in articles), object)


def rows(preloader, bs):
    preloader.on_epoch_begin()
    return lists(DataLoader(preloader, bs, pin_memory=False))


@given(article_lengths, st.integers(1, 6), st.integers(1, 9), st.booleans())
def test_unshuffled_batches_are_fastais(lengths, bs, bptt, backwards):
    assume(sum(lengths) > 0)
    items = fa.LMTextList(ragged(counting_articles(lengths)), processor=[])
    texts, options = (
        fa.LabelList(items, fa.LMLabelList([0] * len(lengths))),
        {"bs": bs, "bptt": bptt, "backwards": backwards},
    )
    expected, store = rows(fa.LanguageModelPreLoader(texts, **options), bs), counting_store(lengths)
    assert rows(LanguageModelPreLoader(texts, lengths, **options), bs) == expected
    assert rows(LanguageModelPreLoader(store, **options), bs) == expected
    assert lists(FastLMDataBunch.from_store(store, store, **options).valid_dl) == expected


def test_shuffled_epochs_differ_keep_rows_continuous_and_hold_every_token():
    store = counting_store([3, 0, 11, 7, 1] * 9)
    data, preloader = (
        FastLMDataBunch.from_store(store, store, **SHAPE),
        LanguageModelPreLoader(store, shuffle=True, **SHAPE),
    )
    epochs = []
    for _ in range(3):
        data.one_batch()
        epochs.append(lists(data.train_dl))
        assert rows(preloader, 4) == epochs[-1]
        xs, ys = (np.concatenate(arrays, 1) for arrays in zip(*epochs[-1]))
        assert (xs[:, 1:] == ys[:, :-1]).all()
        assert set(xs.flat) == set(range(store.n_tokens))
    assert epochs[0] != epochs[1] != epochs[2]


def frame(n=80, seed=0):
    return pd.DataFrame({"label": np.arange(n) % 2, "text": sentences(n, seed), "title": "So GOOD!!!!"})


def assert_same(ours, stock):
    assert isinstance(ours, FastLMDataBunch)
    assert ours.vocab.itos == stock.vocab.itos
    assert lists(ours.valid_dl) == lists(stock.valid_dl)
    assert lists(ours.fix_dl) == lists(stock.fix_dl)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"text_cols": ["title", "text"], "mark_fields": True, "include_eos": True, "backwards": True},
        {"text_cols": [1, 2], "include_bos": False, "max_vocab": 20, "min_freq": 1},
        {"mark_fields": True, "tokenizer": fa.Tokenizer(fa.BaseTokenizer, pre_rules=[str.upper], n_cpus=1)},
        {"vocab": fa.Vocab(["xxunk", "cat"])},
    ],
)
def test_from_df_and_from_databunch(options):
    ours, stock = (kind.from_df(".", frame(), frame(20, 1), **SHAPE, **options) for kind in BOTH)
    assert_same(ours, stock)
    assert ours.one_item("The CAT")[0].tolist() == stock.one_item("The CAT")[0].tolist()
    assert_same(
        FastLMDataBunch.from_databunch(stock),
        fa.TextLMDataBunch.from_df(".", frame(), frame(20, 1), **SHAPE, **options),
    )


def test_from_ids_and_from_tokens():
    tokens = [np.fromiter((text.split() for text in sentences(30, seed)), object) for seed in (0, 1)]
    assert_same(*(kind.from_tokens(".", tokens[0], None, tokens[1], None, **SHAPE) for kind in BOTH))
    vocab, ids = fa.Vocab(list(map(str, range(60)))), ragged(counting_articles([9, 20, 31]))
    assert_same(*(kind.from_ids(".", vocab, ids, ids[:2], **SHAPE) for kind in BOTH))


def texts_of(dataset):
    return sorted(str(dataset.x[i]) for i in range(len(dataset)))


def test_from_csv_and_from_folder():
    frame().to_csv("t.csv", index=False)
    for i, text in enumerate(sentences(30)):
        (path := Path("texts", "train" if i % 3 else "valid", f"{i}.txt")).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    for make in (lambda kind: kind.from_csv(".", "t.csv", **SHAPE)), (lambda kind: kind.from_folder("texts", **SHAPE)):
        ours, stock = (np.random.seed(0) or make(kind) for kind in BOTH)
        assert sorted(ours.vocab.itos) == sorted(stock.vocab.itos)
        assert (texts_of(ours.train_ds), texts_of(ours.valid_ds)) == (
            texts_of(stock.train_ds),
            texts_of(stock.valid_ds),
        )
    with pytest.raises(TypeError, match="seq_len"):
        FastLMDataBunch.from_folder("texts", seq_len=3)


def test_real_text_gets_fastai_1s_tokens(data):
    texts = list(fastai_lmfast.read_articles(data / "wikitext-2/valid.txt"))[:10]
    tokens, store = fa.Tokenizer(n_cpus=1).process_all([f"xxbos {text}" for text in texts]), build_store(texts)
    vocab = fa.Vocab.create(tokens, 60000, 3)
    assert (store.vocab, [a.tolist() for a in store]) == (vocab.itos, list(map(vocab.numericalize, tokens)))


def lm(data, seed=0, **kwargs):
    torch.manual_seed(seed)
    return fa.language_model_learner(data, fa.AWD_LSTM, fa.awd_lstm_lm_config | TINY, pretrained=False, **kwargs)


def weights(model):
    return {name: t.tolist() for name, t in model.state_dict().items() if "module.weight_hh" not in name}


@pytest.fixture
def bunch():
    return FastLMDataBunch.from_df(".", frame(), frame(20, 1), **SHAPE)


def test_the_learners_whole_round(bunch, monkeypatch):
    shown, learn = [], lm(bunch)
    monkeypatch.setattr("IPython.display.display", lambda html, **_: shown.append(html.data))
    bunch.show_batch(rows=2)
    learn.show_results(rows=2)
    assert ["xxbos" in html for html in shown] == [True, True]
    assert "80 items" in repr(bunch)
    learn.lr_find(num_it=10)
    before = learn.validate()[0]
    learn.fit_one_cycle(2, 2e-2)
    assert learn.validate()[0] < before
    assert learn.get_preds()[1].shape == (4 * len(bunch.valid_dl), 10)
    learn.save("m")
    assert weights(lm(bunch, 1).load("m").model) == weights(learn.model)
    learn.save_encoder("e")
    labelled = fa.TextClasDataBunch.from_df(".", frame(), frame(20, 1), vocab=bunch.vocab, bs=4, num_workers=0)
    second = fa.text_classifier_learner(labelled, fa.AWD_LSTM, config=fa.awd_lstm_clas_config | TINY, pretrained=False)
    assert weights(second.load_encoder("e").model[0].module) == weights(learn.model[0])
    learn.export()
    torch.manual_seed(0)
    expected = learn.predict("The cat", 4)
    script = """
        import sys, torch
        from fastai.text import load_learner
        learn = load_learner(".")
        torch.manual_seed(0)
        print(learn.predict("The cat", 4), "fastai_lmfast" in sys.modules)
    """
    assert run(script).endswith(f"{expected} False\n")
    exported = Checkpoint.open("export.pkl")
    assert exported.get_preprocessor().encode("The cat") == bunch.one_item("The cat")[0][0].tolist()
    exported.load_into((other := lm(bunch, 1)).model)
    assert other.validate() == learn.validate()


def test_changing_the_batch_size_and_saving_the_data(bunch):
    bunch.save()
    assert lists(fa.load_data(".", **SHAPE).valid_dl) == lists(bunch.valid_dl)
    bunch.batch_size = 2
    assert (bunch.one_batch()[0].shape, bunch.fix_dl.batch_size) == ((2, 10), 4)


def test_collate_fn_runs_in_threads_and_in_order():
    store, names = random_store(), set()

    def swap(batch):
        names.add(threading.current_thread().name[:6])
        return batch[::-1]

    plain, swapped = (FastLMDataBunch.from_store(store, collate_fn=f, collate_workers=2, **SHAPE) for f in (None, swap))
    assert lists(swapped.train_dl) == [batch[::-1] for batch in lists(plain.train_dl)]
    assert names == {"lmfast"}


class Interrupt(fa.Callback):
    def on_batch_end(self, **kwargs):
        raise KeyboardInterrupt


def test_data_fraction():
    data = FastLMDataBunch.from_store(random_store(400), **SHAPE)
    learn, whole = lm(data), (len(data.train_dl), len(data.valid_dl))
    learn.fit_one_cycle(3, pct_start=0.25, callbacks=[DataFraction(learn, [0.1, 0.25, 1], valid=0.5)])
    steps, lrs = learn.recorder.nb_batches, learn.recorder.lrs
    assert [round(n / whole[0], 1) for n in steps] == [0.1, 0.3, 1]
    assert (abs(np.argmax(lrs) - sum(steps) / 4) <= 1, lrs[-1] < max(lrs) / 1000) == (True, True)
    learn.fit_fc(2, 1e-3, callbacks=[DataFraction(learn, 0.2)])
    assert learn.recorder.lrs[-1] < 1e-4
    with pytest.raises(KeyboardInterrupt):
        learn.fit(1, callbacks=[DataFraction(learn, 0.1, valid=0.5), Interrupt()])
    with pytest.raises(ValueError, match="2 values"):
        learn.fit(1, callbacks=[DataFraction(learn, [0.1, 1])])
    assert (len(data.train_dl), len(data.valid_dl)) == whole
    learn = lm(data, callback_fns=partial(DataFraction, fraction=0.05))
    learn.lr_find(num_it=40, stop_div=False)
    assert len(learn.recorder.lrs) == 40
    learn.fit(1)
    assert learn.recorder.nb_batches[0] < whole[0] / 15


@pytest.mark.parametrize("use", ["validate", "export", "callback_fns"])
def test_lazy_checkpoint(bunch, use):
    source = lm(bunch, 5)
    Checkpoint.save("ck", source.model, preprocessor=bunch.train_dl.store.preprocessor)
    if use == "callback_fns":
        (learn := lm(bunch, callback_fns=partial(LazyCheckpoint, source="ck"))).fit(1, 0.0, wd=0)
    else:
        (learn := lm(bunch)).callbacks.append(LazyCheckpoint(learn, "ck"))
        assert not learn.model[0].encoder.weight.equal(source.model[0].encoder.weight)
        assert getattr(learn, use)() == (source.validate() if use == "validate" else None)
    assert weights((fa.load_learner(".") if use == "export" else learn).model) == weights(source.model)
    learn.fit(1)
    trained = weights(learn.model)
    learn.fit(1, 0.0, wd=0)
    assert weights(learn.model) == trained != weights(source.model)


def test_what_fastai_2_wrote():
    assert_the_other_fastais_checkpoint_loads(fa, 2)
    store = fastai_lmfast.TokenStore.open(GOLDEN / "store-1")
    data = FastLMDataBunch.from_store(store, store, bs=1, bptt=4)
    assert data.vocab.textify(next(iter(data.valid_dl))[0][0]) == "xxbos xxmaj the cat"
    with pytest.raises(fastai_lmfast.LMFastError, match="tokenised by fastai 2"):
        lm(data).predict("The")


def test_the_other_fastais_layer_says_so():
    for name in "FastLMDataLoaders", "DataFraction", "SaveCheckpoint":
        with pytest.raises(ImportError, match=r"needs fastai 2, but fastai 1 is installed.*fastai_lmfast\.v1"):
            getattr(fastai_lmfast, name)


@pytest.mark.parametrize(
    "path",
    [*sorted(TESTS.glob("../nbs/v1/*.ipynb")), *TESTS.glob("../nbs/tutorials/fastai1.ipynb")],
    ids=lambda p: p.stem,
)
def test_the_notebooks_that_nbdev_test_cannot_run(path):
    cells = ["".join(cell["source"]) for cell in json.loads(path.read_text())["cells"] if cell["cell_type"] == "code"]
    code = "\n".join(cells)
    assert "assert " in code
    with fastai_lmfast.use_settings():  # a notebook's settings end with it
        exec(compile(code, path.name, "exec"), {"__name__": "__main__"})


def test_what_the_first_release_pickled_still_loads():
    expected = released_pickles(1)
    learn = fa.load_learner(".", "export-fastai1.pkl")
    learn.model.eval().reset()
    assert learn.model(torch.tensor([[2, 9, 10]]))[0][0, -1].tolist() == pytest.approx(expected["scores"], abs=1e-6)
    assert learn.predict("The cat", 2).startswith("The cat")
    assert lists(fa.load_data(".", "data-fastai1.pkl", bs=2, bptt=3).valid_dl) == expected["valid"]
    assert lists(unpickled("loader-fastai1.pkl")) == expected["valid"]


def test_the_split_and_the_order_follow_numpys_seed_as_stocks_do():
    pd.DataFrame({"label": 0, "text": [f"word{i} " * 2 + "and more" for i in range(40)]}).to_csv("t.csv", index=False)

    def bunch(kind, seed):
        np.random.seed(seed)
        return kind.from_csv(".", "t.csv", bs=2, bptt=5, min_freq=1)

    for seed in 1, 42:
        ours, stock = (sorted(map(str, bunch(kind, seed).valid_ds.x)) for kind in BOTH)
        assert ours == stock
    orders = [
        np.random.seed(s)
        or lists(FastLMDataBunch.from_ids(".", None, [[i] * 9 for i in range(20)], [[1] * 20], bs=2).train_dl)
        for s in (1, 1, 2)
    ]
    assert orders[0] == orders[1] != orders[2]


def test_a_fraction_with_start_epoch_runs_the_rest_of_the_schedule():
    def rates(n_epochs, **options):
        learn = fa.Learner(FastLMDataBunch.from_store(random_store(), **SHAPE), torch.nn.Embedding(24, 24))
        learn.fit_one_cycle(n_epochs, 0.01, callbacks=[DataFraction(learn, 0.25)], **options)
        return learn.recorder.lrs

    whole = rates(4)
    assert rates(4, start_epoch=2) == whole[len(whole) // 2 :]


def test_a_saved_bunch_comes_back_fast_or_says_why_not():
    data = FastLMDataBunch.from_store(random_store(path="store"), **SHAPE)
    data.save()
    again = fa.load_data(".", **SHAPE)
    assert (type(again), lists(again.valid_dl)) == (FastLMDataBunch, lists(data.valid_dl))
    Path("store").rename("gone")
    with pytest.raises(fastai_lmfast.StoreError, match="build it again"):
        fa.load_data(".", **SHAPE)


def test_a_wrong_column_advises_fastai_1s_argument():
    frame = pd.DataFrame({"a": ["x"], "b": ["y"]})
    with pytest.raises(fastai_lmfast.SourceError, match="text_cols="):
        FastLMDataBunch.from_df(".", frame, frame, text_cols="body")
