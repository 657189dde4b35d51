"""FastClasDataBunch beside fastai 1's own, and fastai 1's tokens."""

import json
import shutil
from functools import partial
from pathlib import Path

import fastai.text as fa
import numpy as np
import pandas as pd
import pytest
from helpers import GOLDEN, TESTS, lists, sentences
from hypothesis import given, settings
from hypothesis import strategies as st
from tables import assert_no_text_on_both_sides, expected_rows, tables

from fastai_lmfast.text.fastai1_rules import RULES
from fastai_lmfast.text.fastai1_spec import Fastai1Spec, fastai1_spec
from fastai_lmfast.v1 import DataFraction, FastClasDataBunch, FastLMDataBunch

BOTH, TOKENIZER = (FastClasDataBunch, fa.TextClasDataBunch), fa.Tokenizer(n_cpus=1)
CONFIG = fa.awd_lstm_clas_config | {"emb_sz": 8, "n_hid": 12, "n_layers": 2}
PIECES = [
    "cat",
    "The",
    "BIG",
    " ",
    " ",
    "  ",
    "\n",
    "\t",
    "\xa0",
    "it's",
    "!",
    "!!!!",
    "go go go go ",
    "/",
    "#39;",
    "\\",
]
PIECES += ["<br />", "&lt;", ":)", "É", "5km", "xxup"]
texts = st.lists(st.sampled_from(PIECES), max_size=8).map("".join)


def seen(data):
    np.random.seed(1)
    loaders = data.train_dl, data.valid_dl, data.fix_dl, data.test_dl
    return data.vocab.itos, getattr(data, "classes", None), [dl and lists(dl) for dl in loaders]


