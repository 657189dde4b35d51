"""Loaders of conversations, and what they learn."""

import numpy as np
from helpers import TESTS
from tiny import chat_tok

from fastai_lmfast import FastChatDataLoaders

CASES, TOK = TESTS / "faults/chat", chat_tok()


def under(template):
    "The tiny tokenizer, with one of the cases' templates."
    return chat_tok((CASES / f"{template}.jinja").read_text())


def turns(*contents, roles=("user", "assistant")):
    return [{"role": roles[i % len(roles)], "content": content} for i, content in enumerate(contents)]


def loaders(source, tok=TOK, **options):
    return FastChatDataLoaders.from_files(source, tok=tok, **{"valid_pct": 0, "seed": 0} | options)


def with_masks(store):
    bounds = store.arrays.offsets
    return [
        (ids.tolist(), store.arrays.mask[bounds[i] : bounds[i + 1]].tolist()) for i, ids in zip(store.indices, store)
    ]


def rows(source, tok=TOK, **options):
    "The ids and the mask of each conversation, in the file's order."
    store = loaders(source, tok, **options).train.store
    return with_masks(store.select(np.argsort(store.indices)))


def texts(source, tok=TOK, **options):
    return [tok.decode(ids) for ids, _ in rows(source, tok, **options)]


def answers(source, tok=TOK, **options):
    "The learned text of each conversation."
    return [tok.decode(np.array(ids)[mask]) for ids, mask in rows(source, tok, **options)]
