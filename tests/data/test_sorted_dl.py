"""The standard is `TextDataLoaders` and `TextBlock`."""

import pickle
from pathlib import Path

import fastai.text.all as fa
import numpy as np
import pandas as pd
import pytest
import torch
from helpers import WORDS, lists, remove
from hypothesis import given, settings
from hypothesis import strategies as st
from learners import Crash, CrashAt, Watch, classifier, frame, in_order, lm, stock_in_one_process, weights  # noqa: F401

from fastai_lmfast import (
    Checkpoint,
    CheckpointError,
    DataFraction,
    FastLMDataLoader,
    FastLMDataLoaders,
    FastTextBlock,
    FastTextDataLoaders,
    LazyCheckpoint,
    SaveCheckpoint,
    SourceError,
    Throughput,
    get_settings,
)


def assert_same(ours, stock):
    assert list(ours.vocab) == list(stock.vocab)
    for batch, expected in zip(ours.valid, stock.valid, strict=True):
        assert list(map(type, batch)) == list(map(type, expected))
        assert [(t.dtype, t.tolist()) for t in batch] == [(t.dtype, t.tolist()) for t in expected]
    assert len(ours.train) == len(stock.train)
    assert lists([ours.train_ds[0]]) == lists([stock.train_ds[0]])


def both(method, *args, **kwargs):
    return [getattr(kind, method)(*args, num_workers=0, **kwargs) for kind in (FastTextDataLoaders, fa.TextDataLoaders)]


def write_tree(df, root="tree"):
    for i, (text, label) in enumerate(zip(df.text, df.label)):
        Path(root, "test" if i % 4 == 0 else "train", str(label), f"{i}.txt").mk_write(text, encoding="utf-8")
    return Path(root)


@settings(max_examples=8)
@given(
    st.lists(st.lists(st.sampled_from(WORDS), min_size=1, max_size=30).map(" ".join), min_size=20, max_size=40,
             unique=True),
    st.integers(1, 5), st.integers(1, 9), st.booleans(), st.integers(0, 9),
)  # fmt: skip
def test_the_data_is_stocks(texts, bs, seq_len, backwards, seed):
    df = pd.DataFrame({"review": texts, "label": np.arange(len(texts)) % 2})
    assert_same(*both("from_df", df, bs=bs, seq_len=seq_len, backwards=backwards, seed=seed))


@pytest.mark.parametrize(
    "options",
    [
        {"is_lm": True},
        {"is_lm": True, "backwards": True, "val_bs": 2},
        {"label_col": "stars", "y_block": fa.RegressionBlock},
        {"label_col": "tags", "label_delim": " ", "y_block": fa.MultiCategoryBlock},
        {"label_col": ["label", "tags"], "text_col": ["text", "tags"], "valid_col": "held", "shuffle": False},
        {"text_vocab": ["xxunk", "xxpad", "xxbos", "cat"], "val_bs": 3},
    ],
)
def test_every_kind_of_target_and_option(options):
    df = frame(60).assign(stars=np.arange(60) / 7, tags=["a", "a b", "c"] * 20, held=[True, False, False, False] * 15)
    assert_same(*both("from_df", df, bs=4, seq_len=7, seed=0, **options))


def test_folders_and_csv():
    path = write_tree(df := frame(80))
    for options in {"valid": "test"}, {"valid_pct": 0.2, "seed": 1}, {"valid": "test", "is_lm": True}:
        assert_same(*both("from_folder", path, bs=4, seq_len=7, **options))
    df.assign(label=np.arange(80) % 3).to_csv("labels.csv", index=False)
    assert_same(*both("from_csv", ".", bs=4, seed=0))


def test_imdb(data):
    df = pd.read_csv(data / "imdb-train.csv.xz")[::60][["text", "label"]]
    assert_same(*both("from_df", df, seed=0, bs=16))
    assert_same(*both("from_folder", write_tree(df), valid="test", bs=16))


