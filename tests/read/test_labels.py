"""One table gives the same texts and labels by every entrance, however it was saved."""

import csv
import json
import tempfile
from pathlib import Path

import fastai.text.all as fa
import numpy as np
import pandas as pd
import pytest
from helpers import FILES
from hypothesis import given, settings
from hypothesis import strategies as st

from fastai_lmfast import FastLMDataLoaders, SourceError, build_store, read_articles
from fastai_lmfast import FastTextDataLoaders as D
from fastai_lmfast.classifying.labelled_rows import LabelledRows
from fastai_lmfast.cli.main import main
from fastai_lmfast.read.reading import Reading

SPLIT = {"tok_tfm": fa.BaseTokenizer(), "bs": 1, "min_freq": 1, "valid_pct": 0}


def by_from_csv(file, columns="label", **options):
    "Each text with its labels as strings, and the classes."
    dls = D.from_csv(".", file, label_col=columns, **(SPLIT | {"text_col": "text"} | options))
    rows, classes = dls.train.items.sort_index(), list(dls.vocab[1])
    decoded = [fa.L(dls.train_ds.tls[1].decode(dls.train_ds.tls[1].tfms(row))) for _, row in rows.iterrows()]
    return [(text, sorted(map(str, labels))) for text, labels in zip(rows.text, decoded)], classes


def by_the_command(file, columns="label"):
    frame = LabelledRows.read(file, Reading.of({}), columns).frame
    return [(text, sorted(map(str, labels))) for text, labels in zip(frame.text, frame.labels)]


def trained_classes(file, column):
    sizes = "--emb-sz 4 --n-hid 4 --n-layers 1 --epochs 1 --classifier-epochs 1 --bs 2 --valid-pct 0.25 --out run"
    assert main(["train", str(FILES / file), "--label-col", column, *sizes.split()]) == 0
    assert main(["predict", "run", str(FILES / file), "--out", "said.jsonl"]) == 0
    return [name[2:] for name in json.loads(Path("said.jsonl").read_text().splitlines()[0]) if name.startswith("p_")]


texts = st.lists(
    st.sampled_from(["Zoë", "café", "sail,", "a;b", '"so"', "NA", "007", "x\ny", "|", "£5"]), min_size=3, max_size=5
)


tables = st.lists(
    st.tuples(texts.map(" ".join), st.sampled_from(["boat", "None", "007", "thé"])), min_size=2, max_size=6
)


@settings(max_examples=30)
@given(
    tables, st.sampled_from([",", ";", "\t", "|", "tsv", "json", "jsonl", "parquet"]),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "cp1252"]), st.sampled_from(["", ".gz"]),
)  # fmt: skip
def test_every_format_separator_and_encoding_reads_alike_by_every_entrance(table, form, encoding, packed):
    df = pd.DataFrame(table, columns=["text", "label"])
    file = Path(tempfile.mkdtemp(dir=".")) / f"t.{form if form.isalpha() else 'csv'}"
    if form == "parquet":
        df.to_parquet(file)
    elif form.startswith("json"):
        file.write_text(df.to_json(orient="records", lines=form == "jsonl", force_ascii=False), encoding)
    else:
        quoting = csv.QUOTE_ALL if form == "tsv" else csv.QUOTE_MINIMAL
        df.to_csv(
            file := Path(f"{file}{packed}"),
            sep="\t" if form == "tsv" else form,
            encoding=encoding,
            index=False,
            quoting=quoting,
        )
    expected = [(text, [label]) for text, label in table]
    assert list(read_articles(file)) == list(df.text)
    assert by_from_csv(file)[0] == by_the_command(file) == expected
    store = FastLMDataLoaders.from_csv(".", file, text_col="text", **SPLIT).train.store
    assert sorted(store.article_keys) == sorted(build_store(df, tok=fa.BaseTokenizer()).article_keys)


