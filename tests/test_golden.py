"""Files as each released format version wrote them. They never change; a new version adds its own."""

import json
import os
import pathlib
import shutil
from pathlib import Path

import fastai.text.all as fa
import golden_recipes_0_3 as recipes
import golden_recipes_0_4 as recipes_0_4
import golden_recipes_0_5 as recipes_0_5
import numpy as np
import pytest
import torch
from golden_recipes import golden_classifier, golden_classifier_fit
from helpers import GOLDEN, articles_of, assert_the_other_fastais_checkpoint_loads, lists, released_pickles, unpickled
from learners import bigram

from fastai_lmfast import (
    Checkpoint,
    CheckpointError,
    Classifier,
    FastLMDataLoaders,
    LMPreLoader,
    SaveCheckpoint,
    TokenStore,
    train_classifier,
    verify_saved,
)
from fastai_lmfast.cli.main import main
from fastai_lmfast.pretrained.causal import causal_model_in


def test_the_store_of_version_1():
    store = TokenStore.open(GOLDEN / "store-1")
    store.verify()
    assert list(map(store.preprocessor.decode, store)) == [
        "xxbos xxmaj the cat sat .",
        "xxbos a dog ran !",
        "xxbos xxmaj zoë saw the cat .",
        "xxbos xxup the xxup end",
    ]
    assert store.preprocessor.encode("A dog ran!") == articles_of(store)[1]
    assert store.fraction(0.5, seed=7).indices.tolist() == [0, 2, 3]
    assert lists(LMPreLoader(store, 1, 30, shuffle=True, seed=7))[0][0] == [
        [2, 8, 9, 10, 12, 11, 2, 13, 14, 15, 16, 2, 8, 17, 18, 9, 10, 11, 2, 7, 9, 7]
    ]


def test_the_checkpoint_of_version_1():
    checkpoint = Checkpoint.open(GOLDEN / "checkpoint-1")
    checkpoint.verify()
    assert checkpoint.meta == {"note": "golden"}
    assert checkpoint.get_preprocessor() == TokenStore.open(GOLDEN / "store-1").preprocessor
    assert {name: (tensor.dtype, tensor.tolist()) for name, tensor in checkpoint.weights.items()} == {
        "encoder": (torch.float32, [[0, 1, 2], [3, 4, 5]]),
        "decoder": (torch.float32, [[0, 1, 2], [3, 4, 5]]),
        "steps": (torch.int64, 7),
    }


def test_what_fastai_1_wrote():
    assert_the_other_fastais_checkpoint_loads(fa, 1)
    store = TokenStore.open(GOLDEN / "store-1-fastai1")
    dls = FastLMDataLoaders.from_store(store, store, bs=1)
    assert store.preprocessor.decode(dls.valid.one_batch()[0][0]) == "xxbos xxmaj the cat sat . xxbos a dog ran"


def golden_fit(*cbs):
    store = TokenStore.open(GOLDEN / "store-1")
    learn = bigram(FastLMDataLoaders.from_store(store, store, bs=2, seq_len=3, device="cpu"))
    fa.nn.init.zeros_(learn.model.weight)
    learn.fit_one_cycle(2, 0.1, cbs=list(cbs))
    return learn.model.weight


def test_the_run_of_version_1_resumes(capsys):
    resumed = golden_fit(SaveCheckpoint(shutil.copytree(GOLDEN / "run-1", "run")))
    assert "at epoch 1, batch 2" in capsys.readouterr().out
    assert torch.allclose(resumed, golden_fit(), atol=1e-5)


def test_an_unfinished_run_of_an_earlier_release_is_refused_if_a_setting_has_changed():
    learn = golden_classifier()
    with pytest.raises(CheckpointError, match=r"length in epochs 2 -> 3.*LazyCheckpoint"):
        learn.fit_one_cycle(3, 0.01, cbs=SaveCheckpoint(shutil.copytree(GOLDEN / "run-0.2", "run")))


def test_every_checkpoint_of_every_run_opens_whole():
    folders = [path.parent for path in GOLDEN.rglob("state.json")]
    assert len(folders) >= 35
    for checkpoint in map(Checkpoint.open, folders):
        checkpoint.verify()
        state = checkpoint.training_state()
        assert checkpoint.to_dict()["weights"] and state["optimizer"]
        assert not (checkpoint.path / "preprocessor.json").exists() or checkpoint.get_preprocessor().vocab
        assert len(state["rows"]) == checkpoint.meta["epoch"]


def test_a_released_export_predicts_and_trains_on():
    expected = released_pickles(2)
    learn = fa.load_learner("export-fastai2.pkl")
    scores = learn.get_preds(dl=[(torch.tensor([[2, 9, 10]]),)])[0][0, -1]
    assert torch.allclose(scores, torch.tensor(expected["scores"]))
    assert learn.predict("The cat", 2, no_bar=True).startswith("The cat")
    assert Checkpoint.open("export-fastai2.pkl").get_preprocessor() == TokenStore.open("store-1").preprocessor
    learn.dls = unpickled("loaders.pkl")
    learn.remove_cb(SaveCheckpoint).fit(1)  # its run folder is on the machine that wrote it
    assert learn.recorder.metric_names[-3:-1] == ["tokens_per_s", "data_wait"]


