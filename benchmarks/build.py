"""Building a store"""

import tempfile
import time
from collections import Counter

import fastai.text.all as fa
import numpy as np

from benchmarks import corpora
from benchmarks.measure import (
    SCRATCH,
    apart,
    at_least,
    at_most,
    duration,
    megabytes,
    peak_growth,
    seconds,
    table,
    targets,
)
from fastai_lmfast import build_store, read_articles, set_settings

METHOD = """\
From a text file to a store on disk, with the default tokenizer, in a new process and after imports. The text is the
paragraphs of WikiText-2 and the questions of GSM8K, over and over. In the *new words* text, 6% of each round's words
get a random ending, so distinct words grow in step with the size, which is faster than in real text. Stock is
`TokenizeWithRules(SpacyTokenizer())`, a `Counter`, `make_vocab` and a dict look-up, on texts already in memory; its
tokens are compared with the store's in the same run. Our times for those texts are medians of three, taken before and
after stock's; the others are single runs. The Chinese text is XQuAD's, under the default language, and for 5 MB it
comes again with each line's characters shuffled; it has almost no spaces, so nothing repeats that we could remember.
Memory is the peak growth of private memory, summed over the workers, in a run of its own.
"""


def prepare():
    fa.SpacyTokenizer()  # spaCy imports more when it is first used
    set_settings(cache_dir=(folder := tempfile.TemporaryDirectory(dir=SCRATCH)).name)
    return folder


def ours(path, options):
    with prepare():
        return [seconds(lambda: build_store(path, **options)) for _ in ("first", "cached")]


def memory(path, options):
    with prepare():
        return peak_growth(lambda: build_store(path, **options), every=0.1)


def stock(path):
    texts = list(read_articles(path, articles="line"))
    with prepare():
        start = time.perf_counter()
        tokens = list(fa.TokenizeWithRules(fa.SpacyTokenizer())(texts))
        vocab = fa.make_vocab(Counter(token for article in tokens for token in article))
        index = {token: i for i, token in enumerate(vocab)}
        ids = [[index.get(token, 0) for token in article] for article in tokens]
        taken, store = time.perf_counter() - start, build_store(path, articles="line")
        assert (store.vocab, [article.tolist() for article in store]) == (vocab, ids), "the tokens differ"
    return taken


def report():
    lines = {"articles": "line"}
    texts = {"50 MB, new words": corpora.text(50), "50 MB, known words": corpora.text(50, 0)}
    texts |= {"Chinese, 165 kB": corpora.chinese(1), "Chinese, 5 MB": corpora.chinese(30)}
    new, known, *zh = paths = list(map(str, texts.values()))
    theirs, one, two = {}, {}, {}
    for path in paths:
        runs = [[apart(ours, path, lines, cores=cores) for cores in (1, 2)] for _ in range(2)]
        theirs[path] = apart(stock, path, cores=1)
        runs.append([apart(ours, path, lines, cores=cores) for cores in (1, 2)])
        one[path], two[path] = np.median(runs, 0)
    large = str(corpora.text(500))
    large_one, large_two = (apart(ours, large, lines, cores=cores)[0] for cores in (1, 2))
    sampled = apart(ours, large, {**lines, "sample": 0.01}, cores=1)[0]
    rows = [[name, *map(duration, (theirs[p], one[p][0], two[p][0]))] for name, p in zip(texts, paths)]
    rows.append(["500 MB, new words", "", duration(large_one), duration(large_two)])
    rows.append(["500 MB, `sample=0.01`", "", duration(sampled), ""])
    rows.append(["50 MB as one article", "", duration(apart(ours, new, {}, cores=1)[0]), ""])
    return [
        METHOD,
        table(["Text", "Stock, one core", "Ours, one core", "Ours, two cores"], *rows),
        targets(
            at_least("Stock over ours, new words (the aim is 10×)", theirs[new] / one[new][0], 6),
            at_least("Stock over ours, known words", theirs[known] / one[known][0], 20),
            at_least("One core over two, new words", one[new][0] / two[new][0], 1.6),
            at_least("Stock over ours, Chinese, the worse size", min(theirs[p] / one[p][0] for p in zh), 0.5),
            at_most("A second call on the unchanged 50 MB", one[new][1], 1, duration),
            at_most("500 MB over 50 MB, two cores", large_two / two[new][0], 11),
            at_most("Memory for 500 MB, two cores", apart(memory, large, lines, cores=2), 1e9, megabytes),
            at_least("The whole 500 MB over `sample=0.01`, one core", large_one / sampled, 8),
        ),
        f"One article of 50 MB takes {megabytes(apart(memory, new, {}))} of memory. "
        "A very small text takes longer than stock, because our tokenizer costs more to set up.\n",
    ]
