import json
import shutil
from functools import partial
from itertools import cycle, pairwise
from pathlib import Path

import fastai.text.all as fa
import numpy as np
import pandas as pd
import pytest
import torch
from helpers import TESTS, WORDS, articles_of, run, sentences
from learners import Crash, CrashAt, lm
from tiny import IS_TRANSFORMERS_4
from tiny_causal import NAME, tiny, tiny_dls, tiny_tok
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedTokenizerFast

from fastai_lmfast import (
    Checkpoint,
    CheckpointError,
    DataFraction,
    FastLMDataLoaders,
    FastStep,
    LazyCheckpoint,
    SaveCheckpoint,
    TokenStore,
    build_store,
    causal_lm_learner,
)
from fastai_lmfast.cli.main import main
from fastai_lmfast.text.huggingface_spec import HuggingFaceEngine
from fastai_lmfast.text.kinds import spec_of

HARD = json.loads((TESTS / "hard_texts.json").read_text())


def test_ids_are_the_tokenizers_with_an_end_of_text(tok):
    texts = [*sentences(20), "Zoë 😀\n two " * 600]
    tok(texts, truncation=True, max_length=8)  # this sticks to its backend
    store = TokenStore.open(build_store(texts, tok=tok).path)
    assert articles_of(store) == [[*tok(text).input_ids, tok.eos_token_id] for text in texts]
    assert store.vocab == tok.convert_ids_to_tokens(range(len(tok)))
    assert store.preprocessor.encode(texts[0]) == store[0].tolist()
    assert store.preprocessor.decode(store[-1][:-1]) == texts[-1]
    assert build_store(texts, tok=tok.backend_tokenizer).identity == store.identity


class Logits(fa.Callback):
    def after_pred(self):
        self.learn.pred = self.pred.logits


@pytest.mark.slow
def test_distilgpt2_fine_tunes(tok):
    dls = FastLMDataLoaders.from_store(build_store(sentences(15), tok=tok), bs=2, seq_len=32)
    learn = fa.Learner(dls, AutoModelForCausalLM.from_pretrained(NAME), fa.CrossEntropyLossFlat(), cbs=Logits)
    before = learn.validate()[0]
    learn.fit(1, 2e-4)
    assert learn.validate()[0] < before - 1
    saved = Checkpoint.save("ck", learn.model, preprocessor=dls.preprocessor)
    assert saved.get_preprocessor().decode(tok("Hello there").input_ids) == "Hello there"


@pytest.mark.parametrize("kind", ["gpt2", "llama", "qwen2"])
def test_an_isolated_articles_logits_are_those_of_the_article_alone(kind):
    learn = causal_lm_learner(tiny_dls(), model := tiny(kind), isolate_articles=True)
    x, positions, _ = batch = learn.dls.valid.one_batch()
    logits = learn.get_preds(dl=[batch], act=fa.noop)[0]
    assert (positions == 0).sum() > len(x)
    for row in range(len(x)):
        for start, end in pairwise([*(positions[row] == 0).nonzero()[:, 0].tolist(), x.shape[1]]):
            alone = model(torch.tensor([x[row, start:end].tolist()])).logits[0]
            torch.testing.assert_close(logits[row, start:end].as_subclass(torch.Tensor), alone, atol=1e-4, rtol=1e-4)
    learn.show_batch()
    learn.show_results()
    assert len(learn.get_preds()[0]) == 4


@pytest.mark.parametrize("recomputes", [False, True])
def test_gpt2s_gelu_keeps_less_for_the_same_weights(recomputes):
    def fit(*cbs):
        learn, kept = causal_lm_learner(tiny_dls(), model := tiny(), cbs=list(cbs), opt_func=fa.SGD), []
        if recomputes:
            model.gradient_checkpointing_enable()
        with torch.autograd.graph.saved_tensors_hooks(lambda t: kept.append(t.shape) or t, fa.noop):
            learn.fit(1, 1e-2)
        assert not any("forward" in vars(layer) for layer in model.modules())
        return model.state_dict(), kept.count((4, 32, 64))  # the widest layer

    (ours, our_count), (plain, plain_count) = fit(FastStep()), fit()
    torch.testing.assert_close(ours, plain, atol=1e-6, rtol=0)
    assert recomputes or 0 < 4 * our_count <= plain_count


