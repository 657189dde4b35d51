"""Tiny tokenizers and transformers models."""

import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import BertConfig, BertModel, LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

IS_TRANSFORMERS_4 = transformers.__version__.startswith("4.")
TOPICS = {"boat": ["sail", "oar", "mast"], "cake": ["icing", "flour", "bun"], "tree": ["oak", "leaf", "bark"]}
WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "a", "the", *(o for words in TOPICS.values() for o in words)]
TEMPLATE = (
    "{{ bos_token }}{% if tools %}{{ tools | tojson }}{% endif %}{% for turn in messages %}<turn>{{ turn.role }}\n"
    "{% if turn.role == 'assistant' %}START{{ turn.content }}"
    "{{ turn.tool_calls | tojson if turn.tool_calls }}</turn>END"
    "{% else %}{{ turn.content }}</turn>{% endif %}{{ '\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}<turn>assistant{{ '\\n' }}{% endif %}"
)
PLAIN = TEMPLATE.replace("START", "").replace("END", "")
MARKING = TEMPLATE.replace("START", "{% generation %}").replace("END", "{% endgeneration %}")


def bert_tok(**options):
    with tempfile.TemporaryDirectory() as folder:  # transformers 4 takes a vocabulary in no other way
        (file := Path(folder, "vocab.txt")).write_text("\n".join(WORDS) + "\n", newline="\n")
        return transformers.BertTokenizerFast(str(file), **{"model_max_length": 16} | options)


def bert(seed=0):
    torch.manual_seed(seed)
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    return BertModel(BertConfig(vocab_size=len(WORDS), max_position_embeddings=24, initializer_range=0.1, **sizes))


def topic_rows(labels=("boat", "tree"), n=4):
    return [
        ("the " * i + "a " * j + o, label) for label in labels for o in TOPICS[label] for i in range(n) for j in (0, 1)
    ]


def chat_tok(template=PLAIN):
    tok = Tokenizer(models.BPE())
    tok.pre_tokenizer, tok.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    special, alphabet = ["<s>", "</s>", "<turn>", "</turn>"], pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(special_tokens=special, initial_alphabet=alphabet, show_progress=False)
    tok.train_from_iterator(["user\nassistant\n a cupcake sail wave the boat\n\n"], trainer)
    return PreTrainedTokenizerFast(tokenizer_object=tok, bos_token="<s>", eos_token="</s>", chat_template=template)


def llama(n_tokens, **options):
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    return LlamaForCausalLM(LlamaConfig(vocab_size=n_tokens, bos_token_id=0, eos_token_id=1, **sizes | options))


DF = pd.DataFrame(topic_rows(), columns=["text", "label"])
NEW = ["the oak", "a sail", "the " * 40 + "oar", "zebra"]


def by_pipeline(folder, texts):
    outputs = transformers.pipeline("text-classification", folder, device="cpu")(texts, top_k=None, truncation=True)
    return np.array([[o["score"] for o in sorted(row, key=lambda o: o["label"])] for row in outputs])


def save_bert(folder="encoder", **options):
    for part in bert(), bert_tok(**options):
        part.save_pretrained(folder)
    return folder


def probs_in(table):
    return table.filter(like="p_").to_numpy()