@pytest.mark.parametrize("file", sorted(path.name for path in FILES.glob("*_*.txt") if "labels" not in path.name))
def test_other_encodings(file):
    encoding = file.removesuffix(".txt").partition("_")[2].replace("koi8r", "koi8-r")
    assert list(read_articles(FILES / file)) == [(FILES / file).read_text(encoding)]


def test_an_encoding_that_cannot_be_told_is_not_guessed():
    text = (FILES / "russian_koi8r.txt").read_text("koi8-r")
    for encoding in "cp866", "iso8859-5":
        Path("t.txt").write_bytes(text.encode(encoding))
        with pytest.raises(SourceError, match="encoding="):
            list(read_articles("t.txt"))


@pytest.mark.parametrize(
    ("file", "columns", "classes", "first"),
    [
        ("yes_no.csv", ["boat", "food"], ["boat", "food"], ["boat"]),
        ("spelt_lists.csv", "tags", ["boat", "food", "torn"], ["boat", "torn"]),
        ("spelt_ids.csv", "tags", [0, 1, 2], ["0", "2"]),
        ("zero_one_lists.jsonl", "labels", [0, 1, 2], ["0", "2"]),
        ("spellings.csv", "label", ["food", "sail boat"], ["sail boat"]),
        ("header_twice.csv", "label", ["boat", "food"], ["boat"]),
        ("zeros.csv", "label", ["007", "012"], ["007"]),
        ("half_emoji.jsonl", "label", ["boat", "food"], ["boat"]),
    ],
)
def test_labels_as_people_save_them(file, columns, classes, first):
    rows, found = by_from_csv(FILES / file, columns)
    assert (found, len(rows), rows[0][1]) == (classes, 8, first)
    assert rows == by_the_command(FILES / file, columns)


def test_marks_make_a_class():
    Path("t.csv").write_text("text,label\n" + "".join(f"a b c,{label}\n" for label in ["C", "C+", "C#", "c "]))
    assert by_from_csv("t.csv")[1] == ["C", "C#", "C+"]


@pytest.mark.parametrize(
    ("file", "column", "classes"),
    [("id_lists.jsonl", "labels", ["0", "2", "10"]), ("numbers.csv", "label", ["-1", "2", "10"])],
)
def test_the_command_puts_numbers_in_their_order(file, column, classes):
    assert trained_classes(file, column) == classes


@pytest.mark.parametrize("read", [by_from_csv, by_the_command])
@pytest.mark.parametrize(
    ("file", "columns", "message"),
    [("minus_one.csv", ["boat", "food"], "line 5 has '-1'"), ("stray_semicolon.csv", "label", "line 4 has 4 cells")],
)
def test_a_wrong_row_is_named(file, columns, message, read):
    with pytest.raises(SourceError, match=message):
        read(FILES / file, columns)


@pytest.mark.parametrize("kind", [D, FastLMDataLoaders])
def test_a_language_model_never_trains_on_labels_ids_or_half_a_text(kind):
    def n_texts(file, **options):
        return len(kind.from_csv(".", file, is_lm=True, **SPLIT, **options).train_ds)

    for file in "label_then_review.csv", "id_first.csv":
        with pytest.raises(SourceError, match="text_col="):
            n_texts(FILES / file)
        assert n_texts(FILES / file, text_col=[0]) == n_texts(FILES / file, text_col=1) == 8
    for file in "one_column_bar.csv", "one_column_semicolon.csv":
        with pytest.raises(SourceError, match="delimiter="):
            n_texts(FILES / file, header=None)
        assert n_texts(FILES / file, header=None, delimiter="\t") == 8
    Path("t.csv").write_text("a text;1\nanother;2\n")
    assert list(read_articles("t.csv", header=None, text_col=0)) == ["a text", "another"]


