import gc
import inspect
import os
import pickle
import warnings

import fastai.text.all as fa
import psutil
import pytest
import torch
from helpers import posix_only
from learners import classifier, frame, lm, weights

from fastai_lmfast import Checkpoint, CheckpointError, FastLMDataLoaders, LazyCheckpoint
from fastai_lmfast.checkpoint.weights import Stored


@pytest.fixture
def trained():
    learn = lm(FastLMDataLoaders.from_df(frame(), bs=4, seq_len=10), seed=5)
    Checkpoint.save("ck", learn.model, preprocessor=learn.dls.preprocessor)
    return learn


@pytest.fixture
def reads(monkeypatch):
    seen, read = [], Stored.read
    monkeypatch.setattr(Stored, "read", lambda self, scratch=None: seen.append(self) or read(self, scratch))
    return seen


def exported(learn):
    learn.export()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        loaded = fa.load_learner("export.pkl")
    loaded.predict("The", no_bar=True)
    return loaded


USES = {
    "validate": lambda learn: learn.validate() and learn,
    "predict": lambda learn: learn.predict("The", no_bar=True) and learn,
    "fit": lambda learn: learn.fit(1, 0.0, wd=0) or learn,
    "lr_find": lambda learn: learn.lr_find(num_it=8, show_plot=False, suggest_funcs=None) or learn,
    "save": lambda learn: lm(learn.dls).load(learn.save("m").stem),
    "export": exported,
    "pickle": lambda learn: pickle.loads(pickle.dumps(learn.model)),
    "call": lambda learn: learn.model(learn.dls.one_batch()[0]) and learn,
}


@pytest.mark.parametrize("use", USES)
def test_weights_are_read_once_and_before_any_use(trained, reads, use):
    learn = lm(trained.dls, cbs=LazyCheckpoint("ck"))
    learn.freeze(), learn.unfreeze()
    assert reads == []
    result = USES[use](learn)
    assert len(reads) == len(list(learn.model.parameters()))
    assert weights(result) == weights(trained)
    learn.fit(1)
    assert (weights(learn) != weights(trained), len(reads)) == (True, len(list(learn.model.parameters())))


def test_a_later_load_wins(trained, reads):
    (other := lm(trained.dls, seed=9)).save("m")
    other.save_encoder("e")
    learn = lm(trained.dls).add_cb(LazyCheckpoint("ck")).load("m")
    assert (learn.validate(), reads) == (other.validate(), [])
    learn = lm(trained.dls, cbs=LazyCheckpoint("ck")).load_encoder("e")
    learn.validate()
    assert weights(learn.model[0]) == weights(other.model[0])


def test_the_checkpoint_wins_over_pretrained_weights(trained, reads):
    lm(trained.dls, seed=9).save("wt", with_opt=False)
    fa.save_pickle("models/wt.pkl", trained.dls.vocab)
    learn = lm(trained.dls, pretrained_fnames=["wt", "wt"], cbs=LazyCheckpoint("ck"))
    assert reads == []
    assert weights(learn) == weights(trained)


def test_a_removed_callback_leaves_the_model_alone(trained):
    learn = lm(trained.dls, cbs=LazyCheckpoint("ck")).remove_cb(LazyCheckpoint)
    assert weights(learn) == weights(lm(trained.dls))


def test_an_encoder_goes_into_a_classifier(trained):
    trained.save_encoder("e")
    dls = fa.TextDataLoaders.from_df(frame(), text_vocab=trained.dls.vocab, bs=8, num_workers=0)
    assert weights(classifier(dls, cbs=LazyCheckpoint("models/e.pth")).model[0].module) == weights(trained.model[0])


@pytest.mark.parametrize("change", [lambda v: v[::-1], lambda v: [*v[:12], "new", *v[15:]]])
def test_another_vocabulary_is_matched_as_fastai_matches_it(trained, change, capsys):
    torch.nn.init.normal_(trained.model[1].decoder.bias)
    Checkpoint.save("ck", trained.model, preprocessor=trained.dls.preprocessor)
    dls = FastLMDataLoaders.from_df(frame(), text_vocab=change(trained.dls.vocab), bs=4)
    expected = fa.match_embeds(trained.model.state_dict(), trained.dls.vocab, dls.vocab)
    assert weights(lm(dls, cbs=LazyCheckpoint("ck"))) == {name: t.tolist() for name, t in expected.items()}
    assert "matched by token" in capsys.readouterr().out


def test_the_vocabulary_that_counts_is_the_one_at_loading(trained):
    learn = lm(trained.dls, cbs=LazyCheckpoint("ck"))
    learn.dls = FastLMDataLoaders.from_df(frame(), text_vocab=trained.dls.vocab[::-1], bs=4)
    assert weights(learn) == weights(lm(learn.dls, cbs=LazyCheckpoint("ck"))) != weights(trained)


def test_what_cannot_load_fails_at_once(trained):
    with pytest.raises(CheckpointError, match="nowhere"):
        LazyCheckpoint("nowhere")
    with pytest.raises(CheckpointError, match="does not fit"):
        lm(FastLMDataLoaders.from_df(frame(), min_freq=1, bs=4), cbs=LazyCheckpoint(trained.save("m")))


@posix_only("list of a process's open files")
def test_a_waiting_model_shows_its_own_signature_and_a_loaded_one_holds_no_file(trained):
    learn = lm(trained.dls, cbs=LazyCheckpoint("ck"))
    assert inspect.signature(learn.model[0].forward) == inspect.signature(trained.model[0].forward)
    assert [file for file in psutil.Process().open_files() if f"{os.getcwd()}/ck/" in file.path]
    learn.validate()
    gc.collect()
    assert not [file for file in psutil.Process().open_files() if f"{os.getcwd()}/ck/" in file.path]
