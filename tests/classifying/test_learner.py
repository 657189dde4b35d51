"""A transformers encoder in a Learner."""

import os
import re
from pathlib import Path

import fastai.text.all as fa
import numpy as np
import pandas as pd
import pytest
import torch
import transformers
from helpers import posix_only, run
from hypothesis import given, settings
from hypothesis import strategies as st
from learners import Crash, CrashAfterStep, classifier
from tiny import DF, NEW, WORDS, bert, bert_tok, by_pipeline, chat_tok, llama, probs_in

from fastai_lmfast import (
    Classifier,
    DataFraction,
    FastStep,
    FastTextDataLoaders,
    LazyCheckpoint,
    SaveCheckpoint,
    sequence_classifier_learner,
)
from fastai_lmfast.pretrained.encoder import head_layers
from fastai_lmfast.pretrained.head import places_by_label


def learner(df=DF, model=None, data=None, **options):
    dls = FastTextDataLoaders.from_df(df, **{"tok_tfm": bert_tok(), "bs": 8, "seed": 0} | (data or {}))
    return sequence_classifier_learner(dls, model or bert(), **options).remove_cb(fa.ProgressCallback)


texts = st.lists(st.sampled_from(WORDS[:-1]), min_size=1, max_size=20).map(" ".join)


@settings(max_examples=12)
@given(st.lists(st.tuples(texts, texts), min_size=1, max_size=5), st.booleans(), st.sampled_from(["left", "right"]))
def test_the_model_gets_the_tokenizers_own_input(pairs, is_pair, side):
    tok, seen = bert_tok(truncation_side=side), []
    pairs = [*pairs, ("a [SEP] oar", "sail")] * 2
    df = pd.DataFrame(pairs, columns=["text", "other"]).assign(label="a", is_valid=np.arange(len(pairs)) > 0)
    df = pd.concat([df[:1].assign(label="b"), df], ignore_index=True)
    data = {"tok_tfm": tok, "text_col": ["text", "other"][: 1 + is_pair], "label_col": "label", "valid_col": "is_valid"}
    learn = learner(df, data=data | {"bs": 2, "val_bs": 99})
    learn.model.bert.register_forward_pre_hook(lambda m, args, named: seen.append((args[0], named)), with_kwargs=True)
    learn.validate()
    expected = tok([o if is_pair else o[0] for o in pairs[1:]], padding=True, truncation=True)
    ((ids, named),) = seen
    types = torch.zeros_like(ids) if named["token_type_ids"] is None else named["token_type_ids"]
    rows = zip(ids.tolist(), named["attention_mask"].tolist(), types.tolist())
    assert sorted(rows) == sorted(zip(expected.input_ids, expected.attention_mask, expected.token_type_ids))


def test_fastais_whole_workflow(capsys):
    dls = FastTextDataLoaders.from_df(DF, tok_tfm=bert_tok(), bs=8, seed=0)
    learn = sequence_classifier_learner(dls, bert(), metrics=fa.accuracy, cbs=FastStep())
    before = [p.clone() for p in learn.model.parameters()]
    learn.freeze()
    learn.fit(1, 1e-2, cbs=DataFraction(0.5))
    changed = [n for (n, p), old in zip(learn.model.named_parameters(), before) if not torch.equal(p, old)]
    assert {name.rpartition(".")[0] for name in changed} == {"bert.pooler.dense", "classifier"}
    learn.lr_find(num_it=15, show_plot=False, suggest_funcs=None)
    learn.fine_tune(12, 1e-2, lr_mult=1, cbs=SaveCheckpoint("run"))
    learn.calibrate()
    learn.fit(1, 0, cbs=SaveCheckpoint("run"))
    assert learn.validate()[1] == 1
    learn.show_results(max_n=2)
    interp = fa.ClassificationInterpretation.from_learner(learn)
    assert np.trace(interp.confusion_matrix()) == len(dls.valid_ds)
    interp.plot_top_losses(2)
    probs = learn.get_preds(dl=dls.test_dl(NEW))[0].numpy()  # by the loaders that it was given
    assert learn.predict(NEW[0])[0] == "tree"
    learn.save_pretrained("folder")
    learn.export()
    assert by_pipeline("folder", NEW) == pytest.approx(probs, abs=1e-5)
    assert fa.load_learner("export.pkl").predict(NEW[2])[2].numpy() == pytest.approx(probs[2], abs=1e-5)
    for source in "run", "folder", "export.pkl":
        assert Classifier.open(source).predict(NEW).filter(like="p_").to_numpy() == pytest.approx(probs, abs=1e-5)
    assert learner(model=bert(1), metrics=fa.accuracy, cbs=LazyCheckpoint("run")).validate()[1] == 1


