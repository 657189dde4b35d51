"""The default classifier on long texts"""

from benchmarks import corpora
from benchmarks.labels import PRECISION, scores_of, scores_table

METHOD = f"As above, on IMDB, and scored on 1,000 other reviews. Fine-tuning is in {PRECISION}.\n"


def report():
    imdb = corpora.imdb()
    return [METHOD, scores_table({f"IMDB, {n:,} reviews": scores_of(imdb[:n], imdb[-1000:]) for n in (200, 1000)})]
