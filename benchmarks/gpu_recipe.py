"""The recipe on a GPU"""

from benchmarks.recipe import comparison

METHOD = """\
[The book's recipe](#the-books-imdb-recipe) at its own size: 25,000 reviews through the default AWD-LSTM at 128×80, in
fp16. Our columns include compiling the kernel and recording the graphs.
"""


def report():
    return [METHOD, comparison("negatives")]
