"""The programs whose files release 0.4 stored in `golden/0.4`. They use only documented names."""

from pathlib import Path

import fastai.text.all as fa
import pandas as pd
import torch
from tiny import WORDS, bert_tok, chat_tok, llama, topic_rows
from transformers import BertConfig, BertModel

from fastai_lmfast import FastChatDataLoaders, FastTextDataLoaders, causal_lm_learner, sequence_classifier_learner

TEXTS = ["the oak", "a sail"]
CHATS = [{"prompt": f"{'a ' * i}{word}", "completion": "the boat"} for i in range(6) for word in ("sail", "wave")]
LSTM = "--emb-sz 4 --n-hid 4 --n-layers 1 --bs 4 --seq-len 8 --epochs 2 --every 2"
# Each command, and the number of batches after which its stored run was stopped. None has an --out.
COMMANDS = {
    "encoder": ("train topics.csv --label-col label --model encoder --epochs 2 --bs 8 --lr 0.01 --every 2", 5),
    "ulmfit": (f"train topics.csv --label-col label --classifier-epochs 1 {LSTM}", 35),
    "lm": (f"train topics.csv --words 0 {LSTM}", 5),
    "chat": ("train chats.jsonl --model llama --lora 2 --epochs 2 --valid-pct 0.2 --every 2", 5),
}


def topics():
    "Some texts have a copy in capitals, which an uncased tokenizer reads alike."
    rows = topic_rows()
    return pd.DataFrame(rows + [(text.upper(), label) for text, label in rows[::3]], columns=["text", "label"])


def write_sources():
    topics().to_csv("topics.csv", index=False)
    pd.DataFrame(CHATS).to_json("chats.jsonl", orient="records", lines=True)


def write_models():
    torch.manual_seed(0)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    encoder = BertModel(BertConfig(vocab_size=len(WORDS), max_position_embeddings=16, initializer_range=0.3, **sizes))
    parts = {"encoder": [encoder, bert_tok()], "llama": [llama(len(chat_tok()), **sizes), chat_tok()]}
    for folder, (model, tok) in parts.items():
        model.save_pretrained(folder)
        tok.save_pretrained(folder)


def encoder():
    fa.set_seed(0)
    dls = FastTextDataLoaders.from_df(topics(), tok_tfm="encoder", bs=8, seed=0, device="cpu")
    return sequence_classifier_learner(dls, "encoder")


def chat():
    fa.set_seed(0)
    dls = FastChatDataLoaders.from_files(Path("chats.jsonl"), tok="llama", bs=2, valid_pct=0.2, seed=0, device="cpu")
    return causal_lm_learner(dls, "llama")
