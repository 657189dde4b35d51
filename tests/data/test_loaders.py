import pickle
from multiprocessing.reduction import ForkingPickler
from pathlib import Path

import fastai.text.all as fa
import pandas as pd
import pytest
import torch
from helpers import counting_store, lists, random_store, remove, run, sentences
from learners import classifier, frame, lm, weights

from fastai_lmfast import FastLMDataLoader, FastLMDataLoaders, SourceError, get_settings

SHAPE = {"bs": 4, "seq_len": 10}


def assert_same(ours, stock):
    assert type(ours.vocab) is list
    assert ours.vocab == stock.vocab
    assert lists(ours.valid) == lists(stock.valid)
    assert lists(ours.train.new(shuffle=False)) == lists(stock.train.new(shuffle=False))


def with_columns():
    df = frame()
    return df.assign(title=df.label.str.upper(), is_valid=df.index % 5 == 0)


@pytest.mark.parametrize(
    "options",
    [
        {"seed": 3},
        {"seed": 3, "backwards": True, "val_bs": 3, "valid_pct": 0.4},
        {"seed": 3, "text_col": ["title", "text"]},
        {"valid_col": "is_valid", "text_vocab": ["xxunk", "cat", "the"]},
        {"seed": 3, "tok_tfm": fa.BaseTokenizer(), "label_col": "label"},
    ],
)
def test_from_df_from_csv_and_from_dls_are_fastais(options):
    with_columns().to_csv("labels.csv", index=False)
    stock = fa.TextDataLoaders.from_df(with_columns(), is_lm=True, **SHAPE, **options)
    assert_same(FastLMDataLoaders.from_df(with_columns(), is_lm=True, **SHAPE, **options), stock)
    assert_same(FastLMDataLoaders.from_csv(".", **SHAPE, **options), stock)
    converted = FastLMDataLoaders.from_dls(stock)
    assert_same(converted, stock)
    assert converted.test_dl(["The cat sat"]).items[0].tolist() == stock.test_dl(["The cat sat"]).items[0].tolist()


def test_from_csv_without_a_header():
    frame().to_csv("t.dat", index=False, header=False, sep=";")
    options = {"header": None, "delimiter": ";", "seed": 1, "is_lm": True, **SHAPE}
    assert_same(*(kind.from_csv(".", "t.dat", **options) for kind in (FastLMDataLoaders, fa.TextDataLoaders)))


def test_empty_rows_do_not_shift_valid_col():
    df = frame(40).assign(is_valid=lambda df: df.index >= 30)
    df.loc[[3, 31], "text"] = None
    with pytest.warns(UserWarning, match="2 empty"):
        dls = FastLMDataLoaders.from_df(df, valid_col="is_valid", min_freq=1, **SHAPE)
    assert (len(dls.train_ds), len(dls.valid_ds)) == (29, 9)
    assert dls.valid_ds.decode(dls.valid_ds[0])[0].endswith("30 .")


def make_folder():
    for i, text in enumerate(sentences(40)):
        path = Path("texts", "valid" if i % 4 == 0 else "train", "any", f"{i:02}.txt")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    return sorted(Path("texts").rglob("*.txt"))


@pytest.mark.parametrize("options", [{}, {"valid_pct": 0.3, "seed": 2}, {"splitter": fa.IndexSplitter([5, 1, 30, 7])}])
def test_from_folder_is_fastais(options):
    make_folder()
    files = fa.get_text_files("texts", folders=None if options else ["train", "valid"])
    ours = FastLMDataLoaders.from_folder("texts", **SHAPE, **options)
    splitter = options.get("splitter") or (fa.RandomSplitter(0.3, 2) if options else fa.GrandparentSplitter())
    block = fa.TextBlock.from_folder("texts", vocab=ours.vocab, is_lm=True)
    assert_same(ours, fa.DataBlock(block, splitter=splitter).dataloaders(files, **SHAPE))
    assert set(ours.vocab) == set(fa.TextDataLoaders.from_folder("texts", is_lm=True, **SHAPE).vocab)
    assert ours.path == Path("texts")


def test_wrong_arguments_fail_before_anything_is_built():
    make_folder()
    for options, error, message in [
        ({"batchsize": 3}, TypeError, "batchsize"),
        ({"is_lm": False}, ValueError, "is_lm=False"),
        ({"after_item": print}, TypeError, "collate_fn"),
        ({"valid_pct": 20}, ValueError, "20"),
        ({"bs": 0}, ValueError, "bs"),
        ({"valid": "test"}, SourceError, "valid_pct"),
    ]:
        with pytest.raises(error, match=message):
            FastLMDataLoaders.from_folder("texts", **options)
    assert not get_settings().cache_dir.exists()
    with pytest.raises(ValueError, match="different vocabularies"):
        FastLMDataLoaders.from_store(random_store(), counting_store([500]))


def test_bare_ids_get_a_vocabulary_for_both_sets():
    dls = FastLMDataLoaders.from_store(counting_store([50]), counting_store([70]), **SHAPE)
    assert len(dls.vocab) == len(pickle.loads(pickle.dumps(dls)).vocab) == 70


@pytest.fixture
def dls():
    return FastLMDataLoaders.from_df(frame(), **SHAPE)


