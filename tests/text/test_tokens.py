"""The standard is stock fastai: `TokenizeWithRules` and `make_vocab`."""

import json
import random
import sysconfig
import tracemalloc
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path

import fastai.text.all as fa
import pandas as pd
import pytest
from helpers import TESTS, articles_of, sentences
from hypothesis import given, settings
from hypothesis import strategies as st
from learners import with_special_case

from fastai_lmfast import LMFastError, SourceError, TokenStore, build_store, read_articles
from fastai_lmfast.text.fast import memo
from fastai_lmfast.text.fast.shapes import named_runs
from fastai_lmfast.text.kinds import saved_spec, spec_of
from fastai_lmfast.text.words import spacy_digest, stock_spacy

pytestmark = pytest.mark.filterwarnings("ignore:.*Shuffling")


HARD = json.loads((TESTS / "hard_texts.json").read_text())


@cache
def stock(lang):
    tok = fa.SpacyTokenizer(lang)
    tok.pipe.__self__.max_length = 10**7
    return fa.TokenizeWithRules(tok)


@cache
def engine(lang):
    return spec_of(lang=lang).engine(is_small=False)


def assert_same_tokens(texts, lang="en"):
    batch = engine(lang)(texts)
    tokens = map(batch.tokens.__getitem__, batch.numbers.tolist())
    for text, length, expected in zip(texts, batch.lengths, stock(lang)(texts), strict=True):
        assert [next(tokens) for _ in range(length)] == list(expected), text


def assert_same_store(store, texts, tokenize, **options):
    tokens = [list(article) for article in tokenize(texts)]
    vocab = fa.make_vocab(Counter(token for article in tokens for token in article), **options)
    index = {token: i for i, token in enumerate(vocab)}
    assert store.vocab == vocab
    assert articles_of(store) == [[index.get(token, 0) for token in article] for article in tokens]
    assert store.preprocessor.encode(texts[-1]) == store[-1].tolist()


@pytest.mark.parametrize("lang", ["en", "de", "ru", "ar", "fr", "xx"])
def test_hard_texts(lang):
    assert isinstance(engine(lang), memo.MemoEngine)
    assert_same_tokens(HARD, lang)
    for text in HARD:
        assert_same_tokens([text], lang)


PIECES = [*"aaAB13 .,:;()'’-=/#\\!\n\t\xa0Σİß", " ", " ", "  ", "go ", "Go", "NASA", "n't", "...", "<br />", "&amp;"]


PIECES += ["\\n", "<unk>", " @-@ ", "и", "др.", "т.ч.", "z.", "B.", "xxmaj", "http://", "a.com", "@", "\r\n", "\u2028"]


@pytest.mark.parametrize("lang", ["en", "de", "ru"])
@settings(max_examples=300)
@given(
    st.lists(st.lists(st.sampled_from(PIECES) | st.text(max_size=2), max_size=20).map("".join), min_size=1, max_size=4)
)
def test_random_texts(lang, texts):
    assert_same_tokens(texts, lang)


@pytest.mark.parametrize("lang", ["en", "de", "ru"])
def test_spacys_special_cases_cut_and_glued(lang):
    rng, cases = random.Random(0), sorted(stock(lang).tok.pipe.__self__.tokenizer.rules)
    cases = [case for case in cases if not case.isalpha()]
    faces = [case for case in cases if sum(c.isalpha() for c in case) < 2]

    def text():
        glued = "".join(rng.choice(rng.choice([cases, faces, faces, PIECES])) for _ in range(rng.randint(2, 4)))
        return "".join(c + " " * (rng.random() < 0.25) for c in glued)

    assert_same_tokens([text() for _ in range(8000)], lang)


URL_PIECES = ["http", "://", "www", ".", ".", "com", "co", "a", "example", "@", ":", "8080", "-", "_", "?q=", "é", "рф"]


URL_PIECES += ["x" + "yz" * 30, "ab" * 14, "192.168.0.1", "8.8.8.8", "(", ")", ",", "'s", "’s", "qz", "Word", " ", "°c"]


URL_PIECES += ["5", "km", "kmh", "m", "innen", "in", "hadn", "'t", "nt", "e.g.", "²", "ħ", "\u0301", "\u3000", "&#x41;"]


@pytest.mark.parametrize("lang", ["en", "de", "ru", "fr", "xx", "es"])
def test_urls_units_and_punctuation(lang):
    rng = random.Random(0)
    assert_same_tokens(["".join(rng.choices(URL_PIECES, k=rng.randint(1, 9))) for _ in range(6000)], lang)
    assert (named_runs(stock(lang).tok.pipe.__self__.tokenizer) is None) == (lang == "fr")