@pytest.mark.parametrize("kind", ["gpt2", "llama", "gemma2"])
def test_the_callbacks_work_and_a_run_resumes_exactly(kind, capsys):
    def fit(*cbs):
        learn = causal_lm_learner(tiny_dls(), tiny(kind), isolate_articles=True, cbs=[DataFraction(0.8), *cbs])
        learn.fine_tune(2, 1e-3)
        return learn.model.state_dict()

    expected = fit(FastStep())
    assert ("does more" in capsys.readouterr().out) == (kind == "gemma2")
    torch.testing.assert_close(fit(), expected, atol=2e-5, rtol=0)
    with pytest.raises(Crash):
        fit(FastStep(), SaveCheckpoint("run", every=1), CrashAt(6))
    torch.testing.assert_close(fit(FastStep(), SaveCheckpoint("run")), expected, atol=0, rtol=0)
    assert list(Checkpoint.open("run").weights) == list(expected)


def test_what_does_not_fit_is_refused_before_training():
    causal_lm_learner(tiny_dls(), tiny()).save_pretrained("saved")
    other = FastLMDataLoaders.from_files(sentences(40), tok=tiny_tok(WORDS[::-1]), bs=4, seq_len=32)
    for dls, model, options, message in [
        (tiny_dls(), tiny("bloom"), {"isolate_articles": True}, "doesn't keep articles apart"),
        (tiny_dls(), tiny(vocab_size=9), {}, "tokenizer is not the model's"),
        (other, "saved", {}, "tokenizer is not the model's.*tok='saved'"),
        (tiny_dls(seq_len=65), tiny(), {}, "seq_len=65 is past the model's context of 64"),
    ]:
        with pytest.raises(ValueError, match=message):
            causal_lm_learner(dls, model, **options)


def test_a_sharded_folder_opens_without_reading_weights_or_importing_torch(capsys):
    learn = causal_lm_learner(tiny_dls(), model := tiny("llama"))
    learn.save_pretrained("saved")
    Path("saved/model.safetensors").unlink()
    model.save_pretrained("saved", max_shard_size="8KB")
    script = """
        import sys
        from fastai_lmfast import Checkpoint
        opened = Checkpoint.open("saved")
        ids = opened.get_preprocessor().encode("the cat")
        print(len(opened.weights), ids, {"torch", "transformers"} & set(sys.modules))
    """
    assert run(script) == f"{len(model.state_dict())} [2, 4, 0] set()\n"
    lazy = causal_lm_learner(tiny_dls(), tiny("llama", initializer_range=0.1), cbs=LazyCheckpoint("saved"))
    assert lazy.validate() == learn.validate()
    assert [main(["info", "saved"]), main(["verify", "saved"]), main(["generate", "saved", "the cat"])] == [0, 0, 0]
    assert "llama" in capsys.readouterr().out
    (shard := sorted(Path("saved").glob("*.safetensors"))[1]).unlink()
    for use in Checkpoint.open, partial(causal_lm_learner, tiny_dls()):
        with pytest.raises(CheckpointError, match=f"lacks 1 of 4 shards, first {shard.name}"):
            use("saved")


def test_the_command_trains_a_model_and_generates_from_its_run(capsys):
    causal_lm_learner(tiny_dls(), tiny()).save_pretrained("saved")
    Path("t.txt").write_text("\n".join(sentences(60)))
    flags = ["--articles", "line", "--model", "saved", "--epochs", "1", "--bs", "4", "--out", "run", "--prompt", "the"]
    assert main(["train", "t.txt", *flags]) == 0
    trained = capsys.readouterr().out
    shutil.rmtree("saved")
    assert main(["generate", "run", "the", "--words", "60"]) == 0
    assert trained.endswith(text := capsys.readouterr().out)
    assert text.startswith("the")
    assert len(text.split()) <= 61
    assert Checkpoint.open("run").record["fits"][0]["lr"] == 1e-4