LABELS = {
    "one": (lambda i: {"label": "abc"[i % 3]}, {"label_cols": "label"}),
    "numbers": (lambda i: {"label": i / 4}, {"label_cols": "label"}),
    "delimited": (lambda i: {"label": ["a b", "b", "c a"][i % 3]}, {"label_cols": "label", "label_delim": " "}),
    "one-hot": (lambda i: {"a": i % 2, "b": i // 2 % 2}, {"label_cols": ["a", "b"]}),
}
OPTIONS = {name: st.booleans() for name in ("mark_fields", "include_eos", "backwards", "pad_first")}
OPTIONS |= {
    "min_freq": st.integers(1, 3),
    "bs": st.integers(1, 3),
    "text_cols": st.sampled_from(["text", ["text", "more"]]),
}


@settings(max_examples=16)
@given(st.lists(texts, min_size=12, max_size=20), st.sampled_from(list(LABELS)), st.fixed_dictionaries(OPTIONS))
def test_the_vocabulary_the_classes_and_the_batches_are_stocks(cells, kind, options):
    label_of, label_options = LABELS[kind]
    df = pd.DataFrame([{"text": text, "more": cells[-i], **label_of(i)} for i, text in enumerate(cells)])
    arguments = ".", df[:6], df[6:], df[3:9], TOKENIZER
    ours, stock = (seen(bunch.from_df(*arguments, **label_options, **options)) for bunch in BOTH)
    assert ours == stock


def test_the_cached_words_and_the_ported_rules_give_fastai_1s_tokens():
    rng = np.random.default_rng(0)
    hard = json.loads((TESTS / "hard_texts.json").read_text())
    cases = [*hard, *("".join(rng.choice(PIECES, n % 9)) for n in range(2000))]
    for has_bos in True, False:
        spec = fastai1_spec(None, None, "en")
        spec.spec["bos"] = has_bos
        batch = spec.engine(is_small=has_bos)(cases)
        expected = TOKENIZER.process_all(["xxbos " * has_bos + text for text in cases])
        tokens = np.array(batch.tokens, object)[batch.numbers]
        assert [part.tolist() for part in np.split(tokens, batch.lengths.cumsum()[:-1])] == expected
    for rule in TOKENIZER.pre_rules:
        assert list(map(RULES[rule.__name__], cases)) == list(map(rule, cases))
    for rule in TOKENIZER.post_rules:
        assert [RULES[rule.__name__](text.split(" ")) for text in cases] == [rule(text.split(" ")) for text in cases]


def write_folders():
    for i, text in enumerate(sentences(60)):
        (file := Path("train" if i < 45 else "valid", "ab"[i % 2], f"{i}.txt")).parent.mkdir(
            parents=True, exist_ok=True
        )
        file.write_text(text)


def test_every_factory_gives_stocks_bunch():
    write_folders()
    pd.DataFrame({"label": [i % 3 for i in range(60)], "text": sentences(60)}).to_csv("t.csv", index=False)
    tokens, labels = np.array([text.split() for text in sentences(20)], object), [0, 1] * 10
    vocab = fa.Vocab.create(tokens, 99, 1)
    ids = np.array([vocab.numericalize(text) for text in tokens], object)
    for factory, arguments in {
        "from_folder": {"test": "valid", "tokenizer": TOKENIZER},
        "from_csv": {"csv_name": "t.csv", "test": "t.csv", "tokenizer": TOKENIZER},
        "from_tokens": {"trn_tok": tokens, "trn_lbls": labels, "val_tok": tokens, "val_lbls": labels},
        "from_ids": {
            "vocab": vocab,
            "train_ids": ids,
            "valid_ids": ids,
            "train_lbls": labels,
            "valid_lbls": labels,
            "classes": [0, 1],
        },
    }.items():
        ours, stock = (np.random.seed(0) or getattr(bunch, factory)(".", bs=4, **arguments) for bunch in BOTH)
        assert (type(ours), seen(ours)) == (FastClasDataBunch, seen(stock))
        assert seen(FastClasDataBunch.from_databunch(stock)) == seen(stock)
        ours.save()
        assert seen(fa.load_data(".", bs=4)) == seen(stock)


def test_the_whole_second_stage_reuses_the_language_models_tokens(monkeypatch, capsys):
    write_folders()
    data_lm = FastLMDataBunch.from_folder(".", bs=4, bptt=10)
    fa.language_model_learner(
        data_lm, fa.AWD_LSTM, fa.awd_lstm_lm_config | {"emb_sz": 8, "n_hid": 12, "n_layers": 2}, pretrained=False
    ).save_encoder("encoder")
    with monkeypatch.context() as patch:
        patch.setattr(Fastai1Spec, "with_marks", lambda spec, text: pytest.fail(f"{text!r} was tokenised again"))
        data = FastClasDataBunch.from_folder(".", vocab=data_lm.vocab, bs=4)
    learn = fa.text_classifier_learner(data, fa.AWD_LSTM, config=CONFIG, pretrained=False).load_encoder("encoder")
    learn.fit_one_cycle(1, callbacks=[DataFraction(learn, 0.5)])
    assert 3 <= len(learn.recorder.losses) < len(data.train_dl) - 3
    assert learn.get_preds()[1].tolist() == list(data.valid_ds.y.items)
    interpretation = fa.TextClassificationInterpretation.from_learner(learn)
    assert interpretation.confusion_matrix().sum() == 15
    for show in data.show_batch, learn.show_results, partial(interpretation.show_top_losses, 2):
        show()
    assert capsys.readouterr().out.count("HTML") == 3
    data.add_test(["the cat sat", "a dog"])
    assert len(learn.get_preds(fa.DatasetType.Test)[0]) == 2
    learn.export()
    assert b"fastai_lmfast" not in Path("export.pkl").read_bytes()
    assert fa.load_learner(".").predict("the cat sat")[2].equal(learn.predict("the cat sat")[2])


def test_the_saved_bunch_of_0_5():
    shutil.copytree(GOLDEN / "0.5/cache", "cache")
    bunch = fa.load_data(GOLDEN / "0.5", "bunch-fastai1.pkl", bs=2)
    expected = json.loads((GOLDEN / "0.5/expected-fastai1.json").read_text())
    assert {"valid": lists(bunch.valid_dl), "classes": bunch.classes} == expected


@settings(max_examples=8)
@given(tables())
def test_a_table_has_the_labels_and_the_sound_split_that_it_has_under_fastai_2(df):
    df.to_csv("t.csv", index=False)
    vocab = fa.Vocab([*fa.defaults.text_spec_tok, "text", "number", *map(str, range(40))])
    options = {"text_cols": "text", "label_cols": "label", "bs": 2, "vocab": vocab}
    by_file = FastClasDataBunch.from_csv(".", "t.csv", valid_pct=0.3, seed=0, **options)
    by_frame = FastClasDataBunch.from_df(".", df[:30], df[30:], **options)
    for data in by_frame, by_file:
        train, valid = (
            [(str(x).removeprefix("xxbos "), y.obj) for x, y in zip(ds.x, ds.y)]
            for ds in (data.train_ds, data.valid_ds)
        )
        assert sorted(label for _, label in train + valid) == sorted(label for _, label in expected_rows(df))
    assert_no_text_on_both_sides(train, valid)
