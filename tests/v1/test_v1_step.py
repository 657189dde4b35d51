"""FastStep under fastai 1."""

from functools import partial

import fastai.text as fa
import pandas as pd
import pytest
import torch
from helpers import TESTS, sentences

from fastai_lmfast import generate
from fastai_lmfast.step import loss as fused
from fastai_lmfast.v1 import DataFraction, FastClasDataBunch, FastLMDataBunch, FastStep, LazyCheckpoint
from fastai_lmfast.v1.lists import preprocessor_for_prompts

TINY = {"emb_sz": 8, "n_hid": 12, "n_layers": 2}
DF = pd.DataFrame({"label": [i % 2 for i in range(120)], "text": sentences()})


def learner(*callback_fns, kind="lm", **options):
    fa.np.random.seed(0)
    bunch = FastLMDataBunch if kind == "lm" else FastClasDataBunch
    data = bunch.from_df(".", DF[:100], DF[100:], bs=4, **({"bptt": 10} if kind == "lm" else {}))
    torch.manual_seed(0)
    options |= {"pretrained": False, "callback_fns": list(callback_fns), "silent": True}
    if kind == "lm":
        return fa.language_model_learner(data, fa.AWD_LSTM, fa.awd_lstm_lm_config | TINY, **options)
    return fa.text_classifier_learner(data, fa.AWD_LSTM, config=fa.awd_lstm_clas_config | TINY, **options)


def weights(learn):
    return torch.cat([p.detach().flatten() for name, p in learn.model.named_parameters() if "hh_l0" not in name[-5:]])


@pytest.fixture
def heads(monkeypatch):
    "The number of tokens in each fused loss."
    sizes, real = [], fused._loss_and_gradients
    monkeypatch.setattr(fused, "_loss_and_gradients", lambda *args: sizes.append(len(args[1])) or real(*args))
    return sizes


@pytest.mark.parametrize("fuses_lstm", [False, True])
def test_the_updates_and_the_metrics_are_stocks(fuses_lstm, heads, monkeypatch, capsys):
    monkeypatch.setattr("fastai_lmfast.step.layers.MIN_WORK", 0 if fuses_lstm else 1 << 60)
    monkeypatch.setattr("fastai_lmfast.step.layers.beats_torch_in_float32", lambda *_: True)

    def fitted(*callback_fns):
        learn = learner(*callback_fns, metrics=[fa.accuracy, fa.Perplexity()], clip=0.5)
        learn.freeze()
        learn.fit_one_cycle(1, 1e-2)
        learn.unfreeze()
        learn.fit_one_cycle(2, slice(1e-3, 1e-2), callbacks=[DataFraction(learn, 0.5)])
        return learn, [*map(float, learn.recorder.metrics[-1] + learn.recorder.val_losses + learn.recorder.losses)]

    (ours, our_table), (stock, table) = fitted(FastStep), fitted()
    torch.testing.assert_close(weights(ours), weights(stock), atol=2e-4, rtol=0)
    assert our_table == pytest.approx(table, rel=1e-4)
    assert len(heads) == len(ours.data.train_dl) + len(ours.recorder.losses) + 3 * len(ours.data.valid_dl)
    assert "FastStep" not in capsys.readouterr().out


def test_a_classifiers_updates_are_stocks():
    def fitted(*callback_fns):
        (learn := learner(*callback_fns, kind="classifier", opt_func=torch.optim.SGD)).fit(1, 1e-3)
        return weights(learn)

    torch.testing.assert_close(fitted(FastStep), fitted(), atol=1e-4, rtol=0)


def test_a_fused_lstm_in_bfloat16_follows_stock(monkeypatch):
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: True)
    monkeypatch.setattr("fastai_lmfast.step.layers.MIN_WORK", 0)

    def update(*callback_fns):
        start = weights(learn := learner(*callback_fns, opt_func=torch.optim.SGD))
        learn.fit(1, 1e-1)
        return weights(learn) - start

    ours, stock = update(partial(FastStep, bf16=True)), update()
    assert 0 < (ours - stock).norm() < 0.02 * stock.norm()


@pytest.mark.parametrize("bf16", [False, True])
def test_negatives_learn_and_validation_is_exact(bf16, heads, monkeypatch):
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: True)
    learn = learner(partial(FastStep, negatives=2, bf16=bf16))
    before = learn.validate()[0]
    learn.lr_find(num_it=5)
    learn.fit_one_cycle(2, 3e-2)
    assert len(set(heads)) == 2
    assert learn.recorder.val_losses[-1] == pytest.approx(learn.validate()[0], rel=0.02 if bf16 else 1e-3)
    assert learn.recorder.val_losses[-1] < before - 0.1


