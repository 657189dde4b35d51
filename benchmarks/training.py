"""From raw text to a trained epoch"""

import fastai.text.all as fa

from benchmarks import corpora
from benchmarks.measure import apart, duration, empty_cache, seconds, table, times
from benchmarks.step import awd_lstm
from fastai_lmfast import FastStep, FastTextDataLoaders

METHOD = """\
What a user waits for, on both cores and after imports: `from_df(is_lm=True)` on IMDB reviews, and one `fit` of a
small AWD-LSTM (96 wide embeddings, two layers of 192) at 32×72, with validation. Stock runs as it comes, which for
text is without worker processes, and with `num_workers=2`. Ours is `FastTextDataLoaders` with `FastStep`. A whole
epoch of IMDB is too long for two cores, so the first row has 300 reviews with the vocabulary of all of IMDB, which
makes each step the one that the whole corpus would take. The second is a small corpus with its own vocabulary. These
are single runs.
"""


def job(n_reviews, has_whole_vocab, is_ours, options):
    df, vocab = corpora.imdb()[:n_reviews], corpora.imdb_vocab() if has_whole_vocab else None
    fa.SpacyTokenizer()

    def train():
        kind = FastTextDataLoaders if is_ours else fa.TextDataLoaders
        dls = kind.from_df(df, is_lm=True, text_vocab=vocab, seed=0, bs=32, **options)
        awd_lstm(dls, is_small=True, cbs=[FastStep()] * is_ours).fit(1)

    with empty_cache():
        return seconds(train)


def report():
    corpora.imdb_vocab()
    rows = []
    for name, *case in ("300 reviews, 60,008 tokens", 300, True), ("1,000 reviews, their own vocabulary", 1000, False):
        plain, workers, ours = (
            apart(job, *case, *who) for who in [(False, {}), (False, {"num_workers": 2}), (True, {})]
        )
        rows.append([name, *map(duration, (plain, workers, ours)), times(min(plain, workers) / ours)])
    return [METHOD, table(["", "Stock", "Stock, `num_workers=2`", "Ours", "The better stock over ours"], *rows)]
