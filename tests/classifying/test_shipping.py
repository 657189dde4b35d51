"""What it takes to ship a classifier: typed labels, rare labels, pickles, embeddings and an export for ONNX."""

import copy
import json
import os
import pickle
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from helpers import TESTS, posix_only, run
from tiny import DF, NEW, probs_in, save_bert

from fastai_lmfast import CheckpointError, Classifier, train_classifier

FAULTS = TESTS / "faults"
LSTM = {"emb_sz": 8, "n_hid": 8, "n_layers": 1, "bs": 4, "seq_len": 4, "epochs": 1, "classifier_epochs": 2}
KINDS = {"encoder": {"model": "encoder", "epochs": 0}, "lstm": LSTM}


@pytest.fixture(autouse=True)
def encoder():
    save_bert()


def declare_pooling(mode):
    Path("encoder/modules.json").write_text('[{"path": "1_Pooling", "type": "sentence_transformers.models.Pooling"}]')
    Path("encoder/1_Pooling").mkdir()
    Path("encoder/1_Pooling/config.json").write_text(json.dumps({f"pooling_mode_{mode}": True}))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("labels", [(10, 2), (True, False), "category"])
def test_labels_come_back_in_their_own_type(labels, kind):
    typed = DF.label.astype("category") if labels == "category" else DF.label.map(dict(zip(["boat", "tree"], labels)))
    classifier = train_classifier(df := DF.assign(label=typed), out="run", **KINDS[kind])
    classifier.export("export")
    for each in classifier, Classifier.open("run"), Classifier.open("export"):
        assert repr(each.labels) == repr(sorted(set(typed.tolist())))
        assert (each.predict(df).label == df.label).mean() == each.evaluate(df).accuracy > 0.4


@pytest.mark.parametrize("kind", KINDS)
def test_probabilities_embeddings_and_copies(kind):
    classifier = train_classifier(DF.assign(held=DF.index % 4 == 0), valid_col="held", **KINDS[kind])
    assert "on 12 validation texts" in repr(classifier.validation)
    probs = classifier.predict_proba([*NEW, ""])
    assert probs[:-1] == pytest.approx(probs_in(classifier.predict(NEW)), abs=1e-6)
    assert probs.sum(1) == pytest.approx(1)
    assert np.linalg.norm(classifier.embed(NEW), axis=1) == pytest.approx(1, abs=1e-5)
    for twin in pickle.loads(pickle.dumps(classifier)), copy.deepcopy(classifier):
        assert twin.predict(NEW).equals(classifier.predict(NEW))


@pytest.mark.parametrize("options", [KINDS["encoder"], KINDS["encoder"] | {"epochs": 1}, LSTM])
def test_balancing_makes_a_label_that_no_text_shows_as_likely_as_the_other(options):
    rng = np.random.default_rng(0)
    texts = [" ".join(rng.choice(["sail", "oar", "oak", "bun", "leaf"], 5)) for _ in range(200)]
    df = pd.DataFrame({"text": texts, "label": ["common"] * 9 * 20 + ["rare"] * 20})
    plain, balanced = (
        train_classifier(df, class_weight=weight, **options).predict_proba(df)[:, 1].mean()
        for weight in (None, "balanced")
    )
    assert plain < 0.25 < balanced < 0.7


SERVE = """
    import json, sys
    sys.modules.update(dict.fromkeys(["torch", "transformers", "fastai", "fastai_lmfast"]))
    import numpy as np, onnxruntime, tokenizers
    session = onnxruntime.InferenceSession("export/model.onnx")
    texts = tokenizers.Tokenizer.from_file("export/tokenizer.json").encode_batch(json.loads(sys.argv[1]))
    fields = {"input_ids": "ids", "attention_mask": "attention_mask", "token_type_ids": "type_ids"}
    names = [input.name for input in session.get_inputs()]
    inputs = {name: np.array([getattr(text, fields[name]) for text in texts], np.int64) for name in names}
    print(session.run(None, inputs)[0].tolist())
"""


@pytest.mark.parametrize(("pooling", "is_multi"), [(None, False), ("mean_tokens", True)])
def test_the_onnx_export_is_served_without_torch(pooling, is_multi):
    pytest.importorskip("onnxruntime")
    if pooling:
        declare_pooling(pooling)
    df = DF.assign(label=DF.label + ["", " short"] * 24) if is_multi else DF
    classifier = train_classifier(df, label_delim=" " if is_multi else None, **KINDS["encoder"])
    classifier.export("export", onnx=True)
    assert np.array(json.loads(run(SERVE, json.dumps(NEW)))) == pytest.approx(classifier.predict_proba(NEW), abs=1e-4)


def test_an_awd_lstm_has_no_onnx_export():
    with pytest.raises(ValueError, match="AWD-LSTM"):
        train_classifier(DF, **LSTM).export("export", onnx=True)
    assert not os.path.exists("export")


@pytest.mark.parametrize(("mode", "pooling"), [("lasttoken", "last"), ("weightedmean_tokens", "weightedmean")])
def test_a_declared_pooling_is_followed_and_survives_an_export(mode, pooling):
    declare_pooling(mode)
    (classifier := train_classifier(DF, **KINDS["encoder"])).export("export")
    assert classifier.metadata["pooling"] == pooling
    assert Classifier.open("export").predict_proba(NEW[0]) == pytest.approx(classifier.predict_proba(NEW)[:1], abs=1e-5)


@posix_only("file modes")
def test_an_export_follows_the_umask_and_opens_without_fastai():
    train_classifier(DF, **KINDS["encoder"]).export("export")
    Path("plain").touch()
    assert {file.stat().st_mode for file in Path("export").iterdir()} == {Path("plain").stat().st_mode}
    script = """
        import sys
        from fastai_lmfast import Classifier
        print(Classifier.open("export").predict("an oak").label[0], "fastai" in sys.modules)
    """
    assert run(script) == "tree False\n"


def test_what_is_no_encoder_or_no_runnable_export_says_what_it_is():
    with pytest.raises((ValueError, CheckpointError), match=r"model2vec|static"):
        train_classifier(DF, model=FAULTS / "word_table")
    with pytest.raises(CheckpointError, match="SPProcessor"):
        Classifier.open(FAULTS / "pieces_export/export.pkl")
