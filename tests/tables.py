"""Random labelled tables, for the tests of both fastais."""

import pandas as pd
from hypothesis import strategies as st

LABELS = [["boat", "cake"], [2, 10], [False, True], [0.5, 1.5]]


@st.composite
def tables(draw):
    "Forty distinct texts, then copies of some, with labels of any type, and some rows not labelled yet."
    labels, numbers = draw(st.sampled_from(LABELS)), [*range(40), *draw(st.lists(st.integers(0, 39), max_size=20))]
    unlabelled = draw(st.sets(st.integers(0, len(numbers) - 1), max_size=4))
    cells = [None if row in unlabelled else labels[n % 2] for row, n in enumerate(numbers)]
    return pd.DataFrame({"text": [f"text number {n}" for n in numbers], "label": cells})


def expected_rows(df):
    "pandas has made floats of the integers, if a label is missing."
    rows = df.dropna().astype(object).values.tolist()
    return [(text, int(label) if label in (2, 10) else label) for text, label in rows]


def assert_no_text_on_both_sides(train, valid):
    assert valid
    assert not {text for text, _ in train} & {text for text, _ in valid}
