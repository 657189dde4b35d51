"""Whatever stock fastai takes, we take, with its result."""

import pickle
import random
import re
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import fastai.text.all as fa
import numpy as np
import pandas as pd
import pytest
import torch
from helpers import TESTS, lists, run
from hypothesis import example, given, settings
from hypothesis import strategies as st
from learners import (
    TINY,
    Crash,
    CrashAt,
    classifier,
    frame,
    lm,
    stock_in_one_process,  # noqa: F401
    weights,
)

from fastai_lmfast import (
    Checkpoint,
    CheckpointError,
    DataFraction,
    FastLMDataLoaders,
    FastStep,
    FastTextBlock,
    FastTextDataLoaders,
    LazyCheckpoint,
    SaveCheckpoint,
    SourceError,
    generate,
    get_settings,
    use_settings,
)
from fastai_lmfast.data.sorted_dl import FastSortedDL

D, FAULTS, NOTICE = FastTextDataLoaders, TESTS / "faults", "fastai's own loader"


class Cut(fa.Transform):
    def encodes(self, x: fa.TensorText):
        return x[:9]


class Forget(fa.Transform):
    "Draws random numbers, in training only."

    split_idx = 0

    def encodes(self, x: fa.TensorText):
        return x.masked_fill(torch.rand(len(x)) < 0.2, 0)


def shifted(batch):
    return batch[0] + 1, *batch[1:]


