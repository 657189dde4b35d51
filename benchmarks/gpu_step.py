"""The step on a GPU"""

import gc
import time

import fastai.text.all as fa
import torch

from benchmarks import corpora
from benchmarks.measure import apart, at_least, at_most, check, duration, megabytes, percent, table, times
from benchmarks.step import awd_lstm, imdb_loaders
from fastai_lmfast import FastLMDataLoaders, FastStep, FastTextDataLoaders, causal_lm_learner

METHOD = """\
A real `Learner` on IMDB reviews through our loaders, plain and with `FastStep()`, which has its graphs and its kernel.
The AWD-LSTMs are fastai's default ones, with 60,008 tokens. A time is the mean step of the second epoch, in a single
run. Memory is the growth of torch's peak reserved memory during the fit.
"""
LANGUAGE_MODEL, CLASSIFIER, GPT = "AWD-LSTM, fp16", "Its classifier, unfrozen, fp16", "GPT-2 small, bf16"


def learner(model, bs, seq_len):
    if model == GPT:
        from transformers import GPT2Config, GPT2LMHeadModel

        dls = FastLMDataLoaders.from_files(corpora.imdb()[:1500], tok="distilbert/distilgpt2", bs=bs, seq_len=seq_len)
        return causal_lm_learner(dls, GPT2LMHeadModel(GPT2Config())).to_bf16()
    if model == CLASSIFIER:
        reviews = corpora.imdb()[:4000]
        dls = FastTextDataLoaders.from_df(reviews, text_vocab=corpora.imdb_vocab(), bs=bs, seq_len=seq_len)
        return fa.text_classifier_learner(dls, fa.AWD_LSTM, pretrained=False).to_fp16()
    return awd_lstm(imdb_loaders(60_008, 2000, bs=bs, seq_len=seq_len), is_small=False).to_fp16()


def step(model, bs, seq_len, is_fast):
    "Time and memory. Only epochs are timed, since a clock inside the batches would make each wait for the GPU."
    (learn := learner(model, bs, seq_len)).model.cuda()
    gc.collect()
    before, marks = torch.cuda.memory_reserved(), []

    def mark(cb):
        torch.cuda.synchronize()
        marks.append(time.perf_counter())

    cbs = [FastStep(graphs=model != GPT, kernel=True)] if is_fast else []  # demanded, so that no fallback is timed
    learn.fit(2, cbs=[fa.Callback(before_train=mark, after_train=mark), *cbs])
    return (marks[3] - marks[2]) / len(learn.dls.train), torch.cuda.max_memory_reserved() - before


def row(model, bs, seq_len, wanted):
    name = f"{model}, {bs}×{seq_len}"
    (plain, plain_memory), (fast, memory) = (apart(step, model, bs, seq_len, is_fast) for is_fast in (False, True))
    check(at_least(name, plain / fast, wanted))
    if model == LANGUAGE_MODEL:
        check(at_most(f"{name}, memory", memory / plain_memory, 0.25, percent))
    return [name, duration(plain), duration(fast), times(plain / fast), megabytes(plain_memory), megabytes(memory)]


def report():
    cases = (
        (LANGUAGE_MODEL, 128, 80, 2.3),
        (LANGUAGE_MODEL, 64, 72, 2.3),
        (CLASSIFIER, 128, 72, 2.5),
        (GPT, 16, 1024, 1.4),
    )
    header = ["", "Plain", "`FastStep`", "Plain over it", "Memory, plain", "Memory, `FastStep`"]
    return [METHOD, table(header, *(row(*case) for case in cases))]
