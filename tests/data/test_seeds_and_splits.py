"""Whose seed decides, and which arguments count."""

import random
from functools import partial
from pathlib import Path

import fastai.text.all as fa
import numpy as np
import pandas as pd
import pytest
import torch
from helpers import lists, random_store, sentences
from learners import Crash, CrashAt, frame, lm, weights

from fastai_lmfast import (
    FastLMDataLoaders,
    FastTextBlock,
    SaveCheckpoint,
    SourceError,
    TokenStore,
    build_store,
    use_settings,
)
from fastai_lmfast import FastTextDataLoaders as D

SPLIT = {"tok_tfm": fa.BaseTokenizer(), "bs": 2}


def tree(df, root="texts"):
    for i, (text, label) in enumerate(df.values):
        Path(f"{root}/{'train' if i % 3 else 'valid'}/{label}/{i}.txt").mk_write(text)
    return Path(root)


def texts_of(dataset, vocab):
    return [" ".join(vocab[i] for i in dataset[n][0]) for n in range(len(dataset))]


@pytest.mark.parametrize("form", ["df", "csv", "folder"])
def test_after_set_seed_the_split_is_stocks(form):
    (df := frame(30)).to_csv("labels.csv", index=False)
    source = {"df": df, "csv": ".", "folder": tree(df)}[form]
    vocab = build_store(df, text_col="text", min_freq=1, tok=fa.BaseTokenizer()).vocab

    def valid(kind, is_lm, seed):
        fa.set_seed(seed)
        torch.rand(seed)  # the split goes by the generator as it is by then
        dls = getattr(kind, f"from_{form}")(
            source, valid_pct=0.3, is_lm=is_lm, text_vocab=vocab, num_workers=0, **SPLIT
        )
        return texts_of(dls.valid_ds, vocab), torch.rand(1).item()

    for seed in 0, 42:
        stock = valid(fa.TextDataLoaders, False, seed)
        assert [valid(D, False, seed), valid(D, True, seed), valid(FastLMDataLoaders, True, seed)] == [stock] * 3


def test_whose_seed_decides():
    def batches(user=None, **options):
        torch.seed() if user is None else fa.set_seed(user)
        dls = FastLMDataLoaders.from_store(store, bs=4, **options)
        return lists(dls.valid), lists(FastLMDataLoaders.from_store(store, store, bs=4, **options).train)

    store = random_store(40)
    assert batches() == batches() == batches(seed=0) == batches(5, seed=0)
    assert batches(5) == batches(5) == batches(seed=5)
    assert all(a != b for a, b in zip(batches(5), batches(6)))
    with use_settings(seed=3):
        assert (batches(), batches(5)) == (batches(seed=3), batches(seed=5))


def test_a_random_getter_draws_each_epoch_and_resumes():
    def loaders():
        block = fa.DataBlock(
            FastTextBlock(is_lm=True, seq_len=8), get_x=lambda text: text + random.choice([" cat", " dog", ""])
        )
        return block.dataloaders(sentences(20), bs=4, shuffle=False, seed=1)

    def fit(*cbs):
        (learn := lm(fa.set_seed(0) or loaders())).fit(3, cbs=list(cbs))
        return weights(learn)

    dls = loaders()
    assert len({str(lists(dls.train)) for _ in range(3)}) == 3
    with pytest.raises(Crash):
        fit(SaveCheckpoint("run", every=1), CrashAt(len(dls.train) + 2))
    assert fit(SaveCheckpoint("run")) == fit()


def test_an_assigned_get_idxs_numbers_stocks_rows():
    df = pd.DataFrame({"text": ["a", "", "b", "c", "d"], "label": list("vwxyv"), "held": [False] * 4 + [True]})
    dls = D.from_df(df, valid_col="held", bs=1)
    assert sorted(y.item() for _, y in dls.train) == [0, 2, 3]
    dls.train.get_idxs = lambda: [2, 3, 0]
    assert [y.item() for _, y in dls.train] == [2, 3, 0]


def test_the_vocabulary_counts_a_folder_beside_the_others():
    root = tree(frame(12))
    Path("texts/unsup/0.txt").mk_write("zebra " * 2 + "and a zebra and a zebra")
    fa.tokenize_folder(root, n_workers=0)  # with workers, the order of words that are equally common is a race
    stock = fa.TextDataLoaders.from_folder(root, is_lm=True, num_workers=0, bs=2).vocab
    block = fa.DataBlock(
        FastTextBlock.from_folder(root, is_lm=True), get_items=partial(fa.get_text_files, folders="train")
    )
    for dls in (
        D.from_folder(root, is_lm=True, bs=2),
        FastLMDataLoaders.from_folder(root, bs=2),
        block.dataloaders(root, bs=2),
    ):
        assert ("zebra" in stock, dls.vocab) == (True, stock)


@pytest.mark.parametrize(
    "argument", [{"sample": 0.5}, {"val_lang": "de"}, {"val_min_freq": 1}, {"val_stable_split": True}]
)
def test_no_argument_is_swallowed(argument):
    makers = partial(D.from_df, frame()), partial(D.from_df, frame(), is_lm=True)
    for make in *makers, partial(FastLMDataLoaders.from_store, random_store()):
        with pytest.raises(TypeError, match=next(iter(argument))):
            make(**argument)


@pytest.mark.parametrize("argument", [{"val_backwards": True}, {"val_seq_len": 9}, {"collate_workers": 2}])
def test_nor_is_one_that_only_a_language_model_has(argument):
    with pytest.raises(TypeError, match=next(iter(argument))):
        D.from_df(frame(), **argument)


def test_what_would_be_useless_is_an_error():
    with pytest.raises(ValueError, match=r"valid_pct=0.2 of 4 texts leaves none.*valid_pct=0"):
        D.from_df(frame(4), bs=1)
    np.arange(9, dtype=np.uint16).tofile("ids.bin")
    with pytest.raises(SourceError, match="never has the id 99"):
        TokenStore.from_token_files("ids.bin", eos=99)
    stores = [build_store(["a b"], vocab=["xxunk", "a"], tok=tok) for tok in (None, fa.BaseTokenizer())]
    with pytest.raises(ValueError, match="not one tokenizer"):
        TokenStore.concat(stores)