def test_sources_that_are_not_what_they_seem():
    assert len(list(read_articles(FILES / "shards"))) == 8
    with pytest.raises(SourceError, match=r"linez\.txt"):
        read_articles([str(FILES / "lines.txt"), "linez.txt"])
    with pytest.raises(SourceError, match=r"line 4 has no 'text', but has 'body'"):
        list(read_articles(FILES / "other_key.jsonl"))
    assert list(read_articles([{"id": "a", "text": "one"}, {"id": "b"}, {"text": None, "note": "c"}])) == ["one"]


def test_only_fastais_tokenizer_gets_its_marks_between_columns():
    def first(**options):
        store = build_store(FILES / "new.csv", text_col=["town", "story"], min_freq=1, **options)
        return store.preprocessor.decode(store[0])

    assert first(tok="distilbert/distilgpt2") == "north the sail and the oar<|endoftext|>"
    assert first().startswith("xxbos xxfld 1 north xxfld 2 the sail")


@pytest.mark.parametrize(
    ("file", "reading", "columns", "classes"),
    [
        ("spare_columns.csv", {"text_col": "message"}, "kind", {"ham", "spam"}),
        ("numpy_labels.csv", {}, "tags", {"women's", "shoes", "boots", "hats"}),
        (
            "aspects.csv",
            {},
            ["food", "service"],
            {f"{a}={b}" for a in ("food", "service") for b in ("good", "bad", "unsaid")},
        ),
        ("label_scores.jsonl", {}, "cats", {"boat", "cake", "tree"}),
        ("prefixed_labels.txt", {}, "label", {"boat", "cake", "tree"}),
        ("intents.json", {"field": "intents", "text_col": "patterns"}, "tag", {"boat", "cake", "tree"}),
    ],
)
def test_other_tools_files(file, reading, columns, classes):
    rows = LabelledRows.read(FILES / file, Reading.of(reading), columns)
    assert (len(rows.frame), set(rows.frame.labels.sum())) == (12 if file.startswith("numpy") else 36, classes)
    assert rows.is_multi == file.startswith(("numpy", "aspects"))
    assert list(read_articles(FILES / file, **{"text_col": "text"} | reading)) == rows.texts


@given(
    st.lists(
        st.text("ab '\"\\,é[", min_size=1, max_size=12).map(str.strip).filter(bool),
        min_size=1,
        max_size=20,
        unique_by=str.casefold,
    )
)
def test_a_list_of_labels_survives_however_pandas_spells_it(labels):
    labels = sorted({" ".join(label.split()) for label in labels})
    for cell in labels, np.array(labels), list(np.array(labels)), json.dumps(labels):
        pd.DataFrame({"text": ["a sail"], "label": [cell]}).to_csv("t.csv", index=False)
        assert by_the_command("t.csv") == [("a sail", labels)]


def test_numbered_columns_are_one_pool_of_labels():
    Path("t.csv").write_text("text,tag1,tag2\na,boat,cake\nb,cake,\n")
    assert by_the_command("t.csv", ["tag1", "tag2"]) == [("a", ["boat", "cake"]), ("b", ["cake"])]


@pytest.mark.parametrize("line", [1, 3])
def test_a_stray_delimiter_in_a_table_without_a_header_is_named(line):
    Path("t.csv").write_text("".join(f"a text{';more' * (i == line)};joy\n" for i in range(1, 7)))
    with pytest.raises(SourceError, match=f"line {line} has 3 cells"):
        list(read_articles("t.csv", header=None, text_col=0))


def test_another_script_after_much_ascii_on_one_line():
    text = "plain words of text here " * 4500 + (FILES / "greek_cp1253.txt").read_text("cp1253")
    Path("t.txt").write_bytes(text.encode("cp1253"))
    assert list(read_articles("t.txt")) == [text]


def test_a_column_may_have_any_name():
    Path("t.csv").write_text("text,self,label\na sail,1,boat\na bun,2,food\n")
    assert by_from_csv("t.csv")[1] == ["boat", "food"]
    assert by_from_csv("t.csv", "self")[1] == [1, 2]
