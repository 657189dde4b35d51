"""Start tokens, chat text, half precision and LoRA. The standard is the tokenizer's and the model's own result."""

import copy
import json
import shutil
from pathlib import Path

import fastai.text.all as fa
import pytest
import torch
from helpers import TESTS, articles_of, sentences
from learners import Crash, CrashAt
from peft import LoraConfig, PeftModel, PromptTuningConfig, get_peft_model
from tiny import IS_TRANSFORMERS_4
from tiny_causal import BLOCKS, CONFIGS, NAME, tiny, tiny_dls, tiny_tok
from tokenizers.processors import TemplateProcessing
from transformers import AutoModelForCausalLM, AutoTokenizer, BertConfig, BertForMaskedLM, BertLMHeadModel

from fastai_lmfast import (
    Checkpoint,
    CheckpointError,
    FastLMDataLoaders,
    FastStep,
    SaveCheckpoint,
    TokenStore,
    build_store,
    causal_lm_learner,
    generate,
)
from fastai_lmfast.cli.main import main

CONFIGS |= {"gemma": BLOCKS | {"head_dim": 8, "pad_token_id": 0}, "gpt_neox": BLOCKS}
KINDS, CHAT, BOS = (
    ["llama", "qwen2", "gemma", "gpt_neox"],
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    TESTS / "faults/bos_tokenizer",
)
IDS = torch.tensor([[2, 4, 6, 8, 3]])


def with_lora(model, **options):
    return get_peft_model(model, LoraConfig(r=2, target_modules="all-linear", task_type="CAUSAL_LM", **options))


def scores(model):
    with torch.no_grad():
        return model.eval()(input_ids=IDS).logits.float()


def test_an_article_has_the_tokenizers_start_and_one_end():
    texts = ["the sail", "<s> the sail </s>", "<s><s>the sail</s>\n</s>\n"]
    for tok in BOS, AutoTokenizer.from_pretrained(BOS):
        preprocessor = (store := TokenStore.open(build_store(texts, tok=tok).path)).preprocessor
        assert articles_of(store) == [[1, 3, 4, 2]] * 3 == list(map(preprocessor.encode, texts))
    assert [preprocessor.encode_prompt(text) for text in ("the", "<s> the </s>")] == [[1, 3], [1, 3, 2]]
    tok = tiny_tok()
    tok.post_processor = TemplateProcessing("? a $A a </s>", special_tokens=[("?", 1), ("a", 3), ("</s>", 0)])
    assert articles_of(build_store(["the cat"], tok=tok)) == [tok.encode("the cat").ids]


def test_gigatoken_is_not_trusted_with_rare_letters_before_an_apostrophe():
    tok = AutoTokenizer.from_pretrained(NAME)
    texts = [f"{'so far, so good. ' * 40}{chr(code)}'s" for code in range(0x10100, 0x1F000, 13)]
    assert articles_of(build_store(texts, tok=tok)) == [[*ids, tok.eos_token_id] for ids in tok(texts).input_ids]


@pytest.mark.parametrize("has_lora", [False, True])
@pytest.mark.parametrize("kind", KINDS)
def test_the_loss_is_the_models_and_what_is_saved_is_what_was_trained(kind, has_lora, capsys):
    base = copy.deepcopy(model := tiny(kind))
    learn = causal_lm_learner(tiny_dls(), with_lora(model) if has_lora else model, cbs=FastStep())
    x, y = (t.as_subclass(torch.Tensor) for t in learn.dls.valid.one_batch())
    whole = torch.cat([x, y[:, -1:]], 1)
    assert learn.validate(dl=[(x, y)])[0] == pytest.approx(learn.model(input_ids=whole, labels=whole).loss.item())
    learn.fine_tune(1, 1e-2, cbs=SaveCheckpoint("run"))
    assert "FastStep" not in capsys.readouterr().out
    assert not has_lora or all("lora_" in name for name, p in learn.model.named_parameters() if p.requires_grad)
    learn.save_pretrained("saved")
    expected = scores(learn.model)
    assert not torch.allclose(scores(base), expected, atol=1e-3)
    again = [
        AutoModelForCausalLM.from_pretrained("saved"),
        *([PeftModel.from_pretrained(base, "saved")] if has_lora else []),
    ]
    for model in again:
        torch.testing.assert_close(scores(model), expected, atol=1e-4, rtol=0)
    assert len({generate(source, "the cat", 9, seed=1) for source in (learn, "run", "saved")}) == 1


def test_a_lora_run_resumes_exactly_and_holds_its_base_once(capsys):
    def fit(*cbs):
        fa.set_seed(0)
        learn = causal_lm_learner(tiny_dls(), with_lora(tiny("llama"), lora_dropout=0.1), cbs=[FastStep(), *cbs])
        learn.fine_tune(2, 1e-2)
        return learn

    with pytest.raises(Crash):
        fit(SaveCheckpoint("run", every=1), CrashAt(6))
    resumed = fit(SaveCheckpoint("run", monitor="valid_loss"))
    torch.testing.assert_close(resumed.model.state_dict(), fit().model.state_dict(), atol=0, rtol=0)
    (base,) = Path("run").glob("base-*")
    for folder in set(Path("run").glob("[!.]*")) - {base}:  # on Windows a hidden folder may wait to be removed
        assert all("lora_" in name for name in Checkpoint.open(folder / "weights.safetensors").weights)
    assert set(Checkpoint.open(Checkpoint.open("run").to_bytes()).weights) == set(resumed.model.state_dict())
    resumed.save_pretrained("adapter")
    assert [main([command, path]) for command in ("info", "verify") for path in ("run", "adapter")] == [0] * 4
    assert "LORA" in capsys.readouterr().out
    shutil.rmtree("adapter/base")
    assert main(["generate", "adapter", "the"]) == 1


