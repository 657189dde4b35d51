"""Scores, coverage and reports."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from tiny import DF, save_bert

from fastai_lmfast import train_classifier
from fastai_lmfast.classifying.evaluation import Evaluation


def test_the_scores_and_their_report():
    probs = np.array([[0.9, 0.1], [0.4, 0.6], [0.2, 0.8], [0.7, 0.3]])
    scores = Evaluation(["a", "<b>\x1b", "c", "d"], [["x"], ["x"], ["$y$"], ["z"]], probs, ["x", "$y$"])
    assert (scores.accuracy, scores.macro_f1) == pytest.approx((0.5, (1 / 2 + 2 / 3) / 3))
    assert scores.calibration_error == pytest.approx((0.1 + 0.6 + 0.2 + 0.7) / 4)
    assert scores.confusion.to_numpy().tolist() == [[1, 1, 0], [0, 1, 0], [1, 0, 0]]
    assert scores.errors.text.tolist() == ["d", "<b>\x1b"]
    assert ("<b>" in (page := scores._repr_html_()), "<img" in page, "\x1b" in repr(scores)) == (False, True, False)


@given(
    st.lists(st.tuples(st.sampled_from([0.5, 0.6, 0.8, 0.9, 1]), st.booleans()), min_size=1, max_size=30),
    st.floats(0, 1),
)
def test_threshold_for_is_the_lowest_that_is_accurate_enough(answers, wanted):
    def at(threshold):
        targets, probs = [["x" if is_right else "y"] for _, is_right in answers], [[p, 1 - p] for p, _ in answers]
        return Evaluation(list(map(str, answers)), targets, np.array(probs), ["x", "y"], threshold=threshold)

    enough = [p for p, _ in answers if np.mean([is_right for q, is_right in answers if q >= p]) >= wanted]
    threshold = at(0.7).threshold_for(wanted)
    assert threshold == min(enough, default=None)
    if threshold:
        assert at(threshold).accuracy >= wanted
        assert at(threshold).coverage == np.mean([p >= threshold for p, _ in answers])


def test_a_threshold_that_answers_nothing():
    scores = Evaluation(["a"], [["x"]], np.array([[0.6, 0.4]]), ["x", "y"], threshold=0.9)
    assert (scores.coverage, scores.to_dict()["accuracy"], len(scores.errors)) == (0, None, 0)
    assert "answers 0.0%" in repr(scores)
    assert "<img" in scores._repr_html_()


def test_tables_come_back_with_the_users_index():
    classifier = train_classifier(DF, model=save_bert())
    df = DF.assign(text=DF.text + " a").sample(frac=1, random_state=0)
    df.loc[[5, 30], "label"], df.loc[df.index[0], "text"] = ["tree", "boat"], ""
    for scores in classifier.evaluate(df, "label"), classifier.evaluate(df.text, df.label), classifier.evaluate(df):
        assert {5, 30} <= set(scores.errors.index)
        assert df.text[scores.errors.index].tolist() == scores.errors.text.tolist()
    preds, answered = classifier.predict(df, threshold=0.9), classifier.evaluate(df, "label", threshold=0.9)
    assert preds.index.equals(df.index)
    assert answered.coverage == (preds.label != "").sum() / 47
    assert answered.accuracy == (preds.label == df.label).sum() / (preds.label != "").sum()


def test_lists_of_labels_are_read_as_they_were_in_training():
    ids = DF.assign(label=[[0, 1], [0], [1], [0, 1]] * 12)
    both = ids.assign(label=[[0, 1]] * 48)
    both.to_csv("both.csv", index=False)
    by_ids = train_classifier(ids, model=save_bert())
    one_hot = train_classifier(DF.assign(label=[[0, 1], [1, 0]] * 24), model="encoder")
    for source in ["both.csv"], [both.text, both.label]:
        assert by_ids.evaluate(*source).per_label.texts.tolist() == [48, 48]
        assert one_hot.evaluate(*source).per_label.texts.tolist() == [0, 48]
