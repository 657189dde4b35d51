"""A classifier on long texts"""

from benchmarks import corpora
from benchmarks.labels import PRECISION, scores_of, scores_table

METHOD = f"As above, on IMDB, and scored on 1,000 other reviews. Fine-tuning is in {PRECISION}.\n"
E5 = "--model", "intfloat/e5-small-v2", "--epochs", "0"


def report():
    imdb = corpora.imdb()
    found = {
        "1,000 reviews, with the default encoder": scores_of(imdb[:1000], imdb[-1000:]),
        "The same with e5-small-v2 and `--epochs 0`": scores_of(imdb[:1000], imdb[-1000:], *E5),
    }
    return [METHOD, scores_table(found)]