def test_released_pickles_of_views_and_loaders_give_the_same_batches():
    expected = released_pickles(2)
    assert articles_of(unpickled("view.pkl")) == expected["view"]
    assert lists(unpickled("loader.pkl")) == expected["loader"]
    assert lists(unpickled("preloader.pkl")) == expected["preloader"]
    assert lists(unpickled("loaders.pkl").valid) == expected["loaders"]


@pytest.fixture(autouse=True)
def posix_paths(monkeypatch):
    "fastai's pickles hold a `Path`, and Python can't make Linux's kind on Windows. Its users know this remedy."
    if os.name == "nt":
        monkeypatch.setattr(pathlib, "PosixPath", pathlib.WindowsPath)


@pytest.fixture
def of_0_2():
    "Put the pickles of release 0.2 here, beside their stores, and return what they should give."
    shutil.copytree(GOLDEN / "pickles-0.2", ".", dirs_exist_ok=True)
    return json.loads(Path("expected.json").read_text())


@pytest.mark.parametrize("name", ["classifier", "block", "lm-block", "transformers"])
def test_the_exports_and_loaders_of_0_2_predict_and_train_on(name, of_0_2):
    learn, dls = fa.load_learner(f"{name}.pkl"), unpickled(f"{name}-loaders.pkl")
    if name == "lm-block":
        scores = learn.get_preds(dl=[(torch.tensor([[2, 9, 10]]),)])[0][0, -1]
    elif name == "transformers":
        scores = learn.get_preds(dl=[(torch.tensor([[2, 3, 5]]), torch.tensor([[0, 1, 2]]))])[0][0, -1]
    else:
        scores = learn.predict("the sail is up")[2]
    assert scores.tolist() == pytest.approx(of_0_2[name], abs=1e-5)
    assert lists(dls.valid) == of_0_2[f"{name} batches"]
    learn.dls = dls
    learn.fit(1)
    assert len(learn.recorder.losses) == len(dls.train)


def test_the_classifiers_run_of_0_2_resumes(capsys):
    resumed = golden_classifier_fit(SaveCheckpoint(shutil.copytree(GOLDEN / "run-0.2", "run")))
    assert "at epoch 1, batch 2" in capsys.readouterr().out
    assert torch.allclose(resumed, golden_classifier_fit(), atol=5e-3)  # batch norm on 4 rows magnifies rounding


@pytest.fixture
def of_0_3():
    shutil.copytree(GOLDEN / "0.3", ".", dirs_exist_ok=True)
    return json.loads(Path("expected.json").read_text())


def test_a_run_of_0_3_that_read_its_padding_another_way_is_refused(of_0_3):
    with pytest.raises(CheckpointError, match=r"the data.*LazyCheckpoint"):
        recipes.with_stand_in().fit_one_cycle(2, 1e-2, cbs=SaveCheckpoint("with_stand_in-run"))


@pytest.mark.parametrize(("name", "step"), [("seeded", {"seed": 0}), ("joined", {"stable_split": False})])
def test_the_runs_of_0_3_go_on_after_their_upgrade_steps(name, step, of_0_3, capsys):
    def losses(**options):
        (learn := getattr(recipes, name)(**options)).fit_one_cycle(2, 1e-2, cbs=SaveCheckpoint(f"{name}-run"))
        return list(map(float, learn.recorder.losses))

    with pytest.raises(CheckpointError, match="the data"):
        losses()
    assert losses(**step) == pytest.approx(of_0_3[name], abs=1e-3)
    assert "resuming" in capsys.readouterr().out


def test_the_exports_and_loaders_of_0_3(of_0_3):
    assert fa.load_learner("classifier.pkl").predict("the sail is up")[2].tolist() == pytest.approx(
        of_0_3["classifier"], abs=1e-5
    )
    scores = fa.load_learner("lm.pkl").get_preds(dl=[(torch.tensor([[2, 9, 10]]),)])[0][0, -1]
    assert scores.tolist() == pytest.approx(of_0_3["lm"], abs=1e-5)
    assert lists(unpickled("loaders.pkl").valid) == of_0_3["loaders"]


@pytest.mark.parametrize("folder", ["adapter", "adapter-run"])
def test_the_adapter_of_0_3(folder, of_0_3):
    logits = causal_model_in(Checkpoint.open(folder)).eval()(torch.tensor([[2, 3, 4]])).logits
    assert logits[0, -1].tolist() == pytest.approx(of_0_3["adapter"], abs=1e-5)


def test_the_commands_classifier_of_0_3_predicts_and_is_trained_further(of_0_3):
    recipes.write_sources()
    further = train_classifier("table.csv", model="command-run", classifier_epochs=1, valid_pct=0)
    assert further.labels == ["boat", "food"]
    assert main(["predict", "command-run", "table.csv", "--out", "said.jsonl"]) == 0
    assert json.loads(Path("said.jsonl").read_text().splitlines()[0])["p_boat"] == pytest.approx(
        of_0_3["command"], abs=1e-5
    )


