import csv
import gzip
import io
import json
import os
from pathlib import Path

import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fastai_lmfast import SourceError, read_articles

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

TEXTS = ["Zoë said, “no”; really", "NA", "null", "007", 'two\nlines, "quoted"', "a\tb"]


def read(name, content, **options):
    Path(name).write_bytes(content.encode() if isinstance(content, str) else content)
    return list(read_articles(name, **options))


def table(texts=TEXTS, header=("id", "text"), **options):
    out = io.StringIO()
    rows = [[i, text][-len(header) :] for i, text in enumerate(texts)]
    csv.writer(out, lineterminator="\n", **options).writerows([header, *rows])
    return out.getvalue()


FORMS = {
    "t.csv": table(),
    "semicolons.csv": table(delimiter=";"),
    "tabs.csv": table(delimiter="\t"),
    "T.TSV": table(delimiter="\t"),
    "quoted.csv": table(quoting=csv.QUOTE_ALL),
    "title.csv": "My texts, 2024\n\n" + table(delimiter=";"),
    "comma-title.csv": "My texts, 2024\n\n" + table(),
    "spaced.csv": "id, text\n" + "".join('1, "{}"\n'.format(t.replace('"', '""')) for t in TEXTS),
    "padded-title.csv": "My texts,\n,\n" + table(),
    "hint.csv": "sep=;\n" + table(delimiter=";"),
    "names.csv": table(header=("ID", " Text ")),
    "one.csv": table(header=("review",)),
    "index.csv": table(header=("", "review")),
    "blank-lines.csv": "\n" + table().replace("\n1,", "\n\n1,") + "\n\n",
    "t.jsonl": "".join(json.dumps({"id": 1, "text": t}, ensure_ascii=False) + "\n" for t in TEXTS),
    "lines.json": "\n\n".join(json.dumps({"Text": t, "more": {"a": [1]}}) for t in TEXTS),
    "t.json": json.dumps([{"body": t} for t in TEXTS], indent=2),
    "strings.json": json.dumps(TEXTS),
}
SAVED = {
    "plain": str.encode,
    "bom": lambda s: s.encode("utf-8-sig"),
    "utf-16": lambda s: s.encode("utf-16"),
    "utf-16 without a bom": lambda s: s.encode("utf-16-le"),
    "crlf": lambda s: s.replace("\n", "\r\n").encode(),
    "cr": lambda s: s.replace("\n", "\r").encode(),
    "no last newline": lambda s: s.rstrip("\n").encode(),
    "gzip": lambda s: gzip.compress(s.encode("utf-16")),
}


@pytest.mark.parametrize("saved", SAVED)
@pytest.mark.parametrize("name", FORMS)
def test_every_way_of_saving_gives_the_same_texts(name, saved):
    assert read(name + ".gz" * (saved == "gzip"), SAVED[saved](FORMS[name])) == TEXTS


cells = st.text(st.sampled_from("ab ,;\t\"'\n|é"), min_size=1, max_size=12).filter(str.strip)


@given(st.lists(cells, min_size=1, max_size=8), st.sampled_from(",;\t"), st.sampled_from([("text",), ("id", "text")]))
def test_whatever_the_csv_module_writes_is_read_back(texts, delimiter, header):
    assert read("t.csv", table(texts, header, delimiter=delimiter)) == texts


@given(st.lists(st.text(min_size=1).filter(str.strip), min_size=1, max_size=5), st.sampled_from([None, 1]))
def test_whatever_the_json_module_writes_is_read_back(texts, indent):
    assert read("t.json", json.dumps([{"text": t} for t in texts], indent=indent, ensure_ascii=False)) == texts


def test_windows_1252_is_read_with_a_warning_and_other_encodings_are_not_guessed():
    with pytest.warns(UserWarning, match="Windows-1252"):
        assert read("t.csv", table().encode("cp1252")) == TEXTS
    for content in "one\nПривет, мир".encode("cp1251"), "one\né è à".encode() + b"\xff":
        with pytest.raises(SourceError, match=r"t.txt is not utf-8: line 2.*encoding="):
            read("t.txt", content)
    assert read("t.txt", "Привет".encode("cp1251"), encoding="cp1251") == ["Привет"]


@pytest.mark.parametrize("header", ["text", "review"])
@pytest.mark.parametrize("lines", [["Good, not great", "Bad, sadly"], ["a, b, c", "plain", "x;y"], ["1,000 men", "no"]])
def test_one_column_with_bare_commas(header, lines):
    assert read("t.csv", "\n".join([header, *lines])) == lines


def test_quotation_marks_in_a_file_without_quoting_are_text():
    with pytest.warns(UserWarning, match="quotation marks of 2 rows"):
        assert read("t.tsv", 'id\ttext\n1\t"Hi," he said\n2\t"Open\n3\tA "b" c\n') == [
            '"Hi," he said',
            '"Open',
            'A "b" c',
        ]


def test_guesses_about_a_header_are_never_silent():
    with pytest.warns(UserWarning, match="as a title"):
        assert read("t.csv", "Report\nbody,id\nx,1\ny,2\n", text_col=0) == ["x", "y"]
    with pytest.warns(UserWarning, match="reads like text"):
        assert read("t.csv", "It was a dark night.\nNo header here.\n") == ["No header here."]


def test_long_cells_and_records():
    text = "word " * 600_000
    assert read("t.csv", table([text, "b"])) == [text, "b"]
    assert read("t.json", json.dumps([{"text": text, "n": 1}, {"text": "b"}])) == [text, "b"]


