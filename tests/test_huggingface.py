import fastai.text.all as fa
import pytest
from helpers import articles_of, sentences
from transformers import AutoModelForCausalLM, AutoTokenizer

from fastai_lmfast import Checkpoint, FastLMDataLoaders, TokenStore, build_store

NAME = "distilbert/distilgpt2"


@pytest.fixture(scope="module")
def tok():
    return AutoTokenizer.from_pretrained(NAME)  # downloads on the first run


def test_ids_are_the_tokenizers_with_an_end_of_text(tok):
    texts = [*sentences(20), "Zoë 😀\n two " * 600]
    tok(texts, truncation=True, max_length=8)  # this sticks to its backend
    store = TokenStore.open(build_store(texts, tok=tok).path)
    assert articles_of(store) == [[*tok(text).input_ids, tok.eos_token_id] for text in texts]
    assert store.vocab == tok.convert_ids_to_tokens(range(len(tok)))
    assert store.preprocessor.encode(texts[0]) == store[0].tolist()
    assert store.preprocessor.decode(store[-1][:-1]) == texts[-1]
    assert build_store(texts, tok=tok.backend_tokenizer).path == store.path


class Logits(fa.Callback):
    def after_pred(self):
        self.learn.pred = self.pred.logits


def test_distilgpt2_fine_tunes(tok):
    dls = FastLMDataLoaders.from_store(build_store(sentences(40), tok=tok), bs=2, seq_len=32)
    learn = fa.Learner(dls, AutoModelForCausalLM.from_pretrained(NAME), fa.CrossEntropyLossFlat(), cbs=Logits)
    before = learn.validate()[0]
    learn.fit(1, 2e-4)
    assert learn.validate()[0] < before - 1
    saved = Checkpoint.save("ck", learn.model, preprocessor=dls.preprocessor)
    assert saved.get_preprocessor().decode(tok("Hello there").input_ids) == "Hello there"
