"""Tokenising"""

import shutil
import statistics
import time
from collections import Counter

import fastai.text.all as fa

from benchmarks import corpora
from benchmarks.measure import (
    SCRATCH,
    apart,
    at_least,
    at_most,
    check,
    duration,
    empty_cache,
    megabytes,
    peak_growth,
    seconds,
    table,
    targets,
    times,
)
from fastai_lmfast import build_store
from fastai_lmfast.text.kinds import spec_of

METHOD = """\
From a list of texts to a store on disk, in a new process and after imports, which include loading the compiled
kernels. IMDB is its 25,000 training reviews. The source code is Python files of the installed packages, which have
many rare words. The Chinese text is XQuAD's, under the default language; it has almost no spaces, so no word repeats.
Stock is `TokenizeWithRules(SpacyTokenizer())`, a `Counter`, `make_vocab` and a dict look-up, and its ids are compared
with the store's in the same run. Our times are medians of three, taken before and after stock's. *Known words* is the
tokenizer alone, on a text that it has seen before, against stock's tokenizer alone.
"""
TEXTS = {
    "IMDB, 33 MB": lambda: list(corpora.imdb().text),
    "Source code, 20 MB": corpora.source_code,
    "Chinese, 165 kB": corpora.chinese,
    "Ten reviews, 13 kB": lambda: list(corpora.imdb().text[:10]),
}
GPT2 = "distilbert/distilgpt2"


def finish_imports():
    spec_of().engine(is_small=False)(["Loads spaCy and the kernels, and is dropped."])


def ours(name):
    texts = TEXTS[name]()
    finish_imports()
    with empty_cache():
        return seconds(lambda: build_store(texts))


def known_words(name):
    texts, engine = TEXTS[name](), spec_of().engine(is_small=False)

    def one_pass():
        for start in range(0, len(texts), 750):
            engine(texts[start : start + 750])

    one_pass()
    return statistics.median(seconds(one_pass) for _ in range(3))


def stock(name):
    texts = TEXTS[name]()
    finish_imports()
    start = time.perf_counter()
    tokens = list(fa.TokenizeWithRules(fa.SpacyTokenizer())(texts))
    tokenising = time.perf_counter() - start
    vocab = fa.make_vocab(Counter(token for article in tokens for token in article))
    index = {token: i for i, token in enumerate(vocab)}
    ids = [[index.get(token, 0) for token in article] for article in tokens]
    taken = time.perf_counter() - start
    with empty_cache():
        store = build_store(texts)
        assert (store.vocab, [article.tolist() for article in store]) == (vocab, ids), "the tokens differ"
    return taken, tokenising


def gpt2():
    import gigatoken
    from transformers import AutoTokenizer

    texts, tok = list(corpora.imdb().text), AutoTokenizer.from_pretrained(GPT2)
    data, ids = tok.backend_tokenizer.to_str().encode(), []
    gigatoken.Tokenizer.from_json(data).encode_batch(["Imports what it needs."])
    alone = seconds(lambda: gigatoken.Tokenizer.from_json(data).encode_batch(texts, parallel=False))
    slow = seconds(lambda: ids.extend(e.ids for text in texts for e in tok.backend_tokenizer.encode_batch_fast([text])))
    with empty_cache():
        taken = seconds(lambda: build_store(texts, tok=tok))
        assert [article[:-1].tolist() for article in build_store(texts, tok=tok)] == ids, "the ids differ"
    return slow, alone, taken


def large(path, options):
    finish_imports()
    with empty_cache():
        taken = []
        grown = peak_growth(lambda: taken.append(seconds(lambda: build_store(path, **options))), every=0.25)
    return taken[0], grown


def small_files(n=200_000):
    words = " ".join(corpora.imdb().text[:9000]).split()
    for i in range(n):
        (folder := SCRATCH / "small-files" / str(i // 1000)).mkdir(parents=True, exist_ok=True)
        (folder / f"{i}.txt").write_text(" ".join(words[10 * i : 10 * i + 10]), encoding="utf-8")
    finish_imports()
    time.sleep(3)  # files that have only just been written are always read again
    with empty_cache():
        taken = [seconds(lambda: build_store(folder.parent)) for _ in ("first", "cached")]
    shutil.rmtree(folder.parent)
    return taken


def report():
    theirs, one, two = {}, {}, {}
    for name in TEXTS:
        runs = [[apart(ours, name, cores=cores) for cores in (1, 2)] for _ in range(2)]
        theirs[name] = apart(stock, name, cores=1)
        runs.append([apart(ours, name, cores=cores) for cores in (1, 2)])
        one[name], two[name] = map(statistics.median, zip(*runs))
    imdb, code, *_ = TEXTS
    rows = [
        [name, *map(duration, (theirs[name][0], one[name], two[name])), times(theirs[name][0] / one[name])]
        for name in TEXTS
    ]
    (slow, alone, fast), known = apart(gpt2, cores=1), apart(known_words, imdb, cores=1)
    (taken, grown), (first, cached) = apart(large, str(corpora.text(500)), {"articles": "line"}), apart(small_files)
    check(
        at_least("Stock over ours, IMDB", theirs[imdb][0] / one[imdb], 30),
        at_least("Stock over ours, source code", theirs[code][0] / one[code], 15),
    )
    return [
        METHOD,
        table(["Text", "Stock, one core", "Ours, one core", "Ours, two cores", "Stock over ours, one core"], *rows),
        targets(
            at_least("Stock over ours, known words of IMDB", theirs[imdb][1] / known, 100),
            at_least("One core over two, IMDB", one[imdb] / two[imdb], 1.6),
            at_least("`tokenizers` over our whole build, GPT-2 on IMDB, one core", slow / fast, 20),
            at_most("Peak private memory for 500 MB, workers included", grown, 1e9, megabytes),
        ),
        "Threads share the scanning, the hashing and the counting. A second core still adds little, because spaCy is "
        "set up once, it learns each new word under Python's lock, and one thread orders the vocabulary. "
        "On source code, most of the time is spaCy's, which is asked about each new mix of letters and punctuation. "
        f"With GPT-2's tokenizer, `tokenizers` takes {duration(slow)}, `gigatoken` alone {duration(alone)}, "
        "and our whole "
        f"build {duration(fast)}. The 500 MB are WikiText-2 and GSM8K over and over, with a random ending on 6% of the "
        f"words, and take {duration(taken)} on two cores. "
        f"A folder of 200,000 files of ten words takes {duration(first)}, "
        f"and {duration(cached)} once it is cached.\n",
    ]
