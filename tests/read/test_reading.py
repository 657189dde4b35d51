import bz2
import csv
import gzip
import io
import json
import lzma
import os
import tarfile
from contextlib import nullcontext
from pathlib import Path

import pandas as pd
import pytest
from helpers import TESTS, posix_only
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
    with pytest.warns(UserWarning, match="header=None") if name in ("one.csv", "index.csv") else nullcontext():
        assert read(name + ".gz" * (saved == "gzip"), SAVED[saved](FORMS[name])) == TEXTS


cells = st.text(st.sampled_from("ab ,;\t\"'\n|é"), min_size=1, max_size=12).filter(str.strip)


@given(st.lists(cells, min_size=1, max_size=8), st.sampled_from(",;\t"), st.sampled_from([("text",), ("id", "text")]))
def test_whatever_the_csv_module_writes_is_read_back(texts, delimiter, header):
    assert read("t.csv", table(texts, header, delimiter=delimiter)) == texts


@given(st.lists(st.text(min_size=1).filter(str.strip), min_size=1, max_size=5), st.sampled_from([None, 1]))
def test_whatever_the_json_module_writes_is_read_back(texts, indent):
    assert read("t.json", json.dumps([{"text": t} for t in texts], indent=indent, ensure_ascii=False)) == texts


@pytest.mark.parametrize(
    ("text", "encoding", "name"),
    [
        ("Dear Zoë,\n€5", "cp1252", "Windows-1252"),
        ("plain\n" * 400_000 + "Zoë’s café", "cp1252", "Windows-1252"),
        ("Привет, мир. Как твои дела сегодня?", "cp1251", "Windows-1251"),
        ("今天的天气很好，我们去公园散步。明天可能会下雨。", "gb18030", "gb18030"),
    ],
    ids=range(4),
)
def test_a_guessed_encoding_is_named_in_a_warning(text, encoding, name):
    with pytest.warns(UserWarning, match=f"as {name}.*encoding="):
        assert read("t.txt", text.encode(encoding)) == [text]


def test_utf8_with_a_bad_byte_is_never_garbled():
    with pytest.warns(UserWarning, match="Windows-1252"):
        assert read("t.csv", table().encode("cp1252")) == TEXTS
    for content in "one\né è à".encode() + b"\xff", b"one\n\xff" + b"x\n" * 10**6 + "é è".encode():
        with pytest.raises(SourceError, match=r't.txt is not utf-8: line 2 .*errors="replace"'):
            read("t.txt", content)
        assert read("t.txt", content, errors="replace") == [content.decode(errors="replace")]
    assert read("t.txt", "Привет".encode("cp1251"), encoding="cp1251") == ["Привет"]


@pytest.mark.parametrize("header", ["text", "review"])
@pytest.mark.parametrize("lines", [["Good, not great", "Bad, sadly"], ["a, b, c", "plain", "x;y"], ["1,000 men", "no"]])
def test_one_column_with_bare_commas(header, lines):
    with pytest.warns(UserWarning, match="header=None") if header != "text" else nullcontext():
        assert read("t.csv", "\n".join([header, *lines])) == lines


def test_quotation_marks_in_a_file_without_quoting_are_text():
    with pytest.warns(UserWarning, match="quotation marks of 2 rows"):
        assert read("t.tsv", 'id\ttext\n1\t"Hi," he said\n2\t"Open\n3\tA "b" c\n') == [
            '"Hi," he said',
            '"Open',
            'A "b" c',
        ]


def test_guesses_about_a_header_are_never_silent():
    with pytest.warns(UserWarning, match="as a title|for a header"):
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


@posix_only("links")
def test_a_folder():
    files = {"b.TXT": b"b", "a/c.txt.gz": gzip.compress(b"c"), "empty.txt": b"", "x.png": b"?", "._b.txt": b"?"}
    for name, content in {**files, ".ipynb_checkpoints/b.txt": b"?"}.items():
        (path := Path("texts", name)).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)
    Path("texts/a/loop").symlink_to("..")
    with pytest.warns(UserWarning, match="1 empty text .*empty.txt|Left out 1 file .*x.png") as caught:
        assert list(read_articles("texts")) == ["c", "b"]
    assert len(caught) == 2
    assert list(read_articles(Path("texts").glob("b.*"))) == ["b"]


