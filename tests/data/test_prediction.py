"""A text's prediction is its own, on its own words."""

from pathlib import Path

import fastai.text.all as fa
import pandas as pd
import pytest
import torch
from helpers import sentences
from hypothesis import given, settings
from hypothesis import strategies as st
from learners import classifier, frame, lm, weights

from fastai_lmfast import CheckpointError, LazyCheckpoint, use_settings
from fastai_lmfast import FastTextDataLoaders as D


@pytest.fixture(scope="module")
def trained():
    "A classifier that reads 4 tokens at a time and keeps 12, though its loaders were told 5."
    with use_settings(cache_dir=fa.tempfile.mkdtemp()):
        dls = D.from_df(frame(40), bs=8, seq_len=5, seed=0)
        (learn := classifier(dls, seq_len=4, max_len=12).remove_cb(fa.ProgressCallback)).fit(1, 0.1)
    texts = sentences(14, seed=3)
    return learn, texts, torch.stack([learn.predict(text)[2] for text in texts])


@settings(max_examples=20)
@given(st.lists(st.integers(0, 13), min_size=1, max_size=14), st.integers(1, 9), st.booleans())
def test_a_texts_prediction_is_its_own(trained, which, bs, by_rows):
    learn, texts, alone = trained
    options = {"after_item": fa.Transform(lambda x: x)} if by_rows else {}
    together = learn.get_preds(dl=learn.dls.test_dl([texts[i] for i in which], bs=bs, **options))[0]
    assert (together - alone[which]).abs().max() < 1e-5


def test_validation_the_command_and_the_top_losses_agree_with_predict(trained, lmfast):
    learn, texts, alone = trained
    learn.export(Path("export.pkl").absolute())
    pd.DataFrame({"text": texts}).to_csv("new.csv", index=False)
    lmfast("predict", "export.pkl", "new.csv", "--out", "said.jsonl")
    assert pd.read_json("said.jsonl", lines=True).p_even.tolist() == pytest.approx(alone[:, 0].tolist(), abs=1e-5)
    rows = learn.dls.valid.items
    own = torch.stack([learn.predict(text)[2] for text in rows.text])
    losses = -own[range(len(rows)), (rows.label == "odd").astype(int).tolist()].log()
    assert learn.validate()[0] == pytest.approx(losses.mean().item(), abs=1e-5)
    worst = losses.argsort(descending=True)
    inputs, probs, _, _, shown = fa.Interpretation.from_learner(learn)[worst]
    assert [probs.flatten().tolist(), shown.tolist()] == [
        pytest.approx(t.flatten().tolist(), abs=1e-5) for t in (own[worst], losses[worst])
    ]
    assert [int((row != 1).sum()) for row in inputs] == rows.text_length.iloc[worst].tolist()


def test_weights_are_never_loaded_onto_other_words():
    dls = D.from_df(frame(), is_lm=True, bs=4)
    (first := lm(dls)).save_encoder("encoder")
    first.save("whole")
    other = [*dls.vocab[:9], *dls.vocab[:8:-1]]
    embedding = (
        classifier(D.from_df(frame(), text_vocab=other, bs=4), 1).load_encoder("encoder").model[0].module.encoder
    )
    assert torch.equal(embedding.weight[other.index("cat")], first.model[0].encoder.weight[dls.vocab.index("cat")])
    with pytest.raises(CheckpointError, match="another vocabulary"):
        lm(D.from_df(frame(), is_lm=True, text_vocab=other, bs=4)).load("whole")
    stock = lm(fa.TextDataLoaders.from_df(frame(), is_lm=True, text_vocab=dls.vocab, bs=4, num_workers=0), 1)
    assert weights(stock.load("whole")) == weights(first)
    assert "PatchLearner" not in str([*stock.cbs, *first.cbs])


@pytest.mark.slow
def test_gpt2s_quotation_mark_is_not_its_end_token():
    df = pd.DataFrame({"text": ['say "cat"', "say cat"] * 5, "label": ["quoted", "bare"] * 5})
    dls = D.from_df(df, tok_tfm="distilbert/distilgpt2", bs=2, valid_pct=0)
    (x,) = dls.test_dl(['"']).one_batch()
    assert (len(set(x[0].tolist())), 1 in x) == (2, False)
    assert dls.train_ds.tls[0].decode(x[0]) == '"<|endoftext|>'


@pytest.mark.slow
def test_a_token_with_the_paddings_id_keeps_its_language_models_embedding():
    df = pd.DataFrame({"text": ['say "cat"', "say cat"] * 5, "label": ["quoted", "bare"] * 5})
    df, options = df.assign(held=df.index < 4), {"tok_tfm": "distilbert/distilgpt2", "bs": 2, "valid_col": "held"}
    lm_dls, dls = (D.from_df(df, is_lm=is_lm, **options) for is_lm in (True, False))
    (first := lm(lm_dls)).save_encoder("encoder")
    checkpoint = {"weights": first.model.state_dict(), "preprocessor": lm_dls.preprocessor}
    quotation_mark = int(dls.test_dl(['"']).one_batch()[0][0, 0])
    for learn in classifier(dls).load_encoder("encoder"), classifier(dls, cbs=LazyCheckpoint(checkpoint)):
        learn.validate()
        assert torch.equal(learn.model[0].module.encoder.weight[quotation_mark], first.model[0].encoder.weight[1])
