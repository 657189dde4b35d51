"""Fine-tuning on conversations"""

import json

import fastai.text.all as fa
import peft
import torch
import transformers

from benchmarks import corpora
from benchmarks.measure import (
    SCRATCH,
    apart,
    at_least,
    at_most,
    check,
    duration,
    empty_cache,
    megabytes,
    percent,
    resident_growth,
    seconds,
    table,
    times,
)
from fastai_lmfast import FastChatDataLoaders, causal_lm_learner
from fastai_lmfast.step.products import prefers_onednn

METHOD = """\
LoRA of rank 8 on every linear layer of SmolLM2-135M-Instruct, for one epoch on {n} GSM8K problems, with the loss on
the answers; in float32 on both cores, after imports and loading, in single runs. The peer is TRL's `SFTTrainer`, with
its 8 problems a step and its falling rate, from 0.0005. Ours has about as many steps, each of two batches of two
packed rows, and the same schedule, clipping and Adam. Memory is the growth of the peak resident size. Every
validation loss is taken in one way, on the answers of {n_valid} other problems; it is {before:.3f} before training.
"""
NAME, N_TRAIN, N_VALID, LR = "HuggingFaceTB/SmolLM2-135M-Instruct", 64, 32, 5e-4
PEERS = {"TRL as it comes": {}, "TRL without gradient checkpointing": {"gradient_checkpointing": False}}


def problems(n):
    "GSM8K's, over and over. Each has its number in front after the first round, so that no two are alike."
    rows = list(map(json.loads, corpora.real("gsm8k-test.jsonl").read_text().splitlines()))
    return [
        {
            "prompt": [{"role": "user", "content": f"{i}. " * (i >= len(rows)) + rows[i % len(rows)]["question"]}],
            "completion": [{"role": "assistant", "content": rows[i % len(rows)]["answer"]}],
        }
        for i in range(n)
    ]


def loaded():
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32)
    lora = peft.LoraConfig(r=8, target_modules="all-linear", task_type="CAUSAL_LM")
    return peft.get_peft_model(model, lora), transformers.AutoTokenizer.from_pretrained(NAME)


def valid_loss(model=None, tok=None):
    model, tok = (model, tok) if model else loaded()
    dls = FastChatDataLoaders.from_files(problems(N_TRAIN + N_VALID)[N_TRAIN:], tok=tok, valid_pct=0, device="cpu")
    return causal_lm_learner(dls, model).validate(dl=dls.train)[0]


def trl_trainer(model, tok, records, **options):
    import datasets
    import trl

    quiet = {"save_strategy": "no", "report_to": [], "disable_tqdm": True, "use_cpu": True, "bf16": False}
    arguments = trl.SFTConfig(SCRATCH / "trl", num_train_epochs=1, learning_rate=LR, **quiet, **options)
    return trl.SFTTrainer(model, arguments, train_dataset=datasets.Dataset.from_list(records), processing_class=tok)


def with_ours(model, tok, records):
    sizes = FastChatDataLoaders.from_files(records, tok=tok, valid_pct=0).train.store.lengths
    # Four rows then hold eight conversations.
    dls = FastChatDataLoaders.from_files(records, tok=tok, valid_pct=0, seq_len=int(2.06 * sizes.mean()), device="cpu")
    schedule = fa.ParamScheduler({"lr": fa.SchedLin(LR, 0)})
    adam = fa.partial(fa.Adam, sqr_mom=0.999, eps=1e-8, wd=0)
    learn = causal_lm_learner(dls, model, opt_func=adam, cbs=[fa.GradientAccumulation(4), fa.GradientClip(1), schedule])
    learn.remove_cb(fa.ProgressCallback).fit(1)


def job(peer):
    import trl

    (model, tok), records, took, _ = loaded(), problems(N_TRAIN), [], trl.SFTTrainer

    def train():
        return trl_trainer(model, tok, records, **PEERS[peer]).train() if peer else with_ours(model, tok, records)

    with empty_cache():
        memory = resident_growth(lambda: took.append(seconds(train)))
        return took[0], memory, valid_loss(model, tok)


def preparing():
    import trl

    (model, tok), records, _ = loaded(), problems(50_000), trl.SFTTrainer
    (file := SCRATCH / "chats.jsonl").write_text("\n".join(map(json.dumps, records)))
    theirs = seconds(lambda: trl_trainer(model, tok, records))
    with empty_cache():
        first, again = (seconds(lambda: FastChatDataLoaders.from_files(file, tok=tok)) for _ in range(2))
        dl = FastChatDataLoaders.from_files(problems(1319), tok=tok, valid_pct=0).train
        return theirs, first, again, 1 - dl.store.n_tokens / sum(x.numel() for x, _ in dl)


def report():
    peers, ours = {name: apart(job, name) for name in PEERS}, apart(job, None)
    theirs, first, again, padding = apart(preparing)
    check(
        *(at_least(f"{name} over ours", o[0] / ours[0], 1.5 if PEERS[name] else 2) for name, o in peers.items()),
        *(at_most(f"Memory beside {name}", ours[1], o[1], megabytes) for name, o in peers.items()),
        at_least(
            "The quicker TRL over ours", min(o[0] for o in peers.values()) / ours[0], 3 if prefers_onednn() else 1.5
        ),
        at_least("Preparing, TRL over ours", theirs / first, 3),
        at_most("Preparing again", again, 1, duration),
        at_most("Padding", padding, 0.05, percent),
    )
    rows = (
        [k, duration(t), times(t / ours[0]), megabytes(m), f"{v:.3f}"]
        for k, (t, m, v) in (peers | {"Ours": ours}).items()
    )
    return [
        METHOD.format(n=N_TRAIN, n_valid=N_VALID, before=apart(valid_loss)),
        table(["", "Time", "Over ours", "Memory", "Validation loss"], *rows),
        f"Preparing 50,000 conversations takes TRL {duration(theirs)} from memory, and us {duration(first)} from a "
        f"file, which is {times(theirs / first)} as fast; the second time takes {duration(again)}. With the defaults, "
        f"{percent(padding)} of the places in an epoch of all 1,319 problems are padding.\n",
    ]
