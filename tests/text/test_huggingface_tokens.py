"""Hugging Face's tokenizers give their own ids."""

from helpers import articles_of

from fastai_lmfast import build_store


def test_recent_combining_marks_get_the_tokenizers_ids():
    from tokenizers import normalizers
    from transformers import AutoTokenizer

    tok = AutoTokenizer.from_pretrained("distilbert/distilgpt2").backend_tokenizer
    tok.normalizer = normalizers.NFC()
    texts = ["plain words " * 100 + end for end in ("\u0c15\u0c4d\u0c3c", "a\u1df6\u0323")] * 100
    assert articles_of(build_store(texts, tok=tok))[-2:] == [[*tok.encode(text).ids, 50256] for text in texts[-2:]]