def test_wikitext(data):
    for name in "valid.txt", "test.txt":
        articles = list(read_articles(path := data / "wikitext-2" / name))
        assert len(articles) == 60
        assert "".join(articles) == path.read_text("utf-8")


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
        ("t.json", '{"a": [{"text": "a"}], "b": [{"text": "b"}]}', "several lists of records: 'a', 'b'.*field="),
        ("t.txt", b"Hello world\0Second text\0", "NUL"),
        ("t.bin", bytes([9, 0, 200, 0, 77, 0] * 99), "from_token_files"),
        pytest.param("\x1b[2J.csv", "q,a\n1,2\n", r"^\\x1b\[2J.csv has no column", marks=posix_only("file names")),
        ("t.txt.xz", lzma.compress(b"abc" * 1000)[:-9], "truncated xz"),
        ("t.txt.bz2", bz2.compress(b"abc" * 1000)[:-9], "truncated bz2"),
        ("t.jsonl", '{"text": "a", "x": ' + "[" * 200_000, "nested too deeply"),
        ("t.txt.gz", gzip.compress(b"abc" * 1000)[:-9], "truncated gzip"),
        ("t.parquet", b"no", "as Parquet"),
    ],
    ids=range(17),
)
def test_a_wrong_file_names_its_fault(name, content, message):
    with pytest.raises(SourceError, match=message):
        read(name, content)


def test_limits(monkeypatch):
    with pytest.raises(SourceError, match="unpacks to more than 200 times"):
        read("t.txt.gz", gzip.compress(b"a\n" * 2**22) * 40)
    monkeypatch.setattr("fastai_lmfast.read.decoding.MAX_ARTICLE", 2**20)
    with pytest.raises(SourceError, match="line 2 is over the limit"):
        read("t.txt", "a\n" + "b" * 2**22, articles="line")
    with pytest.raises(SourceError, match='articles="paragraph"'):
        read("t.txt", "a\n" * 2**20)


def test_wrong_sources():
    Path("a.txt").write_text("a")
    for source, options, error, message in [
        ("Some text", {}, SourceError, "If that is a text, give a DataFrame"),
        (["a.txt"], {}, ValueError, r"Path\(p\).*iter\(source\)"),
        ("a.txt", {"articles": "lines"}, ValueError, "'lines'"),
        ("a.txt", {"encoding": "klingon"}, ValueError, "klingon"),
        ("a.txt", {"encoding": "rot13"}, ValueError, "rot13"),
        ("a.txt", {"text_col": ["body", "title"]}, SourceError, "no column 'body'"),
        ("a.txt", {"errors": "mend"}, ValueError, "'mend'"),
        ("a.txt", {"separator": "-", "articles": "line"}, ValueError, "give one"),
        ("*.md", {}, SourceError, "No file matches"),
        (["text"], {"articles": "line"}, ValueError, "cuts text files"),
        ([b"bytes"], {}, TypeError, "must be a str"),
        (7, {}, TypeError, "7"),
    ]:
        with pytest.raises(error, match=message):
            list(read_articles(source, **options))
    assert list(read_articles(iter(["a.txt"]))) == ["a.txt"]


TIDE = ["The tide is out.", "The boats lie in the mud."]
PAGES = [
    "Tarn Bridge is a stone bridge, built in three arches.\nIt carries a footpath.",
    "Mill Lane is a short street.",
    "Fen Chapel stands by the marsh.",
]