def test_the_learners_whole_round(dls, monkeypatch, capsys):
    shown = []
    monkeypatch.setattr("IPython.display.display", lambda html, **_: shown.append(html.data))
    learn = lm(dls, metrics=[fa.accuracy, fa.Perplexity()])
    dls.show_batch(max_n=2)
    assert dls.preprocessor.decode(dls.one_batch()[0][1]) in "".join([*shown, capsys.readouterr().out])
    assert len(set(dls.show_batch(unique=True, show=False)[2])) == 1
    assert "Total params" in learn.summary()
    assert learn.lr_find(num_it=40).valley > 0
    before = learn.validate()[0]
    learn.fit_one_cycle(2, 2e-2)
    assert learn.validate()[0] == learn.recorder.values[-1][0] < before
    learn.show_results(max_n=2)
    assert "<th>pred</th>" in shown[-1]
    assert learn.predict("The cat", 3).startswith("The cat")
    learn.save("m")
    assert weights(lm(dls, seed=1).load("m")) == weights(learn)
    learn.save_encoder("e")
    labelled = fa.TextDataLoaders.from_df(frame(), text_vocab=dls.vocab, bs=8, num_workers=0)
    second = classifier(labelled).load_encoder("e")
    assert weights(second.model[0].module) == weights(learn.model[0])


def test_get_preds(dls):
    inputs, preds, targets, losses = lm(dls).get_preds(with_input=True, with_loss=True)
    xs, ys = (torch.cat(tensors, 1).tolist() for tensors in zip(*dls.valid))
    assert (inputs.tolist(), targets.tolist()) == (xs, ys)
    assert preds.shape == (*targets.shape, len(dls.vocab))
    assert len(losses) == 4 * len(dls.valid)
    assert lm(dls).get_preds(dl=dls.test_dl(["The cat sat on the mat"], bs=1))[1].shape == (1, 7)
    assert lm(dls).get_preds(ds_idx=0)[1].shape[0] == 4


def test_a_test_loader_on_a_frame(dls):
    texts = sentences(5)
    table, expected = pd.DataFrame({"label": "x", "body": texts}), lists(dls.test_dl(texts))
    with pytest.raises(SourceError, match="text_col="):
        dls.test_dl(table)
    assert lists(dls.test_dl(table, text_col="body")) == expected
    assert lists(dls.test_dl(table.rename(columns={"body": "text"}))) == expected


def test_looking_changes_nothing(dls):
    expected, batches = lists(dls.train.new()), iter(dls.train)
    seen = [next(batches)]
    dls.one_batch(), dls.show_batch(show=False), lm(dls).summary()
    assert (lists([*seen, *batches]), dls.train.epoch) == (expected, 0)
    assert lists(dls.train) != expected


class PlusOne(fa.Transform):
    split_idx = 0

    def encodes(self, x: fa.LMTensorText):
        return x + 1


def test_after_batch_and_new():
    store = random_store()
    plain, changed = (FastLMDataLoaders.from_store(store, after_batch=t, **SHAPE) for t in (None, PlusOne()))
    assert lists(changed.train) == lists((x + 1, y) for x, y in plain.train)
    assert lists(changed.valid) == lists(plain.valid)
    other = FastLMDataLoader(store, 4, 10, shuffle=True, backwards=True, seed=9).new(bs=2, seq_len=7)
    assert lists(other) == lists(FastLMDataLoader(store, 2, 7, shuffle=True, backwards=True, seed=9))
    plain.train.bs = 2
    assert plain.one_batch()[0].shape == (2, 10)


def test_a_fit_without_validation_data():
    learn = lm(FastLMDataLoaders.from_store(random_store(20), valid_pct=0, **SHAPE))
    with pytest.warns(UserWarning, match="generator is empty"):
        learn.fit(1)
    assert learn.recorder.values[0][1] is None


def test_an_export_predicts_without_the_store_and_holds_no_trace_of_it():
    df = frame()
    df.loc[0, "text"] += " secretword"
    learn = lm(FastLMDataLoaders.from_df(df, rules=[lambda t: t.replace("kitten", "cat"), fa.lowercase], **SHAPE))
    learn.fit(1)
    learn.export()
    fa.set_seed(1)
    expected = learn.predict("the kitten", 5, no_bar=True)
    assert expected.startswith("the cat")
    exported = Path("export.pkl").read_bytes()
    assert not [word for word in (b"secretword", bytes(get_settings().cache_dir), b"Settings") if word in exported]
    remove(get_settings().cache_dir)
    script = """
        from fastai.text.all import load_learner, set_seed
        learn = load_learner("export.pkl")
        learn.export("again.pkl")
        set_seed(1)
        print(learn.predict("the kitten", 5, no_bar=True))
    """
    assert run(script).strip() == expected


def test_pretrained_weights_load(dls):
    first = lm(dls)
    first.save("wt", with_opt=False)
    fa.save_pickle("models/wt.pkl", dls.vocab)
    assert weights(lm(dls, seed=1, pretrained_fnames=["wt", "wt"]).model[0].rnns) == weights(first.model[0].rnns)


def test_a_training_loader_goes_to_a_worker_without_its_tokens():
    dls = FastLMDataLoaders.from_store(counting_store([2] * 30_000), **SHAPE)
    dls.vocab, dls.one_batch()
    assert len(pickled := ForkingPickler.dumps(dls.train)) < 4000
    assert lists(pickle.loads(pickled)) == lists(dls.train)


def test_a_sample_and_a_batch_that_is_a_dict_show_as_text(dls, capsys):
    fa.show_at(dls.train_ds, 0)
    assert capsys.readouterr().out.startswith("xxbos ")
    as_dict = dls.train.new(collate_fn=lambda batch: {"input_ids": batch[0], "labels": batch[1]})
    assert as_dict.show_batch(show=False)[2] == dls.show_batch(show=False)[2]