def test_resuming_is_bit_for_bit():
    def fitted(folder, *cbs):
        (learn := learner()).fit_one_cycle(2, 1e-2, cbs=[SaveCheckpoint(folder, every=1), *cbs])
        return torch.nn.utils.parameters_to_vector(learn.model.parameters())

    with pytest.raises(Crash):
        fitted("run", CrashAfterStep(6))
    assert torch.equal(fitted("run"), fitted("other"))


@pytest.mark.parametrize("kind", ["several", "number", "pair"])
def test_other_kinds_of_data_give_what_the_pipeline_gives(kind):
    df, new, data = DF, NEW, {}
    if kind == "several":
        df, data = DF.assign(label=DF.label + ["", " short"] * (len(DF) // 2)), {"label_delim": " "}
    elif kind == "number":
        df, data = DF.assign(label=DF.text.str.len() / 10), {"y_block": fa.RegressionBlock}
    else:
        df, new, data = DF.assign(other="a bun"), [(o, "flour") for o in NEW], {"text_col": ["text", "other"]}
    (learn := learner(df, data=data)).fit(1, 1e-2, cbs=SaveCheckpoint("run"))
    (opened := Classifier.open("run")).export("folder")
    expected = learn.get_preds(dl=learn.dls.test_dl(new))[0].numpy()
    columns = opened.predict(new).filter(regex="^p_" if opened.labels else "label").to_numpy()
    assert columns == pytest.approx(expected, abs=1e-5)
    given = [{"text": a, "text_pair": b} for a, b in new] if kind == "pair" else new
    assert by_pipeline("folder", given) == pytest.approx(expected, abs=1e-5)
    assert Classifier.open("folder").predict(new).equals(opened.predict(new))


@pytest.mark.parametrize("family", ["distilbert", "xlm-roberta", "electra", "modernbert"])
def test_a_head_is_fitted_on_other_families(family):
    sizes = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "initializer_range": 0.1}
    config = transformers.AutoConfig.for_model(family, vocab_size=len(WORDS), pad_token_id=0, **sizes)
    torch.manual_seed(0)
    tok = bert_tok(model_input_names=["input_ids", "attention_mask"])
    learn = learner(model=transformers.AutoModel.from_config(config), data={"tok_tfm": tok}, metrics=fa.accuracy)
    learn.fit_head()
    assert learn.validate(0)[1] == 1
    loss = learn.validate()[0]
    learn.calibrate()
    assert learn.validate()[0] != loss


def test_wrong_data_is_refused():
    with pytest.raises(ValueError, match="tok_tfm"):
        learner(data={"tok_tfm": None})
    with pytest.raises(ValueError, match="past the model's limit of 24"):
        learner(max_len=25)
    with pytest.raises(TypeError, match="classifier's loaders"):
        learner(data={"is_lm": True, "seq_len": 4, "bs": 2})


@given(st.lists(st.integers(0, 3), min_size=1, max_size=80), st.integers(0, 9))
def test_a_fold_keeps_each_labels_share(labels, seed):
    is_held = places_by_label(labels, np.arange(len(labels)), seed) % 5 == 0
    assert all(abs(np.sum(np.array(labels)[is_held] == o) - labels.count(o) / 5) < 1 for o in labels)


def test_fine_tune_leaves_a_fitted_head_no_worse():
    (learn := learner(metrics=fa.accuracy)).fit_head()
    loss, accuracy = learn.validate()
    learn.fine_tune(2)
    assert list(learn.validate()) == pytest.approx([loss, accuracy], abs=0.05)


def test_calibrating_leaves_out_copies_of_training_rows():
    df = pd.concat([DF.assign(held=DF.index % 3 == 0), DF[:20].assign(held=True)], ignore_index=True)
    (learn := learner(df, data={"valid_col": "held"})).fit_head()
    with pytest.warns(UserWarning, match=r"without \d+ validation rows that the training rows repeat"):
        learn.calibrate()


@pytest.mark.parametrize("is_encoder", [True, False])
def test_a_learner_opens_as_a_classifier_without_a_file(is_encoder):
    learn = learner() if is_encoder else classifier(FastTextDataLoaders.from_df(DF, bs=8, rules=[str.upper]))
    expected, opened = learn.get_preds(dl=learn.dls.test_dl(NEW))[0].numpy(), Classifier.open(learn)
    learn.fit(1, 0.1)
    assert probs_in(opened.predict(NEW)) == pytest.approx(expected, abs=1e-5)
    assert os.listdir() == ["cache"]
    with pytest.warns(UserWarning, match=f"trained on {len(learn.dls.train_ds)} of these"):
        opened.evaluate(DF, "label")


@pytest.mark.parametrize("family", ["bert", "mpnet", "albert", "distilbert"])
def test_a_sentence_encoders_declared_pooling_and_length_are_followed(family):
    sizes = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
    config = transformers.AutoConfig.for_model(family, vocab_size=len(WORDS), pad_token_id=0, **sizes)
    (encoder := transformers.AutoModel.from_config(config).eval()).save_pretrained("encoder")
    (tok := bert_tok(model_input_names=["input_ids", "attention_mask"])).save_pretrained("encoder")
    Path("encoder/modules.json").write_text('[{"path": "1_Pooling", "type": "sentence_transformers.models.Pooling"}]')
    Path("encoder/1_Pooling/config.json").mk_write('{"pooling_mode_mean_tokens": true}')
    Path("encoder/sentence_bert_config.json").write_text('{"max_seq_length": 9}')
    (learn := learner(model="encoder", data={"tok_tfm": "encoder"})).fit_head()
    seen, first_layer = [], next(m for m in head_layers(learn.model)[0].modules() if isinstance(m, torch.nn.Linear))
    with first_layer.register_forward_pre_hook(lambda module, inputs: seen.append(inputs[0])):
        learn.predict(NEW[2])
    mean = encoder(**tok(NEW[2], truncation=True, max_length=9, return_tensors="pt")).last_hidden_state.mean(1)
    torch.testing.assert_close(seen[-1], mean)
    learn.save_pretrained("export")
    with pytest.raises(ValueError, match="lmfast"):  # it would pool another way
        transformers.pipeline("text-classification", "export")
    assert "Classifier.open" in Path("export/README.md").read_text()
    expected = learn.get_preds(dl=learn.dls.test_dl(NEW))[0].numpy()
    assert probs_in(Classifier.open("export").predict(NEW)) == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("config_pad", [None, 1, 7])
@pytest.mark.parametrize("pad_token", [None, "<s>"])
def test_a_decoder_gives_the_pipelines_scores_whatever_its_pad_ids(config_pad, pad_token):
    (tok := chat_tok()).pad_token = pad_token
    config = llama(len(tok), pad_token_id=config_pad, initializer_range=0.5).config
    transformers.LlamaForSequenceClassification(config).save_pretrained("decoder")
    tok.save_pretrained("decoder")
    texts = ["a sail", "the boat the boat", "wave</s>", "wave<s>"]
    assert probs_in(Classifier.open("decoder").predict(texts)) == pytest.approx(by_pipeline("decoder", texts), abs=1e-5)


def test_a_model_that_needs_left_padding_is_refused():
    config = transformers.XLNetConfig(vocab_size=len(WORDS), d_model=8, n_layer=1, n_head=2, d_inner=8)
    with pytest.raises(ValueError, match="padded on the left"):
        learner(model=transformers.XLNetModel(config))


@posix_only("resource limits")
@pytest.mark.slow
def test_an_export_to_a_full_disk_says_so():
    script = """
        import resource
        from test_learner import Classifier, learner
        classifier = Classifier.open(learner())
        resource.setrlimit(resource.RLIMIT_FSIZE, (10**4, 10**4))
        try:
            classifier.export("export")
        except Exception as e:
            print(type(e).__name__, e)
    """
    assert re.match("CheckpointError Can't write in .* Free some space", run(script))
