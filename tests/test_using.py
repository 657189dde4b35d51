"""From a labelled file to predictions, and generating text."""

import csv
import io
import json
import pickle
import re
from pathlib import Path

import fastai.text.all as fa
import pandas as pd
import pytest
import torch
from helpers import GOLDEN, sentences
from learners import Crash, classifier, frame, lm, weights
from test_huggingface import causal_lm_learner, tiny, tiny_dls

from fastai_lmfast import Checkpoint, FastTextDataLoaders, SaveCheckpoint, generate
from fastai_lmfast.cli.main import main

SMALL = ["--emb-sz", 16, "--n-hid", 16, "--n-layers", 1, "--epochs", 1, "--classifier-epochs", 2, "--seq-len", 12]


def test_generate_is_a_plain_loop_over_the_whole_text_and_leaves_the_learner_alone():
    (learn := lm(dls := FastTextDataLoaders.from_df(frame(), is_lm=True, bs=4))).fit(1, cbs=SaveCheckpoint("run"))
    for p in learn.model.parameters():
        p.data.normal_(0, 1)  # so that the likeliest token keeps changing
    learn.model[1].decoder.bias.data[[i for i, token in enumerate(dls.vocab) if token.startswith("xx")]] = -100
    learn.export()
    ids = dls.preprocessor.encode("the cat")
    for _ in range(20):
        learn.model.eval().reset()
        ids.append(int(learn.model(torch.tensor([ids]))[0][0, -1].argmax()))
    before = weights(learn.model.train()), learn.model[0].hidden
    for source in learn, "export.pkl", Checkpoint.open("export.pkl"):
        assert generate(source, "the cat", 20, temperature=0) == dls.preprocessor.decode(ids[1:])
    assert len(set(ids[3:])) > 1
    assert (weights(learn), learn.model.training) == (before[0], True)
    assert learn.model[0].hidden is before[1]
    assert generate(learn, "the cat", 20, top_p=1e-9) == generate(learn, "the cat", 20, temperature=0)
    assert generate("run", "The", seed=1) == generate("run", "The", seed=1) != generate("run", "The", seed=2)
    learn.model[1].decoder.bias.data[dls.vocab.index("xxbos")] = 100
    assert generate(learn, "the cat") == "the cat"
    for wrong in {"temperature": -1}, {"top_p": 0}, {"n_tokens": -1}:
        with pytest.raises(ValueError, match=next(iter(wrong))):
            generate(learn, "the", **wrong)


def test_a_transformers_text_is_a_plain_loops_also_past_its_context():
    learn = causal_lm_learner(dls := tiny_dls(seq_len=8), model := tiny(n_positions=8, vocab_size=17))
    ids = [2, 4]
    while len(ids) < 14 and (token := int(model.eval()(torch.tensor([ids[-8:]])).logits[0, -1].argmax())):
        ids.append(token)
    assert len(ids) > 9
    assert generate(learn, "the cat", 12, temperature=0) == dls.preprocessor.decode(ids)