def table(n=30):
    stars = [np.nan if i % 7 == 0 else i / 3 for i in range(n)]
    more = {"title": [f"Bob {i % 3}" for i in range(n)], "tags": ["a", "a b", "c"] * (n // 3), "stars": stars}
    return frame(n).assign(**more, held=[i % 4 == 0 for i in range(n)])


TARGETS = {
    "category": lambda: (fa.CategoryBlock, fa.ColReader("label")),
    "several": lambda: (fa.MultiCategoryBlock, fa.ColReader("tags", label_delim=" ")),
    "numbers with gaps": lambda: (fa.RegressionBlock, fa.ColReader("stars")),
    "bare numbers": lambda: (fa.TransformBlock, lambda row: len(row.tags)),
    "language model": lambda: (None, None),
}
GETTERS = [fa.ColReader("text"), fa.attrgetter("text"), lambda row: row.text[:7]]
SPLITTERS = [fa.RandomSplitter(0.3, seed=1), fa.ColSplitter("held"), fa.EndSplitter(0.4), fa.IndexSplitter([5, 1, 9])]
FOR_ANY = [
    {},
    {"shuffle": False, "drop_last": True},
    {"val_bs": 2},
    {"create_batch": lambda rows: fa.fa_collate(rows[::-1])},
    {"get_idxs": lambda: [1, 1, 0, 2, 1, 0, 2], "val_bs": 1},
    {"num_workers": 1},
]
FOR_CLASSIFIERS = [
    {"before_batch": fa.pad_input},
    {"before_batch": fa.pad_input_chunk},
    {"before_batch": fa.Pad_Chunk(pad_first=False, seq_len=3)},
    {"sort_func": lambda item: int(item[0].sum())},
    {"shuffle": True, "shuffle_fn": lambda idxs: idxs[::-1]},
    {"n": 7},
    {"dl_type": fa.SortedDL},
]


def described(dl):
    return [[(type(t), t.dtype, t.nan_to_num(-1).tolist()) for t in batch] for batch in dl]


def stack_alike(tensors, *args, stack=torch.stack, **kwargs):
    "`torch.stack`, with its error raised from Python. Wine crashes after torch has raised a few from C++."
    if len({tensor.shape for tensor in tensors}) > 1:
        raise RuntimeError("stack expects each tensor to be equal size")
    return stack(tensors, *args, **kwargs)


@settings(max_examples=40)
@given(
    st.sampled_from(list(TARGETS)), st.sampled_from(GETTERS), st.sampled_from(SPLITTERS),
    st.sampled_from(FOR_ANY + FOR_CLASSIFIERS), st.sampled_from([None, None, Cut]), st.sampled_from([None, shifted]),
    st.booleans(), st.booleans(),
)  # fmt: skip
@example("category", GETTERS[0], SPLITTERS[0], {"dl_type": fa.SortedDL}, Cut, None, False, False)
@example("category", GETTERS[2], SPLITTERS[0], {"dl_type": fa.SortedDL}, None, None, False, True)
def test_wherever_stock_gives_batches_ours_are_equal(target, get_x, splitter, options, item_tfm, batch_tfm, back, two):
    y_block, get_y = TARGETS[target]()
    two = two and bool(y_block)
    if not y_block and options in FOR_CLASSIFIERS:
        options = {}

    def results(kind):
        texts = [kind.from_df("text", is_lm=not y_block, backwards=back, seq_len=4, min_freq=2, tok=fa.BaseTokenizer())]
        if two:
            texts.append(kind.from_df("title", seq_len=4, min_freq=1, tok=fa.BaseTokenizer()))
        block = fa.DataBlock(
            [*texts, *filter(None, [y_block])], get_x=[get_x] * len(texts), get_y=get_y, splitter=splitter,
            item_tfms=item_tfm, batch_tfms=batch_tfm and fa.ItemTransform(batch_tfm),
        )  # fmt: skip
        dls = block.dataloaders(table(), **{"bs": 3, "shuffle": False, "num_workers": 0, **options})
        return [len(dls.train), len(dls.valid), described(dls.train), described(dls.valid)]

    try:
        with patch("torch.stack", stack_alike):
            expected = results(fa.TextBlock)
    except Exception:
        return  # stock doesn't take this recipe
    assert results(FastTextBlock) == expected


def by_rows(is_lm, **options):
    text = FastTextBlock.from_df("text", is_lm=is_lm, seq_len=8)
    blocks, get_y = ([text], None) if is_lm else ([text, fa.CategoryBlock], fa.ColReader("label"))
    splitter = fa.RandomSplitter(seed=0)
    block = fa.DataBlock(blocks, get_x=fa.ColReader("text"), get_y=get_y, splitter=splitter, item_tfms=Forget)
    return block.dataloaders(frame(60), bs=4, **options)


@pytest.mark.parametrize("make", [lm, classifier])
def test_a_recipe_by_rows_has_one_notice_and_resumes_with_a_fraction_and_exports(make, capsys):
    def fit(*cbs):
        (learn := make(by_rows(make is lm))).fit_one_cycle(2, cbs=[DataFraction(0.5), *cbs])
        return learn

    n_steps = len((learn := fit()).recorder.losses)
    learn.dls.show_batch()
    learn.get_preds(dl=learn.dls.test_dl(["The cat sat on the mat"] * 3))
    (line,) = [line for line in capsys.readouterr().out.splitlines() if NOTICE in line]
    assert "Forget" in line
    with pytest.raises(Crash):
        fit(SaveCheckpoint("run", every=1), CrashAt(n_steps - 2))
    assert weights(fit(SaveCheckpoint("run"))) == weights(learn)
    learn.export()
    loaded = fa.load_learner("export.pkl")
    if make is lm:
        assert generate(loaded, "The", temperature=0) == generate(learn, "The", temperature=0)
    else:
        assert loaded.predict("The cat")[2].tolist() == learn.predict("The cat")[2].tolist()


def test_by_rows_a_language_model_has_the_order_of_whole_batches_and_a_later_transform_counts():
    for kind in D, FastLMDataLoaders:
        options = {"is_lm": True, "bs": 4, "seq_len": 9}
        by_row = kind.from_df(frame(), before_batch=lambda rows: rows, **options)
        assert lists(by_row.train) == lists(kind.from_df(frame(), **options).train)
    (dls := D.from_df(frame(), bs=4)).add_tfms([Cut()], "after_item")
    assert {x.shape[1] for x, _ in dls.train} <= set(range(10))


def test_oversampling_by_get_idxs_gives_those_rows_and_resumes():
    def positives(dl):
        return random.choices([i for i, (_, y) in enumerate(dl.dataset) if y == 1], k=200)

    class Oversampled(FastSortedDL):
        get_idxs = positives

    subclassed, bound, function = (
        D.from_df(frame(), bs=8, dl_type=Oversampled),
        *(D.from_df(frame(), bs=8) for _ in "ab"),
    )
    bound.train.get_idxs = fa.MethodType(positives, bound.train)
    function.train.get_idxs, function.train.n = lambda: positives(function.train), 200
    for dls in subclassed, bound, function:
        assert torch.cat([y for _, y in dls.train]).tolist() == [1] * 200
    assert len(function.train) == 25
    (expected := classifier(function)).fit(2)
    with pytest.raises(Crash):
        classifier(function).fit(2, cbs=[SaveCheckpoint("run", every=1), CrashAt(30)])
    (resumed := classifier(function)).fit(2, cbs=SaveCheckpoint("run"))
    assert weights(resumed) == weights(expected)


def test_weighted_loaders_are_padded_and_predict_in_order(capsys):
    blocks, df = (FastTextBlock.from_df("text"), fa.CategoryBlock), frame(60)
    block = fa.DataBlock(blocks, get_x=fa.ColReader("text"), get_y=fa.ColReader("label"))
    dls = block.weighted_dataloaders(df, (df.label == "odd") * 1.0, bs=4, num_workers=0)
    assert {y for _, batch in dls.train for y in batch.tolist()} == {1}
    assert capsys.readouterr().out.count(NOTICE) == 1
    learn = classifier(dls)
    torch.testing.assert_close(learn.get_preds()[0][3], learn.predict(dls.valid_ds.items.text.iloc[3])[2])


@pytest.mark.parametrize("is_lm", [True, False])
def test_the_counter_and_the_lengths_are_stocks(is_lm):
    ours, stock = (kind.from_df(frame(30), is_lm=is_lm, seed=0, bs=2) for kind in (D, fa.TextDataLoaders))
    assert ours.counter == stock.counter
    assert is_lm or ours.items.text_length.tolist() == stock.items.text_length.tolist()
    assert pickle.loads(pickle.dumps(ours)).vocab == ours.vocab


def test_a_tokenizer_whose_id_1_is_a_real_token():
    dls = D.from_csv(FAULTS / "quotes.csv", tok_tfm="distilbert/distilgpt2", bs=2)
    learn, texts = classifier(dls), ['"the sail is up on the tall mast', "the oven", "a keel"]
    alone = torch.stack([learn.predict(text)[2] for text in texts])
    torch.testing.assert_close(learn.get_preds(dl=dls.test_dl(texts))[0], alone)


@pytest.mark.parametrize(
    ("of_data", "of_learner", "name"),
    [
        ({"seq_len": 9}, {}, "seq_len"),
        ({"drop_last": False}, {}, "drop_last"),
        ({"before_batch": fa.pad_input}, {}, "padding"),
        ({}, {"seq_len": 9}, "bptt"),
        ({}, {"max_len": 9}, "max_len"),
        ({}, {"y_range": (0, 2)}, "layers"),
        ({}, {"wd_bn_bias": True}, "wd_bn_bias"),
        ({}, {"train_bn": False}, "train_bn"),
        ({}, {"config": fa.awd_lstm_clas_config | TINY | {"pad_token": 0}}, "pad_token"),
    ],
)
def test_another_setting_is_another_fit(of_data, of_learner, name):
    with pytest.raises(Crash):
        classifier(D.from_df(frame(20), bs=6, seed=0)).fit(2, cbs=[SaveCheckpoint("run", every=1), CrashAt(2)])
    options = {"config": fa.awd_lstm_clas_config | TINY, "pretrained": False, **of_learner}
    learn = fa.text_classifier_learner(D.from_df(frame(20), bs=6, seed=0, **of_data), fa.AWD_LSTM, **options)
    with pytest.raises(CheckpointError, match=f"differs.*{name}"):
        learn.fit(2, cbs=SaveCheckpoint("run"))


@pytest.mark.parametrize("source", ["run", "export.pkl"])
def test_a_classifiers_outputs_are_matched_by_label(source):
    (learn := classifier(D.from_df(frame(40), bs=4))).fit(1, cbs=SaveCheckpoint("run"))
    learn.export()
    assert (
        Checkpoint.open(source).labels == Checkpoint.open(Checkpoint.open(source).to_bytes()).labels == ["even", "odd"]
    )
    other = D.from_df(frame(40), bs=4, y_block=fa.CategoryBlock(["odd", "even"], sort=False))
    probabilities = classifier(other, cbs=LazyCheckpoint(source)).predict("The cat")[2]
    torch.testing.assert_close(probabilities.flip(0), learn.predict("The cat")[2])
    with pytest.raises(CheckpointError, match="labels even, odd there and even, zero here"):
        classifier(D.from_df(frame(40).replace("odd", "zero"), bs=4), cbs=LazyCheckpoint(source))


def labelled(dls):
    "Each text's labels, in the file's order."
    pairs = {i: ds.decode(ds[j])[1] for ds in (dls.train_ds, dls.valid_ds) for j, i in enumerate(ds.items.index)}
    return [list(o) if isinstance(o, fa.L) else o for _, o in sorted(pairs.items())]


def test_labels_are_as_they_are_written():
    D = SimpleNamespace(
        **{name: partial(getattr(FastTextDataLoaders, name), valid_pct=0) for name in ("from_csv", "from_df")}
    )
    dls = D.from_csv(FAULTS / "onehot_columns.csv", label_col=["boat", "cake", "tree"], bs=2)
    assert labelled(dls)[:3] == [["boat"], ["cake"], ["tree"]]
    dls = D.from_df(pd.read_json(FAULTS / "list_labels.jsonl", lines=True), bs=2)
    assert labelled(dls)[:2] == [["boat"], ["cake", "hot"]]
    dls = D.from_csv(FAULTS / "label_none.csv", label_delim=";", bs=2)
    assert labelled(dls)[:4] == [["None"], ["Mild"], ["Mild", "None"], ["NA"]]
    dls = D.from_csv(FAULTS / "bars_no_header.csv", header=None, label_delim="|", bs=2)
    assert labelled(dls)[0] == ["boat", "cake", "tree"]
    Path("labels.csv").write_text("text,label,n\n" + "a cat,1.1,3\na dog,1.10,4\n" * 10)
    assert labelled(D.from_csv(".", bs=2))[:2] == ["1.1", "1.10"]
    for dls in (
        D.from_csv(".", label_col="n", label_delim=" "),
        D.from_df(pd.read_csv("labels.csv"), label_col="n", label_delim=" "),
    ):
        assert labelled(dls)[:2] == [["3"], ["4"]]


def test_many_possible_labels_take_memory_only_where_they_occur():
    df = frame(300).assign(label=[f"{i} {i + 1}" for i in range(300)])
    dls = D.from_df(df, label_delim=" ", y_block=fa.MultiCategoryBlock(vocab=list(map(str, range(10_000)))), bs=4)
    assert len(pickle.dumps(dls.train._texts.labels)) < 20_000
    assert dls.one_batch()[1].sum(1).tolist() == [2] * 4


def test_one_row_predicts_with_all_its_text_columns_and_a_file_is_one_text():
    dls = D.from_df(df := table(), text_col=["title", "text"], label_col="label", bs=4, min_freq=1)
    assert classifier(dls).predict(df.iloc[0], with_input=True)[0].startswith("xxbos xxfld 1 xxmaj bob 0 xxfld 2")
    for i in range(6):
        Path(f"files/{i % 2}/{i}.jsonl").mk_write('{"text": "one"}\n{"text": "two"}')
    block = fa.DataBlock(
        (FastTextBlock.from_folder("files"), fa.CategoryBlock), get_items=fa.get_files, get_y=fa.parent_label
    )
    assert [len(x) for x, _ in block.dataloaders("files", bs=1).train] == [1] * 5


def test_errors_name_the_cause_and_their_advice_works():
    options = {"label_col": "tags", "label_delim": " ", "valid_col": "is_valid", "bs": 2}
    with pytest.raises(ValueError, match=r"'kite' of row 4.*MultiCategoryBlock\(vocab"):
        D.from_csv(FAULTS / "rare_tag.csv", **options)
    dls = D.from_csv(FAULTS / "rare_tag.csv", y_block=fa.MultiCategoryBlock(vocab=["boat", "cake", "kite"]), **options)
    assert labelled(dls)[4] == ["boat", "kite"]
    with pytest.raises(ValueError, match="none of the 2 items for training"):
        D.from_csv(FAULTS / "all_valid.csv", valid_col="is_valid")
    with pytest.raises(SourceError, match=r"end in .txt.*get_items=get_files"):
        D.from_folder(path := FAULTS / "no_endings", valid_pct=0.25)
    block = fa.DataBlock(
        (FastTextBlock.from_folder(path), fa.CategoryBlock), get_items=fa.get_files, get_y=fa.parent_label
    )
    assert len(block.dataloaders(path, bs=2).train_ds) == 4
    assert D.from_csv(FAULTS / "fasttext.txt", valid_pct=0, bs=1).vocab[1] == ["boat", "cake", "old"]
    with pytest.raises(SourceError, match="Choose with label_col="):
        D.from_df(frame(), label_col="stars")
    with pytest.raises(ValueError, match="is_lm=True"):
        lm(D.from_df(frame(), bs=4), cbs=FastStep()).fit(1)
    for kind in D, FastLMDataLoaders:
        with pytest.raises(SourceError, match=r'holds labels or ids.*text_col="text"'):
            kind.from_csv(FAULTS / "label_first.csv", is_lm=True, bs=2)


def test_small_work_and_a_loaded_export_never_wait_for_numba():
    script = """
        import sys
        from learners import *
        from fastai_lmfast import FastTextDataLoaders
        for make in lm, classifier:
            (learn := make(FastTextDataLoaders.from_df(frame(20), is_lm=make is lm, bs=2))).fit(1)
        learn.export()
        fa.load_learner("export.pkl").predict("The cat")
        print("numba" in sys.modules)
    """
    assert run(script).endswith("False\n")


def test_a_fraction_of_an_oversampled_set_is_oversampled():
    dls, seen = D.from_df(frame(), bs=4), []
    positives = [i for i, (_, y) in enumerate(dls.train_ds) if y == 1]
    dls.train.get_idxs, dls.train.n = lambda: positives * 2, 2 * len(positives)
    classifier(dls).fit(1, cbs=[DataFraction(0.5), fa.Callback(before_backward=lambda cb: seen.extend(cb.y.tolist()))])
    assert set(seen) == {1}
    assert len(positives) / 2 < len(seen) < len(positives) * 1.5


def test_indices_and_empty_texts():
    df = frame(12).assign(text=lambda df: df.text.mask(df.index == 1, ""), held=[False] * 10 + [True] * 2)
    dls = D.from_df(df, valid_col="held", bs=2, get_idxs=lambda: [0, 2, 4, 6], val_get_idxs=lambda: [0, 1])
    assert {y for _, batch in dls.train for y in batch.tolist()} == {0}


@pytest.mark.parametrize(
    ("options", "change", "name"),
    [
        ({"dl_type": fa.SortedDL}, {"even": "odd", "odd": "even"}, "labels"),
        ({"before_batch": fa.pad_input}, {"even": "odd", "odd": "even"}, "data"),
        ({}, {"odd": "uneven"}, "labels"),
    ],
)
def test_other_labels_make_another_fit(options, change, name, capsys):
    def fit(df):
        classifier(D.from_df(df, bs=6, seed=0, **options)).fit(1, cbs=SaveCheckpoint("run", reuse=True))
        return capsys.readouterr().out

    fit(frame(20))
    assert "skipping" in fit(frame(20))
    assert re.search(f"({name}|labels).*superseded", fit(frame(20).replace(change)), re.S)


def test_a_row_of_the_loaders_own_items_is_not_joined_twice():
    dls = D.from_df(table(), text_col=["title", "text"], label_col="label", bs=4, min_freq=1)
    assert classifier(dls).predict(dls.valid.items.iloc[0], with_input=True)[0].count("xxfld") == 2


def test_a_bare_tokenizer_counts_the_training_texts_and_keys_may_be_tuples():
    def loaders(kind):
        blocks = kind(fa.Tokenizer(fa.BaseTokenizer()), min_freq=1), fa.CategoryBlock
        getters, items = [fa.ItemGetter(0), fa.ItemGetter(1)], [("x y", "a"), ("x y z", "b"), ("y", "b"), ("no", "a")]
        block = fa.DataBlock(blocks, getters=getters, splitter=fa.IndexSplitter([3]))
        return block.dataloaders(items, bs=1, shuffle=False, sort_func=lambda o: (int(o[1]), len(o[0])))

    ours = loaders(FastTextBlock)
    assert "no" not in ours.vocab[0]
    assert ours.vocab[0] == fa.make_vocab(
        fa.Counter(["xxbos", "x", "y", "xxbos", "x", "y", "z", "xxbos", "y"]), min_freq=1
    )
    assert [x.shape[1] for x, _ in ours.train] == [4, 2, 3]
    assert len(classifier(ours).predict("x y")[2]) == 2


def test_a_stock_block_gets_whole_batches_and_a_random_getter_of_tokens_draws_again(capsys):
    blocks = fa.TextBlock.from_df("text"), fa.CategoryBlock
    D.from_dblock(
        fa.DataBlock(blocks, get_x=fa.ColReader("text"), get_y=fa.ColReader("label")), frame(), bs=4
    ).one_batch()
    assert NOTICE not in capsys.readouterr().out
    block = fa.DataBlock(FastTextBlock.from_df("text", is_lm=True), get_x=lambda row: random.sample(list(row.text), 2))
    dls = block.dataloaders(frame(), bs=2, shuffle=False)
    assert lists(dls.train) != lists(dls.train)


def with_seed(row):
    return row[0], row[1] * 0 + get_settings().seed


def test_stock_workers_make_a_classifiers_batches_with_the_drivers_settings(start_method):
    with use_settings(seed=7):
        dls = FastTextDataLoaders.from_df(frame(20), bs=2, num_workers=1)
        dl = dls.valid.new(after_item=fa.ItemTransform(with_seed))
    assert [y.tolist() for _, y in dl] == [[7, 7], [7, 7]]
