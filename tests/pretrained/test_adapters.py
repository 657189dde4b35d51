"""An adapter, a tokenizer and a config come back as they were trained."""

import shutil
from pathlib import Path

import fastai.text.all as fa
import peft
import pytest
import torch
import transformers
from tiny import chat_tok, llama
from tiny_causal import tiny, tiny_dls
from transformers import AutoModelForCausalLM

from fastai_lmfast import (
    Checkpoint,
    CheckpointError,
    FastLMDataLoaders,
    SaveCheckpoint,
    TokenStore,
    build_store,
    causal_lm_learner,
    generate,
)
from fastai_lmfast.pretrained.causal import causal_model_in

TEXTS, IDS = [f"the boat {i} a sail" for i in range(12)], torch.tensor([[5, 9, 3, 2, 7]])
N_TOKENS = len(chat_tok())
SIZES = {"vocab_size": N_TOKENS, "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 2, "num_local_experts": 3}


def learner(model, tok=None):
    dls = FastLMDataLoaders.from_files(TEXTS, tok=tok or chat_tok(), bs=2, seq_len=16)
    return causal_lm_learner(dls, model).remove_cb(fa.ProgressCallback)


def logits(model):
    return model.eval()(IDS).logits


def lora(**options):
    return peft.LoraConfig(**{"r": 2, "target_modules": ["q_proj", "v_proj"], "task_type": "CAUSAL_LM"} | options)


def stored(**options):
    llama(N_TOKENS, **options).save_pretrained("model")
    return transformers.AutoModelForCausalLM.from_pretrained(Path("model").absolute())


def resized(model):
    model.resize_token_embeddings(N_TOKENS + 2, mean_resizing=False)
    return model


def second(model):
    model.add_adapter("second", lora(r=3))
    model.set_adapter("second")
    return model


def added(model, **options):
    model.add_adapter(lora(**options))
    return model


def mixtral(**options):
    return transformers.MixtralForCausalLM(transformers.MixtralConfig(**SIZES, **options))


EXPERTS = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
MODELS = {
    "pissa": lambda: peft.get_peft_model(stored(), lora(init_lora_weights="pissa")),
    "olora": lambda: peft.get_peft_model(stored(), lora(init_lora_weights="olora")),
    "named": lambda: peft.get_peft_model(stored(), lora(), "mine"),
    "second": lambda: second(peft.get_peft_model(stored(), lora())),
    "added": lambda: added(llama(N_TOKENS)),
    "added and resized": lambda: added(resized(stored()), modules_to_save=["lm_head"]),
    "tokens": lambda: peft.get_peft_model(llama(N_TOKENS), lora(trainable_token_indices=[5, 9])),
    "tied tokens": lambda: peft.get_peft_model(
        resized(stored(tie_word_embeddings=True)), lora(trainable_token_indices=[*range(60, 90), N_TOKENS])
    ),
    "own head": lambda: peft.get_peft_model(stored(tie_word_embeddings=True), lora(modules_to_save=["lm_head"])),
    "tied head": lambda: peft.get_peft_model(stored(tie_word_embeddings=True), lora(target_modules=["lm_head"])),
    "experts": lambda: peft.get_peft_model(mixtral(), lora(target_parameters=EXPERTS)),
}


@pytest.mark.parametrize("kind", MODELS)
def test_every_adapter_gives_the_logits_that_it_was_trained_to(kind, lmfast):
    learn = learner(MODELS[kind]())
    before = logits(learn.model)
    learn.fit(1, 0.03, cbs=SaveCheckpoint("run"))
    learn.save_pretrained("folder")
    lmfast("export", "run", "whole")
    expected = logits(learn.model)
    assert not torch.allclose(before, expected, atol=1e-3)
    opened = [causal_model_in(Checkpoint.open(path)) for path in ("run", "folder")]
    opened += [transformers.AutoModelForCausalLM.from_pretrained(path) for path in ("folder", "whole")]
    assert [torch.allclose(logits(model), expected, atol=1e-5) for model in opened] == [True] * 4


def test_verify_names_a_missing_base_and_a_frozen_adapter_validates(lmfast):
    (learn := learner(MODELS["named"]())).fit(1, cbs=SaveCheckpoint("run"))
    learn.save_pretrained("folder")
    learner(MODELS["added"]()).save_pretrained("own")
    frozen = learner(peft.AutoPeftModelForCausalLM.from_pretrained("folder"))
    assert frozen.validate()[0] == pytest.approx(learn.validate()[0])
    with pytest.raises(ValueError, match="adapter is frozen"):
        frozen.fit(1)
    for path, base in ("run", next(Path("run").glob("base-*"))), ("folder", "model"), ("own", "own/base"):
        lmfast("verify", path)
        shutil.rmtree(base)
        assert "base model" in lmfast("verify", path, status=1)


def test_the_saved_tokenizer_is_the_one_that_was_trained_on():
    (tok := chat_tok()).add_special_tokens({"pad_token": "<pad>", "eos_token": "</turn>"})
    build_store(TEXTS, "store", tok=tok)
    dls = FastLMDataLoaders.from_store(TokenStore.open("store"), bs=2, seq_len=16)
    causal_lm_learner(dls, llama(len(tok))).save_pretrained("folder")
    saved = transformers.AutoTokenizer.from_pretrained("folder")
    assert (saved.pad_token, saved.chat_template) == ("<pad>", tok.chat_template)
    assert tok.eos_token_id in transformers.GenerationConfig.from_pretrained("folder").eos_token_id
    learn, ids = learner(llama(len(tok) + 1), tok), tok("the boat").input_ids
    tok.add_tokens(["the boat"])
    learn.save_pretrained("later")
    assert transformers.AutoTokenizer.from_pretrained("later")("the boat").input_ids == ids


def test_a_routers_loss_is_trained_on_and_adalora_is_refused():
    learn, losses = learner(mixtral(output_router_logits=True, router_aux_loss_coef=0.5)), []

    def compare(cb):
        if cb.training:
            x, y = (t.as_subclass(torch.Tensor) for t in (cb.x, cb.y))
            losses.append((cb.loss_grad.item(), cb.model(input_ids=x, labels=x, shift_labels=y).loss.item()))

    learn.fit(1, cbs=fa.Callback(before_backward=compare))
    assert losses[0][0] == pytest.approx(losses[0][1], rel=1e-5)
    with pytest.raises(ValueError, match="AdaLoRA"):
        learner(peft.get_peft_model(llama(N_TOKENS), peft.AdaLoraConfig(total_step=9, target_modules=["q_proj"])))


def test_a_token_without_a_row_is_refused_only_in_the_data():
    (tok := chat_tok()).add_tokens(["<image>"])
    assert learner(llama(N_TOKENS), tok).validate()[0] > 0
    tok.add_tokens(["boat 3"])
    with pytest.raises(ValueError, match="not the model's"):
        learner(llama(N_TOKENS), tok)


def test_generate_opens_a_config_with_infinity_and_gives_whole_characters():
    sizes = {"hidden_size": 8, "num_heads": 2, "head_dim": 8, "n_groups": 1, "state_size": 4, "chunk_size": 8}
    model = transformers.Mamba2ForCausalLM(transformers.Mamba2Config(vocab_size=N_TOKENS, num_hidden_layers=1, **sizes))
    (learn := learner(model)).save_pretrained("folder")
    texts = [generate(learn, "the", 3, temperature=9, seed=seed) for seed in range(6)]
    assert not any(text.endswith("\ufffd") for text in texts)
    assert generate("folder", "the", 3, temperature=9, seed=0) == texts[0]


def test_lora_by_its_rank_and_a_merged_export_leave_the_learner_as_it_was():
    learn = causal_lm_learner(tiny_dls(), tiny(), lora=2)
    learn.fit(1, 0.05)
    ids = torch.tensor([[2, 3, 4]])
    expected = learn.model.eval()(ids).logits
    learn.save_pretrained("merged", merge=True)
    assert {"lora_" in name for name, p in learn.model.named_parameters() if p.requires_grad} == {True}
    assert not Path("merged/adapter_config.json").exists()
    for model in learn.model, AutoModelForCausalLM.from_pretrained("merged"):
        torch.testing.assert_close(model(ids).logits, expected, atol=1e-5, rtol=0)


def test_save_writes_the_adapter_alone_and_load_checks_the_model_under_it():
    stored(hidden_size=256, intermediate_size=512)
    learn = causal_lm_learner(learner(llama(N_TOKENS)).dls, "model", lora=2)
    learn.fit(1, 1e-2)
    learn.save("stage")
    assert sum(file.stat().st_size for file in Path("models").rglob("*")) < 500_000
    assert Path("model/model.safetensors").stat().st_size > 4_000_000
    assert torch.equal(logits(causal_lm_learner(learn.dls, "model", lora=2).load("stage").model), logits(learn.model))
    stored(hidden_size=256, intermediate_size=512, initializer_range=0.1)
    with pytest.raises(CheckpointError, match="other weights"):
        causal_lm_learner(learn.dls, "model", lora=2).load("stage")


def test_an_adapter_follows_its_bases_revision(monkeypatch):
    repo = Path("hub/models--someone--base").absolute()

    def publish(commit, **options):
        llama(N_TOKENS, **options).save_pretrained(repo / "snapshots" / commit)
        (repo / "refs").mkdir(exist_ok=True)
        (repo / "refs/main").write_text(commit)

    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(repo.parent))
    monkeypatch.setattr("transformers.utils.hub.TRANSFORMERS_CACHE", str(repo.parent), raising=False)  # version 4's
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    publish("a" * 40)
    learn = causal_lm_learner(learner(llama(N_TOKENS)).dls, "someone/base", lora=2)
    publish("b" * 40, initializer_range=0.3)
    learn.save_pretrained("adapter")
    assert not Path("adapter/base").exists()
    assert torch.equal(logits(causal_model_in(Checkpoint.open("adapter"))), logits(learn.model))


