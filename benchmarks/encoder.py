"""An encoder as a classifier"""

import fastai.text.all as fa
import numpy as np
import pandas as pd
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
from fastai_lmfast import Classifier, FastStep, FastTextDataLoaders, sequence_classifier_learner
from fastai_lmfast.cli.main import main
from fastai_lmfast.common.devices import has_bfloat16
from fastai_lmfast.step.products import prefers_onednn
from fastai_lmfast.training.start import ENCODER

METHOD = """\
The command's default encoder on both cores, after imports and loading. An epoch is the {n:,} training
rows of Banking77's {k} commonest labels, at 8 rows a batch and a peak rate of 0.00005, which are `Trainer`'s
defaults; the accuracy is on those labels' test rows. Ours is `sequence_classifier_learner` with `FastStep`. It leaves
the 250,002 tokens' embeddings as they are, so the last peer does too. {precision}
The last two epochs are medians of three, taken in turn; all else is a single run. They are close, since both are
spent in the same kernels of torch: small products, drawing dropout's masks, casting weights and Adam.
"""
N_LABELS, FOLDER = 10, SCRATCH / "classifier"
PEERS = {
    "`Trainer` as it comes": {},
    "`Trainer`, grouped by length": {"train_sampling_strategy": "group_by_length"},
    "The same, with frozen embeddings": {"train_sampling_strategy": "group_by_length"},
}
IS_BF16 = has_bfloat16(torch.device("cpu"))


def rows():
    train, test = corpora.banking(), corpora.banking("test")
    labels = sorted(train.label.value_counts().index[:N_LABELS])
    return train[train.label.isin(labels)], test[test.label.isin(labels)], labels


def with_trainer(name):
    from datasets import Dataset

    (train, test, labels), tok = rows(), transformers.AutoTokenizer.from_pretrained(ENCODER)
    torch.manual_seed(0)
    kind = transformers.AutoModelForSequenceClassification
    model = kind.from_pretrained(ENCODER, num_labels=N_LABELS, dtype=torch.float32)
    model.get_input_embeddings().requires_grad_("frozen" not in name)
    data, held = (
        Dataset.from_dict({**tok(list(o.text)), "label": list(map(labels.index, o.label))}) for o in (train, test)
    )
    quiet = {"save_strategy": "no", "report_to": [], "disable_tqdm": True, "use_cpu": True}
    options = PEERS[name] | {"bf16": IS_BF16 and bool(PEERS[name]), "num_train_epochs": 1}
    arguments = transformers.TrainingArguments(SCRATCH / "trainer", **quiet, **options)
    trainer = transformers.Trainer(model, arguments, train_dataset=data, processing_class=tok)
    took, output = seconds(trainer.train), trainer.predict(held)
    return took, float(np.mean(output.predictions.argmax(1) == output.label_ids))  # grouping changes the rows' order


def with_ours():
    train, test, _ = rows()
    df = pd.concat([train.assign(is_valid=False), test.assign(is_valid=True)], ignore_index=True)
    fa.set_seed(0)
    with empty_cache():
        dls = FastTextDataLoaders.from_df(df, valid_col="is_valid", tok_tfm=ENCODER, bs=8, device="cpu")
        learn = sequence_classifier_learner(dls, ENCODER, metrics=fa.accuracy, cbs=FastStep())
    learn = learn.remove_cb(fa.ProgressCallback).to_bf16() if IS_BF16 else learn.remove_cb(fa.ProgressCallback)

    def skip(cb):
        raise fa.CancelValidException

    took = seconds(lambda: learn.fit_one_cycle(1, 5e-5, pct_start=0.1, cbs=fa.Callback(before_validate=skip)))
    learn.save_pretrained(FOLDER)
    return took, learn.validate()[1]


def labelling():
    texts, ours = list(corpora.banking("test").text), Classifier.open(FOLDER, "cpu")
    theirs = transformers.pipeline("text-classification", FOLDER, device="cpu")
    calls = lambda: theirs(texts), lambda: theirs(sorted(texts, key=len), batch_size=64), lambda: ours.predict(texts)
    return list(map(seconds, calls))


def predict_memory(n_rows):
    words = " ".join(corpora.banking().text).split()
    pd.DataFrame({"text": [words[i % len(words)] for i in range(n_rows)]}).to_csv(file := SCRATCH / "new.csv")
    return resident_growth(lambda: main(["predict", str(FOLDER), str(file), "--out", str(SCRATCH / "predictions.csv")]))


def report():
    *slower, closest = PEERS
    peers = {name: apart(with_trainer, name) for name in slower}
    turns = [(apart(with_trainer, closest), apart(with_ours)) for _ in range(3)]
    peers[closest], (ours, accuracy) = np.median(turns, axis=0)
    plain, batched, own = apart(labelling)
    few, many = (apart(predict_memory, n_rows) for n_rows in (20_000, 200_000))
    check(
        *(at_least(f"{name} over ours", t / ours, 1 if PEERS[name] else 2) for name, (t, _) in peers.items()),
        at_least("The best `Trainer` over ours", peers[closest][0] / ours, 1.6 if IS_BF16 else 1),
        at_least("`pipeline` over ours", plain / own, 3),
        at_least("The sorted `pipeline` over ours", batched / own, 1.8 if prefers_onednn() else 1),
        at_most("Memory for 200,000 rows over 20,000", many / few, 1.2),
    )
    precision = "All but the first are in bfloat16." if IS_BF16 else "This CPU has no bfloat16, so all are in float32."
    epochs = (
        [name, duration(t), times(t / ours), percent(a)]
        for name, (t, a) in (peers | {"Ours": (ours, accuracy)}).items()
    )
    labellers = {
        "`pipeline` as it comes": plain,
        "`pipeline`, sorted, 64 at a time": batched,
        "`Classifier.predict`": own,
    }
    return [
        METHOD.format(n=len(rows()[0]), k=N_LABELS, precision=precision),
        table(["An epoch", "Time", "Over ours", "Accuracy"], *epochs),
        table(
            ["Labelling 3,080 questions", "Time", "Over ours"],
            *([k, duration(t), times(t / own)] for k, t in labellers.items()),
        ),
        f"`lmfast predict` grows the peak resident size by {megabytes(few)} for 20,000 rows of one word, and by "
        f"{megabytes(many)} for 200,000, with the model.\n",
    ]