def test_repeats_and_replacements_next_to_each_other():
    pieces = [
        "a ",
        "a ",
        "a",
        "ab ",
        "é ",
        "é",
        " ",
        "\n",
        "\xa0",
        ".",
        "!",
        "amp;",
        "&",
        "#39;",
        "lt;",
        "@.@",
        "\\",
        "n",
    ]
    rng = random.Random(0)
    assert_same_tokens(["".join(rng.choices(pieces, k=rng.randint(0, 14))) for _ in range(10_000)])


@pytest.mark.parametrize("lang", ["en", "de", "fr", "ru", "xx"])
def test_source_code_markdown_and_html(lang):
    packages = Path(sysconfig.get_path("purelib"))
    patterns = (
        "fastai/text/*.py",
        "spacy/lang/??/examples.py",
        "spacy-*/METADATA",
        "nbconvert/**/*.html*",
        "pandas/**/html*.tpl",
    )
    files = [file for pattern in patterns for file in sorted(packages.glob(pattern))]
    assert len(files) > 50
    assert_same_tokens([file.read_text("utf-8") for file in files], lang)


def test_a_large_and_a_small_build_agree_whatever_the_workers():
    texts = [f"{text} {hard}" for text, hard in zip(sentences(6000), HARD * 6000)]
    assert_same_store(build_store(texts), texts, stock("en"))
    assert_same_store(build_store(texts[:500]), texts[:500], stock("en"))


def test_imdb(data):
    texts = list(read_articles(data / "imdb-train.csv.xz"))[::25]
    assert_same_store(build_store(texts), texts, stock("en"))


@pytest.mark.parametrize("max_units", [300, memo.MAX_UNITS])
def test_threads_that_share_the_memo_give_each_batch_what_it_gets_alone(max_units, monkeypatch):
    monkeypatch.setattr(memo, "MAX_UNITS", max_units)
    batches = [random.Random(seed).sample(HARD, 10) for seed in range(12)]
    with ThreadPoolExecutor(4) as pool:
        shared = list(pool.map(spec_of().engine(is_small=False), batches))
    for batch, tokenized in zip(batches, shared):
        tokens = [token for article in stock("en")(batch) for token in article]
        assert tokenized.tokens == list(dict.fromkeys(tokens))
        assert [tokenized.tokens[i] for i in tokenized.numbers] == tokens


@pytest.mark.parametrize("lang", ["en", "de", "nl", "tr", "xx"])
def test_a_tokenizer_without_its_pipeline_has_fastais_tables(lang):
    theirs = fa.SpacyTokenizer(lang).pipe.__self__.tokenizer
    assert spacy_digest(stock_spacy(lang, fa.defaults.text_spec_tok)) == spacy_digest(theirs)


def test_the_memo_can_start_afresh(monkeypatch):
    monkeypatch.setattr(memo, "MAX_UNITS", 10)
    for _ in range(2):
        assert_same_tokens([" ".join(HARD), *HARD])


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("wikitext-2/valid.txt", {}),
        ("wikitext-2/test.txt", {"articles": "line"}),
        ("tinyshakespeare.txt", {}),
        ("gsm8k-test.jsonl", {"text_col": ["question", "answer"]}),
    ],
)
def test_real_english(data, name, options):
    texts = list(read_articles(data / name, **options))
    assert_same_store(build_store(data / name, min_freq=1, **options), texts, stock("en"), min_freq=1)


@pytest.mark.parametrize("lang", ["de", "ru", "en"])
def test_real_text_in_other_languages(data, lang):
    texts = list(pd.read_csv(path := data / "xquad-de-ru-zh.csv").text)
    assert_same_store(build_store(path, lang=lang), texts, stock(lang))


@pytest.mark.parametrize(("min_freq", "max_vocab"), [(1, 60000), (2, 16), (1, 40), (1, 3), (500, 100)])
def test_ties_and_limits_of_the_vocabulary(min_freq, max_vocab):
    texts, options = sentences(1500), {"min_freq": min_freq, "max_vocab": max_vocab}
    assert_same_store(build_store(texts, **options), texts, stock("en"), **options)


def test_more_than_65536_tokens():
    texts = [" ".join(f"w{i * 7919 % 700_001}" for i in range(j, j + 1000)) for j in range(0, 800_000, 1000)]
    tok, options = fa.BaseTokenizer(), {"min_freq": 1, "max_vocab": 120_000}
    assert_same_store(build_store(texts, tok=tok, rules=[], **options), texts, fa.TokenizeWithRules(tok, []), **options)


def shout(text):
    return text.upper()


def by_letter(texts):
    return map(list, texts)