def test_lora_trains_a_mamba_hybrid():
    mamba = {"mamba_d_ssm": 16, "mamba_n_heads": 2, "mamba_d_head": 8, "mamba_d_state": 4, "mamba_chunk_size": 8}
    model = transformers.FalconH1ForCausalLM(transformers.FalconH1Config(**SIZES, **mamba))
    learn = causal_lm_learner(learner(llama(N_TOKENS)).dls, model, lora=2)
    learn.fit(1, 1e-2)
    assert all(p.any() for name, p in learn.model.named_parameters() if "lora_B" in name)


@pytest.mark.parametrize("has_bfloat16", [False, True])
def test_a_named_models_frozen_base_keeps_its_bfloat16_where_the_device_has_it(has_bfloat16, monkeypatch):
    monkeypatch.setattr("fastai_lmfast.common.devices.has_bfloat16", lambda device: has_bfloat16)
    tiny("llama").bfloat16().save_pretrained("model")
    learn = causal_lm_learner(tiny_dls(), "model", lora=2)
    learn.fit(1, cbs=SaveCheckpoint("run"))
    dtypes = {p.requires_grad: p.dtype for p in learn.model.parameters()}
    assert dtypes == {True: torch.float32, False: torch.bfloat16 if has_bfloat16 else torch.float32}
    assert generate("run", "the cat", 5, temperature=0, device="cpu") == learn.predict("the cat", 5, temperature=0)
    assert causal_lm_learner(tiny_dls(), "model").model.dtype == torch.float32