class ByName(fa.Callback):
    def on_batch_end(self, last_output, **kwargs):
        self.seen = last_output.max()


class ByKey(fa.Callback):
    def on_loss_begin(self, **state):
        return {"last_" + "output": 2 * next(value for key, value in state.items() if key.endswith("output"))[0]}


@pytest.mark.parametrize("reader", [ByName, ByKey])
def test_a_callback_that_needs_the_logits_gets_the_plain_step_with_one_notice(reader, capsys):
    def fitted(*callback_fns):
        learn = learner(*callback_fns)
        learn.callbacks = learn.callbacks[: reader is ByName]  # `ByKey` takes `RNNTrainer`'s place
        learn.model.reset()
        learn.fit(2, 1e-2, callbacks=[reader()])
        return weights(learn)

    torch.testing.assert_close(fitted(partial(FastStep, negatives=2)), fitted(), atol=2e-4, rtol=0)
    assert capsys.readouterr().out.count("needs the logits") == 1


def test_an_interrupted_fit_leaves_no_patch_and_an_export_has_no_trace():
    class Interrupt(fa.Callback):
        def on_batch_begin(self, iteration, **kwargs):
            if iteration == 2:
                raise KeyboardInterrupt

    learn = learner(partial(FastStep, negatives=2))
    learn.callbacks += [FastStep(learn), LazyCheckpoint(learn, learner().model.state_dict())]
    with pytest.raises(KeyboardInterrupt):
        learn.fit(1, callbacks=[Interrupt()])
    assert type(learn.loss_func) is fa.FlattenedLoss
    assert not any("forward" in vars(module) for module in learn.model.modules())
    learn.callbacks.pop()
    learn.export()
    assert b"fastai_lmfast" not in (learn.path / "export.pkl").read_bytes()
    assert fa.load_learner(".").predict("the cat", 3).startswith("the cat")


def test_generate_continues_from_a_learner_a_stock_one_and_an_export():
    (learn := learner(FastStep)).fit(2, 3e-2)
    learn.export()
    text = generate(learn, "the cat", 6, temperature=0)
    learn.model.reset()
    probs = learn.pred_batch(batch=learn.data.one_item("the cat"))[0, -1]
    assert text.split()[2] == learn.data.vocab.itos[1 + probs[1:].argmax()]
    assert generate(fa.load_learner("."), "the cat", 6, temperature=0) == text
    assert generate("export.pkl", "the cat", 6, temperature=0) == text


class Meddling(fa.LearnerCallback):
    "Changes the loss's arguments, and scores the model, in the middle of a fit."

    def on_batch_end(self, iteration, train, **kwargs):
        if train and iteration == 3:
            self.learn.loss_func.func.ignore_index = 2
            self.learn.seen = self.learn.get_preds()[0], self.learn.validate()[0]
            self.learn.model.train(), self.learn.model.reset()


def test_a_callback_may_change_the_loss_and_score_the_model(heads):
    def fitted(*callbacks):
        learn = learner()
        learn.callbacks += [callback(learn) for callback in callbacks]
        learn.fit(1, 1e-2, callbacks=[Meddling(learn)])
        return learn, (weights(learn), learn.seen[0], torch.as_tensor(learn.seen[1]))

    (learn, ours), (_, stock) = fitted(FastStep), fitted()
    torch.testing.assert_close(ours, stock, atol=2e-4, rtol=1e-3)
    assert len(heads) == len(learn.data.train_dl) + len(learn.data.valid_dl)


def test_generate_continues_a_text_that_ends_with_xxeos_or_is_in_pieces():
    pytest.importorskip("sentencepiece")
    for processor in None, [fa.SPProcessor.load(TESTS / "faults/pieces_export")]:
        if processor:
            data = (
                fa.TextList.from_df(DF, cols="text", processor=processor)
                .split_by_rand_pct()
                .label_for_lm()
                .databunch(bs=4, bptt=10)
            )
        else:
            data = FastLMDataBunch.from_df(".", DF[:100], DF[100:], bs=4, bptt=10, include_eos=True)
        learn = fa.language_model_learner(data, fa.AWD_LSTM, fa.awd_lstm_lm_config | TINY, pretrained=False)
        prompt = preprocessor_for_prompts(data.valid_ds).encode_prompt("the cat")
        assert "xxeos" not in data.vocab.textify(prompt)
        assert len(generate(learn, "the cat", 9, seed=0)) > len("the cat")