def easy(n=160):
    "Texts whose last word gives their label away."
    labels = ["boat", "cake", "boat", "=tree"] * (n // 4)
    texts = [f"{text[:25]} {label[-4:]} {label[-4:]}" for text, label in zip(sentences(n), labels)]
    return pd.DataFrame({"id": range(n), "review": texts, "kind": labels})


def rows_in(text):
    return list(csv.DictReader(io.StringIO(text)))


def test_from_a_labelled_file_to_predictions(lmfast, monkeypatch):
    easy().to_csv("reviews.csv", index=False)
    train = "train", "reviews.csv", "--text-col", "review", "--label-col", "kind", "--every", 2, *SMALL
    out = lmfast(*train, "--out", "whole")
    assert re.search(r"Accuracy 100.0% on 16 validation texts; always giving the commonest label would get \d", out)
    assert re.search(r"\ncake +100.0% +100.0% +\d", out)
    assert Checkpoint.open("whole").labels == ["=tree", "boat", "cake"]
    one_batch, left = fa.Learner.one_batch, [5, 20]

    def crashing(learn, *args):
        if left:
            left[0] -= 1
            if left[0] < 0:
                raise Crash(left.pop(0))
        one_batch(learn, *args)

    monkeypatch.setattr(fa.Learner, "one_batch", crashing)
    for is_classifier in False, True:
        with pytest.raises(Crash):
            lmfast(*train, "--out", "run")
        assert ("labels" in lmfast("info", "run")) == is_classifier
    assert "resuming" in lmfast(*train, "--out", "run")
    torch.testing.assert_close(*(dict(Checkpoint.open(run).weights) for run in ("run", "whole")), atol=0, rtol=0)
    assert lmfast("generate", "run", "the", "--words", 3).startswith("the")
    new = easy(8).rename(columns={"kind": "label"}).assign(id=["=1+1", "-3", *"abcdef"])
    new.loc[2, "review"] = ""
    new.to_csv("new.csv", index=False)
    said = rows_in(lmfast("predict", "run", "new.csv"))
    assert list(said[0]) == ["id", "input_label", "label", "confidence", "p_=tree", "p_boat", "p_cake"]
    assert [row["id"] for row in said] == ["'=1+1", "-3", *"abcdef"]
    assert (
        [row["label"] for row in said[3:]]
        == [row["input_label"] for row in said[3:]]
        == ["'=tree", "boat", "cake", "boat", "'=tree"]
    )
    assert "is an input" in lmfast("predict", "run", "new.csv", "--out", "./new.csv", status=1)
    assert "no column 'body'" in lmfast("predict", "run", "new.csv", "--text-col", "body", status=1)
    assert "language model" in lmfast("predict", "run/lm", "new.csv", status=1)
    Path("bad.jsonl").write_text('{"review": "boat"}\n' * 5000 + "{")
    assert "line 5,001" in lmfast("predict", "run", "bad.jsonl", "--out", "said.csv", status=1)
    assert not list(Path().glob("*said*"))


@pytest.mark.parametrize("is_multi", [False, True])
def test_predict_gives_the_probabilities_of_get_preds_from_every_kind_of_source(is_multi, lmfast, monkeypatch):
    df = frame(60).assign(label=["a b", "b", "c"] * 20 if is_multi else [3, 1, 2] * 20)
    dls = FastTextDataLoaders.from_df(df, label_delim=" " if is_multi else None, bs=8, seq_len=5, backwards=is_multi)
    (learn := classifier(dls, seq_len=5, lin_ftrs=[7, 6], ps=[0.0, 0.1])).fit(1, cbs=SaveCheckpoint("run"))
    learn.export()
    texts = [*sentences(20, seed=5), ""]
    new = pd.DataFrame({"n": range(21), "text": texts})
    new.to_csv("new.csv", index=False)
    new.to_json("new.jsonl", orient="records", lines=True)
    new.to_parquet("new.parquet")
    Path("new.txt").write_text("\n".join(texts) + "\n")
    for i, text in enumerate(texts):
        Path(f"new/{i:02}.txt").mk_write(text)
    expected = learn.get_preds(dl=dls.test_dl(texts))[0]
    sources = [["new.csv"], ["new.jsonl"], ["new.parquet"], ["new"], ["new.txt", "--articles", "line"]]
    for model, source in [*(("run", source) for source in sources), ("export.pkl", ["new.csv"])]:
        lmfast("predict", model, *source, "--out", "said.jsonl")
        said = list(map(json.loads, Path("said.jsonl").read_text().splitlines()))
        probs = torch.tensor([[row[f"p_{label}"] for label in dls.vocab[1]] for row in said[:-1]])
        assert not said[-1]["label"]
        torch.testing.assert_close(probs, expected[:-1].as_subclass(torch.Tensor), atol=1e-5, rtol=0)
        assert said[1].get("n", 1) == ("1" if source == ["new.csv"] else 1)
        assert isinstance(said[0]["label"], list) == is_multi
    assert Checkpoint.open(GOLDEN / "run-0.2").labels is None
    assert "without its labels" in lmfast("predict", GOLDEN / "run-0.2", "new.csv", status=1)


def test_folders_several_labels_and_a_model_to_start_from(lmfast, capsys, monkeypatch):
    for i, (_, text, label) in enumerate(easy(40).values):
        Path(f"texts/{label if i else 'kite'}/{i}.txt").mk_write(text)
    Path("more/0.txt").mk_write("a zebra, a zebra and a zebra")
    assert (
        main(
            list(
                map(
                    str,
                    [
                        "train",
                        "texts",
                        "--labels-from-folders",
                        "--unlabelled",
                        "more",
                        "--out",
                        "run",
                        "--bs",
                        4,
                        *SMALL,
                    ],
                )
            )
        )
        == 0
    )
    assert "'kite' has a single example" in capsys.readouterr().err
    earlier = Checkpoint.open("run/lm")
    assert "zebra" in earlier.get_preprocessor().vocab
    Path("stand-in").mkdir()
    torch.save({"model": dict(earlier.weights), "opt": {}}, "stand-in/lstm_fwd.pth")
    Path("stand-in/itos.pkl").write_bytes(pickle.dumps(earlier.get_preprocessor().vocab))
    Path("cut short").mkdir()
    monkeypatch.setattr(
        "fastai.text.learner.untar_data",
        lambda *args, force_download, **kwargs: Path("stand-in" if force_download else "cut short"),
    )
    easy(40).assign(kind=["boat|cake", "cake"] * 20).to_csv("tags.csv", index=False, header=False)
    table = "--header", "none", "--text-col", 1, "--label-col", 2, "--label-delim", "|", "--epochs", 1, "--bs", 4
    assert "run/lm" in lmfast("train", "tags.csv", *table, "--model", "run", status=1)
    for model in "run/lm", "wt103":
        assert "matched by token" in lmfast(
            "train", "tags.csv", *table, "--classifier-epochs", 1, "--model", model, "--out", f"from-{model}"
        )
        tuned = Checkpoint.open(f"from-{model}")
        assert (tuned.labels, tuned.weights.shapes["0.module.encoder.weight"][1]) == (["boat", "cake"], 16)
    assert "Choose with --label-col" in lmfast("train", "tags.csv", "--text-col", 1, "--label-col", "stars", status=1)


@pytest.mark.parametrize(
    ("cells", "labels"),
    [
        ({"a": [["x", "y"], ["y"], [], ["x"]]}, ["x", "y"]),
        ({"a": ["1", "1.0", "2", "2.0"]}, ["1", "2"]),
        ({"a": ["yes", "no", "NA", "Yes"], "b": ["no", "yes", "yes", "no"]}, ["a", "b"]),
    ],
)
def test_labels_as_people_save_them_and_the_text_columns_are_remembered(cells, labels, lmfast):
    texts = {"the title": sentences(24, seed=1), "body": sentences(24)}
    pd.DataFrame(texts | {name: column * 6 for name, column in cells.items()}).to_csv("in.csv", index=False)
    columns = [*(f"--text-col={name}" for name in texts), *(f"--label-col={name}" for name in cells)]
    lmfast("train", "in.csv", *columns, "--out", "run", "--bs", 4, *SMALL)
    assert Checkpoint.open("run").labels == labels
    pd.DataFrame({"label": 1, "input_label": 2, **texts}).to_csv("new.csv", index=False)
    said = rows_in(lmfast("predict", "run", "new.csv"))[0]
    probabilities = [f"p_{label}" for label in labels]
    assert list(said) == ["input_input_label", "input_label", "label", "confidence", *probabilities]