@pytest.fixture
def of_0_4():
    shutil.copytree(GOLDEN / "0.4", ".", dirs_exist_ok=True)
    return json.loads(Path("expected.json").read_text())


@pytest.mark.parametrize("source", ["encoder.pkl", "encoder-export"])
def test_the_encoders_exports_of_0_4(source, of_0_4):
    probs = Classifier.open(source).predict(recipes_0_4.TEXTS).filter(like="p_").to_numpy()
    assert probs == pytest.approx(np.array(of_0_4["encoder"]), abs=1e-5)
    assert fa.load_learner("encoder.pkl").predict(recipes_0_4.TEXTS[0])[2].numpy() == pytest.approx(probs[0], abs=1e-5)


def test_the_chat_models_exports_of_0_4(of_0_4):
    learn = fa.load_learner("chat.pkl")
    assert learn.predict("a sail", 6, temperature=0) == of_0_4["chat"]
    torch.testing.assert_close(causal_model_in(Checkpoint.open("chat-export")).state_dict(), learn.model.state_dict())


@pytest.mark.parametrize("name", ["encoder", "chat"])
def test_the_loaders_and_unfinished_runs_of_0_4(name, of_0_4, capsys):
    assert lists(unpickled(f"{name}-loaders.pkl").valid) == of_0_4[f"{name} batches"]
    (learn := getattr(recipes_0_4, name)()).fit_one_cycle(2, 1e-2, cbs=SaveCheckpoint(f"{name}-unfinished"))
    assert "resuming" in capsys.readouterr().out
    assert list(map(float, learn.recorder.losses)) == pytest.approx(of_0_4[f"{name} losses"], abs=1e-4)


@pytest.mark.parametrize(("name", "status", "words"), [("encoder", 1, "--no-resume"), ("ulmfit", 0, "skipping fit 1")])
def test_the_commands_classifiers_of_0_4_resume_if_their_split_is_the_same(name, status, words, of_0_4, lmfast):
    command = [*recipes_0_4.COMMANDS[name][0].split(), "--out", of_0_4[f"{name} folder"]]
    assert words in lmfast(*command, status=status)
    assert verify_saved(of_0_4[f"{name} folder"])


@pytest.mark.parametrize("name", ["lm", "chat"])
def test_the_commands_unfinished_runs_of_0_4_resume(name, of_0_4, capsys):
    assert main([*recipes_0_4.COMMANDS[name][0].split(), "--out", of_0_4[f"{name} folder"]]) == 0
    assert "resuming" in capsys.readouterr().out
    size = sum(float(t.double().abs().sum()) for t in Checkpoint.open(of_0_4[f"{name} folder"]).weights.values())
    assert size == pytest.approx(of_0_4[f"{name} command"], rel=1e-3)


@pytest.fixture
def of_0_5():
    shutil.copytree(GOLDEN / "0.5", ".", dirs_exist_ok=True)
    shutil.copytree(GOLDEN / "0.4/encoder", "encoder")
    return json.loads(Path("expected.json").read_text())


def size_of(model):
    return sum(float(p.detach().double().abs().sum()) for p in model.parameters())


def test_the_unfinished_run_of_two_stages_of_0_5_resumes(of_0_5, capsys):
    learn = recipes_0_5.two_stages("unfinished")
    assert "resuming from checkpoint 000012" in capsys.readouterr().out
    assert size_of(learn.model) == pytest.approx(of_0_5["finished"], rel=1e-5)
    assert np.array(learn.recorder.values) == pytest.approx(np.array(of_0_5["table"]), rel=1e-5)


@pytest.mark.parametrize(
    ("folder", "name"), [("finished", "finished"), ("edited", "edited"), ("edited/superseded/000015", "finished")]
)
def test_the_finished_runs_of_0_5_open(folder, name, of_0_5):
    assert verify_saved(folder)
    Checkpoint.open(folder).load_into(model := recipes_0_5.two_stages("new", lr=0.5).model)
    assert size_of(model) == pytest.approx(of_0_5[name], rel=1e-6)


@pytest.mark.parametrize("kind", recipes_0_5.CALLS)
@pytest.mark.parametrize("saved", ["run", "export"])
def test_the_classifiers_of_0_5(kind, saved, of_0_5):
    path = Path(f"{kind}-{saved}")
    table = Classifier.open(next(path.glob("export.pkl"), path)).predict(recipes_0_5.TEXTS)
    assert table[["p_2", "p_10"]].to_numpy() == pytest.approx(np.array(of_0_5[kind]), abs=1e-5)


@pytest.mark.parametrize("kind", recipes_0_5.CALLS)
def test_the_calls_runs_of_0_5_resume_and_are_reused(kind, of_0_5, capsys):
    for run, notice in ("unfinished", "resuming"), ("run", "already finished"):
        probs = recipes_0_5.classifier(kind, f"{kind}-{run}").predict(recipes_0_5.TEXTS)[["p_2", "p_10"]].to_numpy()
        assert notice in capsys.readouterr().out
        assert probs == pytest.approx(np.array(of_0_5[kind]), abs=5e-3)
        assert not Path(f"{kind}-{run}/superseded").exists()
