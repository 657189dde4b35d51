"""A table has the same labels, the same rows left out and a sound split, by whichever route it comes."""

import pickle
import shutil
import warnings
import zipfile
from io import BytesIO
from multiprocessing.reduction import ForkingPickler
from pathlib import Path

import fastai.text.all as fa
import pandas as pd
import pytest
import torch
from helpers import TESTS, sentences
from hypothesis import given, settings
from tables import assert_no_text_on_both_sides, expected_rows, tables

from fastai_lmfast import (
    FastLMDataLoaders,
    FastTextBlock,
    FastTextDataLoaders,
    SourceError,
    StoreCache,
    build_store,
    get_settings,
    read_articles,
)
from fastai_lmfast.data.control import label_names
from fastai_lmfast.read.given_splits import named_splits
from fastai_lmfast.read.reading import Reading
from fastai_lmfast.training.options import TrainOptions
from fastai_lmfast.training.rows import TrainingRows, read_rows
from fastai_lmfast.training.start import Start

FAULTS, SHAPE = TESTS / "faults", {"bs": 1, "seed": 0}


def splits_of(dls):
    "The training and the validation rows, each a text with its label."
    labels = label_names(dls)
    return [
        [(text, labels[int(y)]) for text, y in zip(ds.items.text, ds.tls[1])] for ds in (dls.train_ds, dls.valid_ds)
    ]


def rows_of_a_call(source, **options):
    start, options = Start("scratch"), TrainOptions.of(options)
    return TrainingRows(read_rows(source, Reading.of(options.build_arguments), start, options), start, options)


def splits_of_a_call(source):
    training = rows_of_a_call(source)
    training.split(training.keys, 0.3)
    frame = training.frame
    return [
        [(text, label) for text, (label,) in rows[["text", "labels"]].values]
        for rows in (frame[~frame.is_valid], frame[frame.is_valid])
    ]


@settings(max_examples=15)
@given(tables())
def test_every_route_agrees(df):
    df.to_csv("t.csv", index=False)
    expected, options = expected_rows(df), SHAPE | {"tok_tfm": fa.BaseTokenizer(), "valid_pct": 0.3}
    block = fa.DataBlock(
        (FastTextBlock.from_df("text", tok=fa.BaseTokenizer()), fa.CategoryBlock),
        get_x=fa.ColReader("text"),
        get_y=fa.ColReader("label"),
    )
    routes = {
        "from_df": lambda: splits_of(FastTextDataLoaders.from_df(df, **options)),
        "from_csv": lambda: splits_of(FastTextDataLoaders.from_csv(".", "t.csv", **options)),
        "a data block": lambda: splits_of(FastTextDataLoaders.from_dblock(block, df, **SHAPE)),
        "a call on a DataFrame": lambda: splits_of_a_call(df),
        "a call on a file": lambda: splits_of_a_call("t.csv"),
    }
    for name, route in routes.items():
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            train, valid = route()
        assert sorted(map(repr, train + valid)) == sorted(map(repr, expected)), name
        assert any("without a label" in str(warning.message) for warning in caught) == (len(expected) < len(df)), name
        assert_no_text_on_both_sides(train, valid)
    lm = FastLMDataLoaders.from_df(df, seq_len=2, **options)
    assert not set(lm.train.store.article_keys) & set(lm.valid.store.article_keys)


@pytest.mark.parametrize("seed", range(3))
def test_without_copies_the_split_is_stocks(seed):
    df = pd.DataFrame({"text": [f"text {i}" for i in range(30)], "label": [0, 1] * 15})
    dls = FastTextDataLoaders.from_df(df, bs=2, seed=seed)
    assert list(map(list, dls.splits)) == list(map(list, fa.RandomSplitter(0.2, seed)(df)))


def test_rows_that_are_not_labelled_yet_differ_from_rows_with_no_label():
    df = pd.DataFrame({"text": list("abcd"), "label": [["x", "y"], None, [], {"y"}]})
    with pytest.warns(UserWarning, match="Left out 1 text without a label"):
        assert rows_of_a_call(df).frame.labels.tolist() == [["x", "y"], [], ["y"]]
    assert rows_of_a_call(df.assign(label=["AM", "Am"] * 2)).labels == ["AM", "Am"]


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("one_in_a_list.jsonl", {}),
        ("label_names.parquet", {}),
        ("kept", {}),
        ("label_last.txt", {}),
        ("nested_annotations.json", {"text_col": "data.text", "label_col": "annotations.0.result.0.value.choices"}),
    ],
)
def test_tables_as_other_tools_save_them(name, options):
    training = rows_of_a_call(FAULTS / name, **options)
    assert (training.labels, len(training.frame), training.rows.is_multi) == (["boat", "cake", "tree"], 36, False)


def test_a_workbook_a_zip_and_tables_in_memory_are_the_same_table():
    df = pd.read_csv(FAULTS / "splits/train.csv")
    df.to_excel("t.xlsx", index=False)
    with zipfile.ZipFile("t.zip", "w") as archive:
        archive.writestr("t.csv", df.to_csv(index=False))
    for source in "t.xlsx", "t.zip":
        assert rows_of_a_call(source).frame.equals(rows_of_a_call(df).frame)
    for source in df.to_dict("records"), pytest.importorskip("pyarrow").table(df):
        assert splits_of(FastTextDataLoaders.from_df(source, **SHAPE)) == splits_of(
            FastTextDataLoaders.from_df(df, **SHAPE)
        )


def test_a_folders_test_table_is_left_out_and_its_validation_table_validates():
    with pytest.warns(UserWarning, match=r"test\.csv"):
        assert list(read_articles(FAULTS / "splits", text_col="text")) == list(
            pd.read_csv(FAULTS / "splits/train.csv").text
        )
    shutil.copytree(FAULTS / "splits", "data")
    Path("data/test.csv").rename("data/validation.csv")
    assert named_splits("data", None) == ([Path("data/train.csv")], [Path("data/validation.csv")])


def test_what_cannot_be_read_names_its_cause():
    with pytest.raises(SourceError, match=r"YAML.*DataFrame"):
        rows_of_a_call(FAULTS / "nlu.yml")
    with pytest.raises(SourceError, match="21"):
        rows_of_a_call(FAULTS / "stray_semicolon.csv", header=None, text_col=0, label_col=1)


@pytest.mark.parametrize("is_lm", [True, False])
def test_saved_loaders_outlive_the_cache(is_lm):
    df = pd.DataFrame({"text": sentences(2000), "label": [0, 1] * 1000})
    dls = FastTextDataLoaders.from_df(df, is_lm=is_lm, bs=64, seed=0)
    torch.save(dls, file := BytesIO())
    pickled, expected = pickle.dumps(dls), [x.tolist() for x, _ in dls.valid]
    assert len(ForkingPickler.dumps(build_store(df).split(0.1)[0])) < 1500  # a worker gets only the path
    StoreCache(get_settings().cache_dir).clear()
    for loaded in pickle.loads(pickled), torch.load(BytesIO(file.getvalue()), weights_only=False):
        assert [x.tolist() for x, _ in loaded.valid] == expected
