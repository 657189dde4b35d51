"""The scripts that release 0.3 ran to write `golden/0.3`, as a user would still have them."""

import fastai.text.all as fa
import pandas as pd
from tokenizers import Tokenizer, models, pre_tokenizers

from fastai_lmfast import FastLMDataLoaders, FastStep, FastTextDataLoaders, TokenStore

SIZES = {"emb_sz": 2, "n_hid": 2, "n_layers": 1}
WORDS = ["<|endoftext|>", "up", "the", "sail", "is", "cake", "hot", "spare"]
TABLE = pd.DataFrame({"text": [f"the {'sail is up' if i % 2 else 'cake is hot'} {i}" for i in range(20)]})
TABLE["label"] = ["food", "boat"] * 10
COMMAND = (
    "train table.csv --label-col label --unlabelled more.txt --emb-sz 2 --n-hid 2 --n-layers 1 --epochs 1 "
    "--classifier-epochs 1 --bs 4 --seq-len 6 --valid-pct 0.25 --no-gpu --out command-run"
)


def write_sources():
    TABLE.to_csv("table.csv", index=False)
    fa.Path("more.txt").write_text(TABLE.text[4])


def word_tokenizer():
    "Its id 1, which fastai's classifier takes for padding, is a word."
    tok = Tokenizer(models.WordLevel({word: i for i, word in enumerate(WORDS)}, "the"))
    tok.pre_tokenizer = pre_tokenizers.Whitespace()
    return tok


def language_model(dls):
    config = fa.awd_lstm_lm_config | SIZES
    return fa.language_model_learner(dls, fa.AWD_LSTM, config, pretrained=False, cbs=FastStep())


def seeded(**options):
    fa.set_seed(42)
    return language_model(FastTextDataLoaders.from_df(TABLE, is_lm=True, bs=4, seq_len=6, device="cpu", **options))


def joined(**options):
    fa.set_seed(0)
    store = TokenStore.concat([TokenStore.from_ids([2, i, 3, 4] for i in range(n, n + 10)) for n in (5, 15)])
    return language_model(FastLMDataLoaders.from_store(store, bs=4, seq_len=4, device="cpu", **options))


def with_stand_in():
    fa.set_seed(0)
    dls = FastTextDataLoaders.from_df(TABLE, tok_tfm=word_tokenizer(), seed=0, bs=4, device="cpu")
    config = fa.awd_lstm_clas_config | SIZES
    return fa.text_classifier_learner(dls, fa.AWD_LSTM, config=config, lin_ftrs=[2], ps=[0.1], pretrained=False)