def test_distilgpt2_goes_the_whole_way_round(tok):
    dls = FastLMDataLoaders.from_files(sentences(20), tok=NAME, bs=2, seq_len=32)
    assert dls.train.store.path == build_store(sentences(20), tok=tok).path
    learn = causal_lm_learner(dls, NAME, cbs=FastStep())
    before = learn.validate()[0]
    learn.fit(1, 2e-4)
    assert learn.validate()[0] < before - 1
    own = learn.model.eval().generate(**tok("The cat", return_tensors="pt"), max_new_tokens=5, do_sample=False)
    assert learn.predict("The cat", 5, temperature=0) == tok.decode(own[0], skip_special_tokens=True)
    learn.save_pretrained("saved")
    ids = AutoTokenizer.from_pretrained("saved")("The cat sat", return_tensors="pt").input_ids
    assert torch.equal(AutoModelForCausalLM.from_pretrained("saved")(ids).logits, learn.model.eval()(ids).logits)
    with pytest.raises(ValueError, match="tokenizer is not the model's"):
        causal_lm_learner(tiny_dls(), learn.model)


def test_gigatoken_gives_the_same_ids_and_is_dropped_if_not(tok, monkeypatch):
    pytest.importorskip("gigatoken")
    texts = [f"{text} {hard}" for text, hard in zip(sentences(5000), cycle(HARD))]
    expected = [[*ids, tok.eos_token_id] for ids in tok(texts).input_ids]
    assert spec_of(tok).engine(is_small=False)._fast
    assert articles_of(build_store(texts, "fast", tok=tok)) == expected
    honest = HuggingFaceEngine._by_gigatoken
    monkeypatch.setattr(
        HuggingFaceEngine, "_by_gigatoken", lambda self, texts: honest(self, [t.replace("cat", "cot") for t in texts])
    )
    with pytest.warns(UserWarning, match="disagree"):
        assert articles_of(build_store(texts, "slow", tok=tok)) == expected


def test_a_tokenizers_own_options_and_other_ways_in(tok):
    text, eos = "a<|endoftext|>b", tok.eos_token_id
    for options in {"split_special_tokens": True}, {"add_bos_token": True}:
        other = AutoTokenizer.from_pretrained(NAME, **options)
        is_ignored = IS_TRANSFORMERS_4 and "add_bos_token" in options
        assert is_ignored or other(text).input_ids != tok(text).input_ids
        store = TokenStore.open(build_store([text], tok=other).path)
        assert articles_of(store) == [[*other(text).input_ids, eos]] == [store.preprocessor.encode(text)]
    store = build_store(pd.DataFrame({"q": ["Why?"], "a": ["Because."]}), text_col=["q", "a"], tok=tok)
    assert store.preprocessor.decode(store[0][:-1]) == "Why? Because."
    assert TokenStore.from_ids([tok("Hi there").input_ids], vocab=tok).summary()["sample"] == "Hi there"
    with pytest.raises(TypeError, match="from_ids"):
        build_store([text], tok=type("Encoding", (), {"__module__": "tiktoken.core"})())
    np.array([*tok("Hi").input_ids, eos] * 2, np.uint16).tofile("train.bin")
    assert TokenStore.from_token_files("train.bin", tok=NAME).lengths.tolist() == [2, 2]


def test_fastais_own_predict_gives_text(tok):
    predicted = lm(FastLMDataLoaders.from_files(sentences(40), tok=tok, bs=2)).predict("The cat sat", 5, no_bar=True)
    assert predicted.startswith("The cat sat")
    assert "Ġ" not in predicted


def test_summary_sampling_in_a_callback_and_the_users_tokenizer():
    tok = PreTrainedTokenizerFast(tokenizer_object=tiny_tok(), eos_token="</s>", pad_token="?", chat_template="x")
    learn, samples = (
        causal_lm_learner(FastLMDataLoaders.from_files(sentences(40), tok=tok, bs=4, seq_len=32), tiny()),
        [],
    )
    assert "Total params" in learn.summary()
    learn.fit(1, cbs=fa.Callback(after_step=lambda self: samples.append(self.learn.predict("the", 2))))
    lengths = {len(sample.split()) for sample in samples}
    if IS_TRANSFORMERS_4:  # with this seed, a sample there has no new words
        lengths.discard(1)
    assert lengths == {3}
    learn.save_pretrained("saved")
    again = AutoTokenizer.from_pretrained("saved")
    assert (again.pad_token, again.chat_template) == ("?", "x")
