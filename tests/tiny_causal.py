"""Tiny causal transformers, with their tokenizer and loaders."""

import fastai.text.all as fa
from helpers import WORDS, sentences
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM

from fastai_lmfast import FastLMDataLoaders

NAME = "distilbert/distilgpt2"


SIZES = {"vocab_size": 40, "bos_token_id": 0, "eos_token_id": 0}
BLOCKS = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}


BLOCKS |= {"num_key_value_heads": 2, "max_position_embeddings": 64, "initializer_range": 0.3}


CONFIGS = {
    "gpt2": {"n_embd": 16, "n_layer": 2, "n_head": 2, "n_positions": 64, "initializer_range": 0.3},
    "llama": BLOCKS,
    "qwen2": BLOCKS,
    "gemma2": BLOCKS | {"head_dim": 8, "pad_token_id": 0},  # caps its logits
    "bloom": {"hidden_size": 16, "n_layer": 2, "n_head": 2, "initializer_range": 0.3},  # has no position_ids
}


def tiny(kind="gpt2", **options):
    fa.set_seed(0)
    return AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **(SIZES | CONFIGS[kind] | options)))


def tiny_tok(words=WORDS):
    tok = Tokenizer(models.WordLevel({word: i for i, word in enumerate(["</s>", "?", *words])}, unk_token="?"))
    tok.pre_tokenizer = pre_tokenizers.Whitespace()
    return tok


def tiny_dls(**options):
    return FastLMDataLoaders.from_files(sentences(40), tok=tiny_tok(), **{"bs": 4, "seq_len": 32, **options})
