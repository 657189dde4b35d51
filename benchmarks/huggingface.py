"""A transformers model"""

import statistics
from functools import partial
from itertools import chain

import fastai.text.all as fa

from benchmarks import corpora
from benchmarks.measure import (
    apart,
    at_most,
    duration,
    empty_cache,
    megabytes,
    per_batch,
    resident_growth,
    seconds,
    table,
    targets,
    times,
)
from fastai_lmfast import FastLMDataLoaders, FastStep, LMPreLoader, build_store, causal_lm_learner

METHOD = """\
From raw IMDB reviews to the end of one epoch at 8×128, without validation, on both cores and after imports and
loading the model. The peer is transformers' `Trainer` with its fused AdamW, no clipping and no saving, on blocks that
`datasets` has tokenised in batches and packed. Ours is `causal_lm_learner` with `FastStep`. The small GPT-2 is 128
wide, with two layers. LoRA is peft's, of rank 8 on every linear layer. Memory is the growth of the peak resident size.
These are single runs. A batch with positions is a shuffled 64×72 one from all of IMDB, over
nine epochs in turn.
"""
GPT2, BS, SEQ_LEN = "distilbert/distilgpt2", 8, 128


def with_trainer(texts, tok, model, folder):
    from datasets import Dataset
    from transformers import Trainer, TrainingArguments

    def blocks(batch):
        ids = list(chain.from_iterable([*ids, tok.eos_token_id] for ids in tok(batch["text"]).input_ids))
        rows = [ids[start : start + SEQ_LEN] for start in range(0, len(ids) - SEQ_LEN + 1, SEQ_LEN)]
        return {"input_ids": rows, "labels": rows}

    data = Dataset.from_dict({"text": texts}).map(blocks, batched=True, remove_columns=["text"]).with_format("torch")
    options = {"save_strategy": "no", "report_to": [], "max_grad_norm": 0, "disable_tqdm": True, "use_cpu": True}
    arguments = TrainingArguments(
        folder, per_device_train_batch_size=BS, num_train_epochs=1, optim="adamw_torch_fused", **options
    )
    Trainer(model, arguments, train_dataset=data).train()


def with_ours(texts, tok, model, folder):
    dls = FastLMDataLoaders.from_files(texts, tok=tok, valid_pct=0, bs=BS, seq_len=SEQ_LEN, device="cpu")
    causal_lm_learner(dls, model, cbs=FastStep()).remove_cb(fa.ProgressCallback).fit(1)


def job(is_small, n_reviews, has_lora, is_ours):
    import datasets  # noqa: F401
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForCausalLM, AutoTokenizer, GPT2Config, Trainer  # noqa: F401

    small = GPT2Config(n_embd=128, n_layer=2, n_head=2)
    model = AutoModelForCausalLM.from_config(small) if is_small else AutoModelForCausalLM.from_pretrained(GPT2)
    texts, tok = list(corpora.imdb().text[:n_reviews]), AutoTokenizer.from_pretrained(GPT2)
    if has_lora:
        model = get_peft_model(model, LoraConfig(r=8, target_modules="all-linear", task_type="CAUSAL_LM"))
    with empty_cache() as folder:
        train, taken = partial(with_ours if is_ours else with_trainer, texts, tok, model, folder), []
        grown = resident_growth(lambda: taken.append(seconds(train)))
    return taken[0], grown


def positions():
    loaders = [LMPreLoader(build_store(corpora.imdb(), tok=GPT2), shuffle=True, positions=p) for p in (False, True)]
    return list(
        map(statistics.median, zip(*([per_batch(lambda dl=dl: dl, repeats=1) for dl in loaders] for _ in range(9))))
    )


def report():
    rows = []
    for name, *case in [
        ("A small GPT-2, 200 reviews", True, 200, False),
        ("distilgpt2, 40 reviews", False, 40, False),
        ("The same with LoRA", False, 40, True),
    ]:
        theirs, ours = apart(job, *case, False), apart(job, *case, True)
        rows.append(
            [
                name,
                duration(theirs[0]),
                duration(ours[0]),
                times(theirs[0] / ours[0]),
                megabytes(theirs[1]),
                megabytes(ours[1]),
            ]
        )
    plain, placed = apart(positions)
    return [
        METHOD,
        table(["", "`Trainer`", "Ours", "`Trainer` over ours", "Memory, `Trainer`", "Memory, ours"], *rows),
        targets(
            at_most(f"A batch with positions, over one without, which takes {duration(plain)}", placed / plain, 1.6)
        ),
    ]