def test_a_data_block_counts_its_whole_folder_and_from_dblock_is_fast():
    path = write_tree(frame(80))
    Path(path, "unsup/0.txt").mk_write("zebra " * 2 + "and zebra")
    items = fa.partial(fa.get_text_files, folders=["train", "test"])
    for kind in FastTextBlock, fa.TextBlock:
        block = fa.DataBlock(kind.from_folder(path, is_lm=True), get_items=items)
        dls = FastLMDataLoaders.from_dblock(block, path, bs=4)
        assert isinstance(dls.train, FastLMDataLoader)
        assert "zebra" in dls.vocab
        assert lm(dls).predict("The cat", 2, no_bar=True).startswith("The cat")
        block = fa.DataBlock((kind.from_folder(path), fa.CategoryBlock), get_items=items, get_y=fa.parent_label)
        dls = FastTextDataLoaders.from_dblock(block, path, bs=4)
        assert type(dls.train).__name__ == "FastSortedDL"
        assert classifier(dls).predict("The cat")[0] in ("odd", "even")


def test_each_text_comes_once_an_epoch_with_its_label_and_little_padding():
    ours = FastTextDataLoaders.from_df(frame(1003), bs=4, seed=0, min_freq=1)
    stock = fa.TextDataLoaders.from_df(frame(1003), bs=4, seed=0, num_workers=0)
    fa.set_seed(0)
    epochs = [list(ours.train) for _ in range(2)]
    for batches in epochs:
        samples = [sample for batch in batches for sample in ours.train.decode_batch(batch)]
        assert len(set(samples)) == len(samples) == 800
        assert set(samples) <= {ours.train_ds.decode(item) for item in ours.train_ds}
        assert batches[0][0].shape[1] == max(x.shape[1] for x, _ in batches)
        assert sum(x.numel() for x, _ in batches) <= 1.005 * sum(x.numel() for x, _ in stock.train)
    assert lists(epochs[0]) != lists(epochs[1])
    assert lists(pickle.loads(pickle.dumps(ours)).train.new()) == lists(epochs[0])


@pytest.mark.parametrize("form", ["df", "csv", "folder"])
def test_labels_stay_with_their_texts_around_empty_ones(form):
    df = pd.DataFrame({"text": ["cat", "", "dog", " ", None] * 12, "label": ["cat", "dog", "dog", "cat", "dog"] * 12})
    df["held"] = df.index < 18
    df.to_csv("labels.csv", index=False)
    for i, (text, label, is_held) in enumerate(df.fillna("").values):
        Path("tree", "valid" if is_held else "train", label, f"{i}.txt").mk_write(text)
    source, split = {"df": df, "csv": ".", "folder": "tree"}[form], {} if form == "folder" else {"valid_col": "held"}
    with pytest.warns(UserWarning, match="Skipped 36 empty texts"):
        dls = getattr(FastTextDataLoaders, f"from_{form}")(source, bs=1, **split)
    train, valid = ([dl.decode_batch(batch)[0] for batch in dl] for dl in dls)
    assert len(valid) == len(classifier(dls).get_preds()[0]) == 18  # a validation row is never dropped
    samples = train + [sample for sample in valid if sample[0] != "xxbos"]
    assert sorted(samples) == [("xxbos cat", "cat")] * 12 + [("xxbos dog", "dog")] * 12
    assert len(classifier(dls).get_preds(dl=dls.test_dl(["cat", "", "dog"]))[0]) == 3


def test_wrong_labels_and_arguments_are_named():
    df = frame(40)
    missing = df.assign(label=df.label.where(df.index != 7))
    block = fa.DataBlock(
        (FastTextBlock.from_df("text"), fa.CategoryBlock), get_x=fa.ColReader("text"), get_y=fa.ColReader("label")
    )
    for make, error, message in [
        (lambda: block.dataloaders(missing), ValueError, "label of row 7 is missing"),
        (lambda: FastTextDataLoaders.from_df(df.assign(label=df.index)), ValueError, "not among the training set's"),
        (lambda: FastTextDataLoaders.from_df(df, label_col="stars"), SourceError, "no column 'stars'"),
        (lambda: FastTextDataLoaders.from_folder(write_tree(df)), SourceError, "no folder .*valid"),
        (lambda: FastTextDataLoaders.from_folder("tree", articles="line"), ValueError, "whole file"),
        (lambda: FastTextDataLoaders.from_df(df, positions=True), TypeError, "takes no positions"),
    ]:
        with pytest.raises(error, match=message):
            make()