@pytest.mark.parametrize(
    ("name", "options", "expected", "warning"),
    [
        ("wiki_json", {}, PAGES, None),
        ("wiki_doc", {}, PAGES, None),
        ("wiki_doc/AA/wiki_00", {}, PAGES, None),
        (
            "merged_quotes.tsv",
            {},
            ['"we never went back', "it rained all week", 'and that was that"', "the end"],
            "marks",
        ),
        ("open_quote.tsv", {}, ["the lamp is lit", '"come in, she said,', "and shut the door"], "marks"),
        ("no_header_short.csv", {}, ["A Study of Late Buses", "Sorting Socks by Colour"], "header=None"),
        ("no_header_chinese.csv", {}, ["明天可能会下雨。", "他在图书馆看书。"], "header=None"),
        (
            "no_header_short.csv",
            {"header": None},
            ["Counting Garden Birds", "A Study of Late Buses", "Sorting Socks by Colour"],
            None,
        ),
        ("tabs_no_header.txt", {"header": None, "text_col": 0}, ["ok", "ok", "ad"], None),
        ("tabs_no_header_silent.txt", {"header": None, "text_col": 1}, ["0", "0", "1"], None),
        (
            "single_quotes.csv",
            {"header": None, "text_col": 1, "quotechar": "'"},
            ["Der Verein gewann; die Halle war voll.", "Es regnet, und zwar lange.", "Das Haus; der Saal; die Bühne"],
            None,
        ),
        (
            "three_char_delimiter.csv",
            {"header": None, "text_col": 0, "delimiter": "<|>"},
            ["A kettle never hurries.", "Rain finds every roof.", "Bread, then talk."],
            None,
        ),
        ("wrapped.json", {}, TIDE, None),
        ("wrapped.json", {"field": "data"}, TIDE, None),
        ("pandas_default.json", {}, TIDE, None),
        (
            "endoftext.txt",
            {"separator": "<|endoftext|>"},
            ["A fox found a hat.\n\nIt was too big.", "A hen lost a key.\n\nShe found it.", "A frog sang."],
            None,
        ),
        ("endoftext.txt", {}, [(TESTS / "faults/endoftext.txt").read_text()], "separator="),
        (
            "one_bad_byte.txt",
            {"errors": "replace", "articles": "line"},
            ["Schöne Grüße", "Die Tür ist grün", "Abgeschnitten \ufffd"],
            None,
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_files_that_people_have(name, options, expected, warning):
    with pytest.warns(UserWarning, match=warning) if warning else nullcontext():
        assert list(read_articles(TESTS / "faults" / name, **options)) == expected


def test_small_things():
    assert read("t.jsonl", '{"text": "body", "Text": "title"}') == ["body"]
    assert read("t.csv", "text\none\n\x1a") == read("t.csv", "id,text\r\n1,one\x1a") == ["one"]
    assert read("t.txt", b"Hello world\0Second text\0", separator="\0") == ["Hello world", "Second text"]
    assert read("t.tsv", 'id\ttext\n1\t"two\nlines"\n2\tb\n') == ["two\nlines", "b"]
    assert read("[a].txt", "a name like a glob") == ["a name like a glob"]


@given(st.lists(st.text("ab<\n>", min_size=1), min_size=1), st.integers(1, 5))
def test_a_marker_is_found_wherever_the_chunks_end(texts, size):
    from fastai_lmfast.read.cutting import split_at

    whole = "<a>".join(texts) + "b"
    chunks = [whole[i : i + size] for i in range(0, len(whole), size)]
    assert [piece for _, piece in split_at("<a>", chunks, "t")] == whole.split("<a>")


def test_a_folder_says_what_it_leaves_out():
    for name in "a.md", "b.md", "LICENSE.txt":
        Path(name).write_text(name)
    with pytest.warns(UserWarning, match=r"Left out 2 files .* glob such as './\*\*/\*.md'"):
        assert list(read_articles(".")) == ["LICENSE.txt"]
    assert list(read_articles("./**/*.md")) == ["a.md", "b.md"]


def test_sparks_leftovers_are_not_rows():
    Path("t/_temporary").mkdir(parents=True)
    Path("t/_SUCCESS").touch()
    for folder in "t", "t/_temporary":
        pd.DataFrame({"text": ["a"]}).to_parquet(f"{folder}/part-0.parquet")
    assert list(read_articles("t")) == ["a"]


@posix_only("named pipes and links")
def test_a_pipe_an_archive_and_bad_links_name_their_cause():
    os.mkfifo("pipe")
    with pytest.raises(SourceError, match="not an ordinary file"):
        list(read_articles("pipe"))
    Path("a.txt").write_text("some text")
    with tarfile.open("corpus.tar.gz", "w:gz") as archive:
        archive.add("a.txt")
    with pytest.raises(SourceError, match=r"x-tar.*a DataFrame is taken"):
        list(read_articles("corpus.tar.gz"))
    Path("t").mkdir()
    for target, cause in ("gone.txt", "a broken link to gone.txt"), ("link.txt", "a circular link"):
        Path("t/link.txt").symlink_to(target)
        with pytest.raises(SourceError, match=cause):
            list(read_articles("t"))
        Path("t/link.txt").unlink()


def test_files_that_only_look_like_something_else():
    assert read("t.tsv", 'id\ttext\n1\t"Prices\nTea\t3"\n2\tb\n') == ["Prices\nTea\t3", "b"]
    assert read("t.jsonl", '{"text":"a\x04b"}\n{"text":"c"}') == ["a\x04b", "c"]
    assert read("t.json", '{"data": {"items": [{"text": "a"}]}}', field="data.items") == ["a"]
    assert read("wiki_00", '<doc id="1" url="u" title="R&amp;B">\nR&amp;B\n\nMusic.\n\n</doc>\n') == ["Music."]
    for text in "BMW opens a café", "Två små ål på ön":
        with pytest.warns(UserWarning, match="Windows-1252"):
            assert read("t.txt", text.encode("cp1252")) == [text]
    with pytest.raises(SourceError, match="text_col="):
        read("t.json", '{"body": "the body", "comments": [{"body": "c"}]}')
    Path("a é.txt").write_text("spaced")
    assert list(read_articles(Path("a é.txt").resolve().as_uri())) == ["spaced"]
    with pytest.raises(ValueError, match=r"an address.*iter\(source\)"):
        read_articles(["*.txt"])