@pytest.mark.parametrize(
    ("make_tok", "rules", "asks_for"),
    [
        (fa.BaseTokenizer, None, None),
        (lambda: fa.SpacyTokenizer("de", ["xxbos", "cat"]), None, None),
        (fa.SpacyTokenizer, [fa.replace_all_caps, fa.lowercase], None),
        (fa.SpacyTokenizer, [shout, fa.replace_maj], "rules"),
        (lambda: by_letter, [], "tok"),
        (with_special_case, None, "tok"),
    ],
)
def test_other_tokenizers_and_rules(make_tok, rules, asks_for):
    texts, tok = [*filter(str.strip, HARD), *sentences()], make_tok()
    store = build_store(texts, tok=tok, rules=rules)
    assert_same_store(store, texts, fa.TokenizeWithRules(tok, rules))
    saved = TokenStore.open(store.path).preprocessor
    assert saved.decode([2, 0]) == "xxbos xxunk"
    if asks_for:
        with pytest.raises(LMFastError, match=rf"bind\({asks_for}="):
            saved.encode("a")
        saved = saved.bind(**{asks_for: tok if asks_for == "tok" else rules})
    assert saved.encode(texts[-1]) == store[-1].tolist()


def test_changed_fastai_defaults_are_followed(monkeypatch, start_method):
    monkeypatch.setattr("fastai_lmfast.store.tokenize.SMALL_TEXT", 0)  # so that workers start under any method
    texts, before = sentences(), build_store(sentences())
    monkeypatch.setattr(fa.defaults, "text_postproc_rules", [shout])
    assert_same_store(store := build_store(texts), texts, fa.TokenizeWithRules(fa.SpacyTokenizer()))
    assert store.vocab != before.vocab


def test_sentencepiece_is_trained_once_and_saved():
    pytest.importorskip("sentencepiece")
    texts, tok = sentences(300), fa.SentencePieceTokenizer(vocab_sz=60)
    store = build_store(iter(texts), tok=tok)
    assert_same_store(store, texts, fa.TokenizeWithRules(tok))
    again = fa.SentencePieceTokenizer(vocab_sz=60)
    Path("tmp/spm.model").unlink()
    assert build_store(texts, tok=again).path == store.path
    assert not Path("tmp/spm.model").exists()
    assert list(again(["the cat"])) == list(tok(["the cat"]))
    assert TokenStore.open(store.path).preprocessor.encode(texts[0]) == store[0].tolist()


@pytest.mark.parametrize("lang", ["zh", "qq"])
def test_a_language_that_fastai_cannot_do(lang):
    with pytest.raises(ValueError, match="SentencePieceTokenizer"):
        build_store(["text"], lang=lang)


@pytest.mark.parametrize(
    ("options", "message"),
    [({"tok": str.split}, "many texts"), ({"tok": iter}, "gave the str"), ({"rules": [print]}, "must return a str")],
)
def test_a_tokenizer_or_rule_of_the_wrong_shape(options, message):
    with pytest.raises(TypeError, match=message):
        build_store(["a b"], **options)


def test_a_file_cannot_name_code_to_run():
    spec = dict(spec_of().spec)
    with pytest.raises(LMFastError, match="bind"):
        saved_spec({**spec, "rules": ["tokenize_folder"]}, {}).engine()
    with pytest.raises(ValueError, match="language code"):
        saved_spec({**spec, "lang": "en.examples"}, {}).engine()


def test_long_words_pass_below_the_limit_and_are_placed_above_it():
    words = ["!?" * 10_000, "ACGT" * 20_000 + "x", "a:@" * 10_000, "字词" * 40_000, "a" + "\n" * 200_000 + "b"]
    assert build_store(words).lengths.tolist() == [20_001, 2, 2, 2, 4]
    Path("t.txt").write_text("fine\n\nalso " + "ab" * 60_000)
    with pytest.raises(SourceError, match=r"t.txt, line 3: an unbroken word of 120,000 characters"):
        build_store("t.txt", articles="line")
    with pytest.raises(SourceError, match=r"item 1: an unbroken run of (89,999|90,000) marks"):
        build_store(["fine", "😀😎" * 45_000])


def test_long_repeats_take_little_memory():
    with pytest.raises(SourceError, match=r"repeated.*over the limit"):
        build_store(["ha " * 2_000_000])
    tracemalloc.start()
    try:
        store = build_store(["so " + "!" * 5_000_000], min_freq=1)
        assert tracemalloc.get_traced_memory()[1] < 150e6
    finally:
        tracemalloc.stop()
    assert store.preprocessor.decode(store[0]) == "xxbos so xxrep 5000000 !"