@pytest.mark.parametrize("form", ["df", "folder"])
def test_all_that_a_classifiers_user_does(form):
    df = frame(100).rename(columns={"text": "review"})
    dls = (
        FastTextDataLoaders.from_df(df, bs=8)
        if form == "df"
        else FastTextDataLoaders.from_folder(write_tree(frame(100)), valid="test", bs=8)
    )
    dls.show_batch(unique=True)
    learn = classifier(dls, metrics=fa.accuracy)
    learn.lr_find(num_it=12, show_plot=False, suggest_funcs=None)
    for n_frozen in -1, -2, 0:
        learn.freeze_to(n_frozen)
        learn.fit_one_cycle(1, cbs=Throughput())
    learn.show_results()
    preds, targets = learn.get_preds()
    assert targets.tolist() == [int(y) for _, y in dls.valid_ds]
    items = df.loc[dls.valid_ds.items.index] if form == "df" else dls.valid_ds.items
    assert torch.equal(learn.get_preds(dl=dls.test_dl(items))[0], preds)
    assert learn.get_preds(dl=dls.test_dl(items, with_labels=True))[1].tolist() == targets.tolist()
    assert len(learn.get_preds(0)[0]) == len(dls.train_ds)
    interpretation = fa.ClassificationInterpretation.from_learner(learn)
    assert interpretation.confusion_matrix().sum() == len(preds)
    interpretation.plot_top_losses(3)
    expected = learn.predict("The cat sat on NASA.")
    learn.export(exported := Path("export.pkl").absolute())
    remove(get_settings().cache_dir)
    assert str(get_settings().cache_dir).encode() not in exported.read_bytes()
    again = fa.load_learner(exported).predict("The cat sat on NASA.")
    assert (again[0], again[2].tolist()) == (expected[0], expected[2].tolist())
    assert Checkpoint.open(exported).get_preprocessor().vocab == dls.vocab[0]


def test_a_fraction_and_a_resumed_fit():
    def fit(*cbs):
        learn = classifier(FastTextDataLoaders.from_df(frame(200), bs=4, seed=0))
        learn.fit_one_cycle(2, cbs=[DataFraction(0.5), watch := Watch(), *cbs])
        return weights(learn), list(map(len, watch.trained))

    expected, (n_batches, _) = fit()
    assert 17 <= n_batches <= 23
    with pytest.raises(Crash):
        fit(SaveCheckpoint("run", every=1), CrashAt(n_batches + 5))
    assert fit(SaveCheckpoint("run")) == (expected, [n_batches - 5])
    assert Checkpoint.open("run").get_preprocessor().encode("cat")[0] == 2


def test_a_language_models_run_gives_the_encoder(capsys):
    learn = lm(lm_dls := FastTextDataLoaders.from_df(frame(), is_lm=True, bs=4))
    learn.fit(1, cbs=SaveCheckpoint("lm"))
    learn.save_encoder("encoder")
    dls = FastTextDataLoaders.from_df(frame(seed=1), text_vocab=lm_dls.vocab, bs=4)
    lazy, loaded = classifier(dls, cbs=LazyCheckpoint("lm")), classifier(dls).load_encoder("encoder")
    assert weights(lazy) == weights(loaded)
    assert weights(lazy.model[0].module) == weights(learn.model[0])
    other = FastTextDataLoaders.from_df(frame(seed=1), bs=4, min_freq=1)
    classifier(other, cbs=LazyCheckpoint("lm")).validate()
    assert "vocabulary differs" in capsys.readouterr().out
    with pytest.raises(CheckpointError, match="text_vocab"):
        classifier(other, cbs=LazyCheckpoint("models/encoder.pth"))


def test_a_stable_split_survives_growth():
    before, after = (FastTextDataLoaders.from_df(frame(n), stable_split=True, bs=4) for n in (60, 120))
    assert set(before.valid_ds.items.text) == set(after.valid_ds.items.text) & set(frame(60).text) != set()


def test_several_labels_and_several_text_columns():
    df = frame(40).assign(tags=["a", "a b"] * 20, title="Bob", held=[True, False, False, False] * 10)
    dls = FastTextDataLoaders.from_df(
        df, text_col=["title", "text"], label_col="tags", label_delim=" ", valid_col="held", bs=4
    )
    classifier(dls).show_results()
    assert (
        lists(dls.test_dl(df[df.held], with_labels=True))
        == lists(dls.valid)
        == lists(dls.test_dl(dls.valid.items, with_labels=True))
    )
    assert dls.o2i["xxbos"] == dls.numericalize(dls.tokenizer("Bob"))[0] == 2
    with pytest.raises(SourceError, match="needs the columns"):
        dls.test_dl(df[["tags"]])