@pytest.mark.parametrize("lora", [None, {}, {"modules_to_save": ["lm_head"]}])
def test_whatever_trains_has_float32_weights(lora, capsys):
    model = tiny("llama").bfloat16()
    model = model if lora is None else with_lora(model, **lora)
    learn = causal_lm_learner(tiny_dls(), model, isolate_articles=True, cbs=FastStep())
    before = {name: p.clone() for name, p in model.named_parameters() if p.requires_grad and "embed" not in name}
    learn.fit(1, 1e-4)
    assert {p.dtype for p in before.values()} == {torch.float32}
    assert all((model.get_parameter(name) != p).float().mean() > 0.95 for name, p in before.items())
    assert capsys.readouterr().out.count("to float32") == (lora != {})
    assert (model.get_input_embeddings().weight.dtype == torch.bfloat16) == (lora == {})
    learn.remove_cb(FastStep).fit(1)


def test_what_cannot_be_right_is_refused():
    kind = BertLMHeadModel if IS_TRANSFORMERS_4 else BertForMaskedLM  # there the masked one can't be called as ours are
    bert = kind(BertConfig(vocab_size=40, hidden_size=16, num_hidden_layers=1, num_attention_heads=2))
    flash = tiny("llama")
    flash.config._attn_implementation_internal = "flash_attention_2"
    for model, message in (
        (bert, "trained on the answers"),
        (tiny("bloom").bfloat16(), "keep articles apart"),
        (flash, "FlashAttention"),
    ):
        with pytest.raises(ValueError, match=message):
            causal_lm_learner(tiny_dls(), model, isolate_articles=model is not bert)
    learn = causal_lm_learner(tiny_dls(), tiny())
    learn.model = torch.nn.DataParallel(learn.model)
    with pytest.raises(ValueError, match="parallel_ctx"):
        learn.fit(1)


@pytest.mark.slow
def test_a_real_instruction_model_with_lora():
    tok, model = AutoTokenizer.from_pretrained(CHAT), AutoModelForCausalLM.from_pretrained(CHAT, dtype=torch.float32)
    chats = [[{"role": "user", "content": "Say it."}, {"role": "assistant", "content": text}] for text in sentences(2)]
    texts = [tok.apply_chat_template(chat, tokenize=False) for chat in chats]
    dls = FastLMDataLoaders.from_files(texts, texts[:1], tok=tok, bs=2, seq_len=64)
    assert articles_of(dls.train.store) == [tok(text.rstrip()).input_ids for text in texts]
    learn = causal_lm_learner(dls, with_lora(model), cbs=FastStep())
    x, y = (t.as_subclass(torch.Tensor) for t in dls.valid.one_batch())
    whole = torch.cat([x, y[:, -1:]], 1)
    assert learn.validate()[0] == pytest.approx(learn.model(input_ids=whole, labels=whole).loss.item(), abs=1e-4)
    learn.fit(1, 1e-4)
    question = [{"role": "user", "content": "What is the capital of France?"}]
    prompt = tok.apply_chat_template(question, tokenize=False, add_generation_prompt=True)
    own = learn.model.generate(**tok(prompt, return_tensors="pt"), max_new_tokens=40, do_sample=False)[0]
    assert own[-1] == tok.eos_token_id
    assert learn.predict(prompt, 40, temperature=0, top_p=0.9) == tok.decode(own[:-1])
    learn.save_pretrained("saved")
    again = AutoModelForCausalLM.from_pretrained("saved", dtype=torch.float32)
    torch.testing.assert_close(scores(again), scores(learn.model), atol=1e-4, rtol=0)


@pytest.mark.parametrize("change", [None, "trained", "resized"])
def test_a_base_that_was_changed_in_memory_is_saved_with_its_adapter(change):
    tiny("llama").save_pretrained("start")
    model = AutoModelForCausalLM.from_pretrained("start")
    if change == "trained":
        causal_lm_learner(tiny_dls(), model).fit(1, 1e-2)
    elif change == "resized":
        model.resize_token_embeddings(model.config.vocab_size + 3)
    (learn := causal_lm_learner(tiny_dls(), with_lora(model))).fit(1, 1e-2)
    learn.save_pretrained("saved")
    assert Path("saved/base").exists() == bool(change)
    torch.testing.assert_close(scores(causal_lm_learner(tiny_dls(), "saved").model), scores(learn.model))
    with pytest.raises(CheckpointError, match="holds a standalone model"):
        learn.save_pretrained("start")
    with pytest.raises(CheckpointError, match="holds an adapter"):
        causal_lm_learner(tiny_dls(), tiny("llama")).save_pretrained("saved")


def test_other_ways_to_add_an_adapter():
    (added := tiny("llama")).add_adapter(LoraConfig(r=2, target_modules="all-linear"))
    for model in added, get_peft_model(tiny("llama"), LoraConfig(r=2, target_modules="all-linear"), "mine"):
        (learn := causal_lm_learner(tiny_dls(), model)).fit(1, 1e-2, cbs=SaveCheckpoint("run", resume=False))
        assert generate("run", "the cat", 9, seed=1) == generate(learn, "the cat", 9, seed=1)
    prompted = get_peft_model(tiny("llama"), PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2))
    with pytest.raises(ValueError, match="Use LoRA"):
        causal_lm_learner(tiny_dls(), prompted)


def test_a_config_that_names_a_kernel_is_refused():
    tiny().save_pretrained("model")
    config = Path("model/config.json")
    config.write_text(json.dumps(json.loads(config.read_text()) | {"attn_implementation": "owner/repo"}))
    with pytest.raises(CheckpointError, match="would fetch and run code"):
        causal_lm_learner(tiny_dls(), "model")