def test_empty_texts_get_one_warning_that_counts_them_and_names_the_first():
    frame = pd.DataFrame({"id": range(5), "text": ["a", None, float("nan"), " ", "nan"]})
    frame.to_csv("t.csv", index=False)
    frame.to_parquet("t.parquet")
    frame.to_json("t.jsonl", orient="records", lines=True)
    sources = frame, frame.convert_dtypes(), frame.text, "t.csv", "t.parquet", "t.jsonl"
    for source, place in zip(sources, ["row 1", "row 1", "item 1", "line 3", "row 2", "line 2"]):
        with pytest.warns(UserWarning, match=f"3 empty texts.*{place}") as caught:
            assert list(read_articles(source)) == ["a", "nan"]
        assert len(caught) == 1


def test_several_columns_are_joined_as_fastai_joins_them():
    from fastai.text.core import _join_texts

    frame = pd.DataFrame({"q": ["a", "b"], "n": [1, 2], "r": ["c", "d"]})
    assert list(read_articles(frame, text_col=["r", 1])) == list(_join_texts(frame[["r", "n"]], mark_fields=True))


def test_a_folder():
    files = {"b.TXT": b"b", "a/c.txt.gz": gzip.compress(b"c"), "empty.txt": b"", "x.png": b"?", "._b.txt": b"?"}
    for name, content in {**files, ".ipynb_checkpoints/b.txt": b"?"}.items():
        (path := Path("texts", name)).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)
    Path("texts/a/loop").symlink_to("..")
    with pytest.warns(UserWarning, match="1 empty text .*empty.txt"):
        assert list(read_articles("texts")) == ["c", "b"]
    assert list(read_articles(Path("texts").glob("b.*"))) == ["b"]


def test_wikitext(data):
    for name in "valid.txt", "test.txt":
        articles = list(read_articles(path := data / "wikitext-2" / name))
        assert len(articles) == 60
        assert "".join(articles) == path.read_text()


def test_auto_leaves_an_ordinary_file_whole():
    text = "= Title =\n\nOne.\n\n= Other =\n\nTwo.\n"
    assert read("t.txt", text) == [text]
    assert read("t.txt", text, articles="wikitext") == ["= Title =\n\nOne.\n\n", "= Other =\n\nTwo.\n"]


def test_half_an_emoji():
    with pytest.warns(UserWarning, match="surrogate"):
        assert read("t.jsonl", r'{"text": "cut \ud83d"}') == ["cut \ufffd"]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("t.csv", "q,a\n1,2\n", "no column 'text'. Its columns are 'q', 'a'"),
        ("t.csv", "text,TEXT ,text\n1,2,3\n", "2 columns called"),
        ("t.csv", 'id,text\n1,ok\n2,"never closed\n3,x\n', "line 3: a quotation mark is never closed"),
        ("t.csv", "id,text\n1,a, b\n", "line 2 has 3 cells"),
        ("t.csv", b"PK\x03\x04....", "Office document"),
        ("t.jsonl", '{"text": "a"}\n{"text": "b', "line 2: this is not valid JSON"),
        ("t.jsonl", '{"text": ["a"]}', "line 1 holds a list"),
        ("t.json", '[{"text": "a"},', "truncated"),
        ("t.json", '{"data": [{"text": "a"}]}', "holds a list"),
        ("t.jsonl", '{"text": "a", "x": ' + "[" * 200_000, "nested too deeply"),
        ("t.txt.gz", gzip.compress(b"abc" * 1000)[:-9], "truncated gzip"),
        ("t.parquet", b"no", "as Parquet"),
    ],
    ids=range(12),
)
def test_a_wrong_file_names_its_fault(name, content, message):
    with pytest.raises(SourceError, match=message):
        read(name, content)


def test_limits(monkeypatch):
    with pytest.raises(SourceError, match="unpacks to more than 200 times"):
        read("t.txt.gz", gzip.compress(b"a\n" * 2**22) * 40)
    for module in "decoding", "cutting":
        monkeypatch.setattr(f"fastai_lmfast.text.{module}.MAX_ARTICLE", 2**20)
    with pytest.raises(SourceError, match="line 2 is over the limit"):
        read("t.txt", "a\n" + "b" * 2**22, articles="line")
    with pytest.raises(SourceError, match='articles="paragraph"'):
        read("t.txt", "a\n" * 2**20)


def test_wrong_sources():
    Path("a.txt").write_text("a")
    os.mkfifo("pipe")
    for source, options, error, message in [
        ("Some text", {}, SourceError, "A str is a path"),
        ("pipe", {}, SourceError, "not an ordinary file"),
        (["a.txt"], {}, ValueError, r"Path\(p\).*iter\(source\)"),
        ("a.txt", {"articles": "lines"}, ValueError, "'lines'"),
        ("a.txt", {"encoding": "klingon"}, ValueError, "klingon"),
        ("a.txt", {"encoding": "rot13"}, ValueError, "rot13"),
        ("a.txt", {"text_col": "body"}, ValueError, "needs a table"),
        (["text"], {"articles": "line"}, ValueError, "cuts text files"),
        ([b"bytes"], {}, TypeError, "must be a str"),
        (7, {}, TypeError, "7"),
    ]:
        with pytest.raises(error, match=message):
            list(read_articles(source, **options))
    assert list(read_articles(iter(["a.txt"]))) == ["a.txt"]
