import io
import json
import os
import pickle
import shutil
import sys
import zipfile
from pathlib import Path

import cloudpickle
import fastai.text.all as fa
import pytest
import torch
from helpers import files_of, flip, posix_only, random_store, run, sentences
from learners import classifier, frame, lm, weights, with_special_case
from safetensors.torch import load_file, save_file, save_model
from torch import nn

from fastai_lmfast import Checkpoint, CheckpointError, FastLMDataLoaders, LMFastError


@pytest.fixture
def learn():
    return lm(FastLMDataLoaders.from_df(frame(), bs=4, seq_len=10))


def assert_same_tensors(ours, theirs):
    assert set(ours) == set(theirs)
    for name, tensor in theirs.items():
        assert (ours[name].dtype, ours[name].shape) == (tensor.dtype, tensor.shape)
        assert ours[name].double().tolist() == tensor.double().tolist()


def odd_tensors():
    kinds = torch.bool, torch.uint8, torch.int16, torch.int64, torch.float16, torch.bfloat16, torch.float64
    views = {"scalar": torch.tensor(2.5), "empty": torch.zeros(0, 3), "view": torch.arange(24.0).view(4, 6)[1:, ::2].T}
    return {str(kind): torch.arange(3).to(kind) for kind in kinds} | views | {"repeated": torch.ones(1).expand(2, 1)}


def test_our_files_and_the_safetensors_package_agree():
    big = torch.cat([torch.zeros(3_000_000), torch.rand(3_000_000), torch.zeros(3_000_000)])[None]
    checkpoint = Checkpoint.save("ck", odd_tensors())
    assert_same_tensors(checkpoint.weights, odd_tensors())
    assert_same_tensors(load_file("ck/weights.safetensors"), odd_tensors())
    assert torch.equal(Checkpoint.save("ck", {"big": big}).weights["big"], big)
    assert torch.equal(load_file("ck/weights.safetensors")["big"], big)
    save_file({name: t.contiguous() for name, t in odd_tensors().items()}, "w.safetensors", {"note": "hi"})
    assert_same_tensors((theirs := Checkpoint.open("w.safetensors")).weights, odd_tensors())
    assert (theirs.meta, theirs.get_preprocessor()) == ({"note": "hi"}, None)


@pytest.mark.parametrize("zipped", [True, False])
def test_torchs_files_old_and_new(zipped):
    torch.save(
        tensors := odd_tensors() | {"p": nn.Parameter(torch.ones(2))}, "w.pth", _use_new_zipfile_serialization=zipped
    )
    for source in "w.pth", Path("w.pth").read_bytes(), Checkpoint.open("w.pth").to_bytes():
        assert_same_tensors((checkpoint := Checkpoint.open(source)).weights, tensors)
        checkpoint.verify()


def test_every_form_holds_the_same(learn):
    saved = Checkpoint.save("ck", learn.model, preprocessor=learn.dls.preprocessor, meta={"loss": torch.tensor(0.5)})
    Path("file").write_bytes(saved.to_bytes())
    zipped = shutil.make_archive("zipped", "zip", base_dir="ck")
    for source in "ck", "file", zipped, saved.to_bytes(), pickle.loads(pickle.dumps(saved.to_dict())), saved:
        checkpoint, other = pickle.loads(pickle.dumps(Checkpoint.open(source))), lm(learn.dls, seed=1)
        checkpoint.verify()
        checkpoint.load_into(other.model)
        assert (checkpoint.meta, checkpoint.get_preprocessor()) == ({"loss": 0.5}, learn.dls.preprocessor)
        assert (weights(other), other.validate()) == (weights(learn), learn.validate())
        assert other.model[1].decoder.weight is other.model[0].encoder.weight
    assert len(load_file("ck/weights.safetensors")) == len(list(learn.model.parameters()))


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's count of the bytes that a process has read")
def test_looking_reads_no_tensor_and_imports_neither_torch_nor_fastai(learn):
    checkpoint = Checkpoint.save("ck", {"big": torch.ones(2**22)}, preprocessor=learn.dls.preprocessor, meta={"a": 1})
    Path("file").write_bytes(checkpoint.to_bytes())
    learn.model.big = nn.Parameter(torch.ones(2**22))
    learn.export()
    script = """
        import sys, psutil
        from fastai_lmfast import Checkpoint
        for source in "ck", "file", open("file", "rb").read(), "export.pkl":
            before = psutil.Process().io_counters().read_chars
            ck = Checkpoint.open(source)
            print(ck.weights.shapes["big"], "big" in ck.weights, ck.get_preprocessor().decode([2]), repr(ck) > "")
            assert psutil.Process().io_counters().read_chars - before < 10**6
        assert not {"torch", "fastai", "spacy"} & set(sys.modules)
    """
    assert run(script) == "(4194304,) True xxbos True\n" * 4


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (lambda: nn.Sequential(nn.Linear(2, 3), nn.Linear(3, 5)), r"1.weight is \(2, 3\) there and \(5, 3\) here"),
        (lambda: nn.Sequential(nn.Linear(2, 3)), "the model has no 1.weight, 1.bias"),
        (lambda: nn.Sequential(nn.Linear(2, 3), nn.Linear(3, 2), nn.Linear(2, 2)), "it lacks 2.weight, 2.bias"),
    ],
)
def test_a_model_that_does_not_fit_is_left_alone(model, message):
    checkpoint, model = Checkpoint.save("ck", nn.Sequential(nn.Linear(2, 3), nn.Linear(3, 2))), model()
    before = weights(model)
    with pytest.raises(CheckpointError, match=message):
        checkpoint.load_into(model)
    assert weights(model) == before


def test_loose_and_tied_loading():
    def pair(tied):
        model = nn.Sequential(nn.Embedding(3, 2), nn.Linear(2, 3))
        model[1].weight = model[0].weight if tied else model[1].weight
        return model

    save_model(source := pair(True), "w.safetensors")  # leaves out one of the tied names
    Checkpoint.open("w.safetensors").load_into(target := pair(True))
    assert weights(target) == weights(source)
    with pytest.raises(CheckpointError, match="tied in the model and differ"):
        Checkpoint.save("ck", pair(False)).load_into(target)
    assert Checkpoint.open("ck").load_into(pair(False)[:1], strict=False) == ([], ["1.weight", "1.bias"])


def test_fastais_pth_files(learn):
    learn.fit(1)
    for path in learn.save("with"), learn.save("without", with_opt=False):
        Checkpoint.open(path).load_into((other := lm(learn.dls, seed=1)).model)
        assert (weights(other), Checkpoint.open(path).get_preprocessor()) == (weights(learn), None)
    learn.save_encoder("encoder")
    Checkpoint.open("models/encoder.pth").load_into((other := lm(learn.dls, seed=1)).model[0])
    assert weights(other.model[0]) == weights(learn.model[0])


@pytest.mark.parametrize(
    ("kind", "make_tok", "needs_bind"),
    [
        (FastLMDataLoaders, lambda: None, False),
        (FastLMDataLoaders, lambda: fa.SentencePieceTokenizer(vocab_sz=50), False),
        (fa.TextDataLoaders, lambda: fa.SpacyTokenizer("de"), False),
        (fa.TextDataLoaders, fa.BaseTokenizer, False),
        (fa.TextDataLoaders, lambda: fa.SentencePieceTokenizer(vocab_sz=50), False),
        (fa.TextDataLoaders, with_special_case, True),
    ],
)
def test_an_export_gives_its_vocabulary_tokenizer_and_weights(kind, make_tok, needs_bind):
    class FromANotebook(fa.Callback):
        def after_fit(self):
            return len

    learn = lm(kind.from_df(frame(), is_lm=True, tok_tfm=make_tok(), bs=4), cbs=FromANotebook())
    learn.fit(1)
    learn.export()
    checkpoint, text = Checkpoint.open("export.pkl"), sentences(1)[0] + " z.B. cat"
    assert_same_tensors(checkpoint.weights, learn.model.state_dict())
    preprocessor = checkpoint.get_preprocessor()
    assert preprocessor.vocab == learn.dls.vocab
    if needs_bind:
        with pytest.raises(LMFastError, match="bind"):
            preprocessor.encode(text)
        preprocessor = preprocessor.bind(tok=make_tok())
    assert preprocessor.encode(text) == learn.dls.test_dl([text]).items[0].tolist()


def test_a_classifiers_export():
    learn = classifier(fa.TextDataLoaders.from_df(frame(), bs=8, num_workers=0))
    learn.export()
    assert Checkpoint.open("export.pkl").get_preprocessor().vocab == learn.dls.vocab[0]
    assert_same_tensors(Checkpoint.open("export.pkl").weights, learn.model.state_dict())


class Trap:
    def __reduce__(self):
        return os.mkdir, ("sprung",)


def test_nothing_in_a_file_runs_or_reaches_outside():
    torch.save({"model": {"w": torch.ones(1)}, "opt": Trap()}, "beside.pth")
    assert Checkpoint.open("beside.pth").weights["w"].item() == 1
    torch.save({"w": Trap()}, "inside.pth")
    torch.save(Trap(), "only.pth")
    Path("plain.pkl").write_bytes(pickle.dumps(Trap()))
    with zipfile.ZipFile(outside := io.BytesIO(Checkpoint.save("ck", {"w": torch.ones(1)}).to_bytes()), "a") as archive:
        archive.writestr("../sprung", "")
    for source in "inside.pth", "only.pth", "plain.pkl", outside.getvalue(), b"", b"just some text":
        with pytest.raises(CheckpointError, match=r"safely.*Checkpoint\.save"):
            Checkpoint.open(source)
    assert not Path("sprung").exists()
    assert not Path("../sprung").exists()


def test_truncation_is_found_on_opening():
    tensors = {"w": torch.ones(100)}
    torch.save(tensors, "new.pth")
    torch.save(tensors, "old.pth", _use_new_zipfile_serialization=False)
    Path("file").write_bytes(Checkpoint.save("ck", tensors).to_bytes())
    for name in "new.pth", "old.pth", "file", "ck/weights.safetensors":
        whole = Path(name).read_bytes()
        for size in range(0, len(whole), 23):
            with pytest.raises(CheckpointError):
                Checkpoint.open(whole[:size])
    os.truncate("ck/weights.safetensors", 200)
    with pytest.raises(CheckpointError, match="truncated"):
        Checkpoint.open("ck")


def test_a_damaged_tensor_is_found_when_it_is_read():
    tensors = {"a": torch.ones(50), "b": torch.full([50], 3.0)}
    Checkpoint.save("ck", tensors)
    torch.save(tensors, "w.pth")
    for source, file in ("ck", "ck/weights.safetensors"), ("w.pth", "w.pth"):
        flip(file, Path(file).read_bytes().index(tensors["b"].numpy().tobytes()) + 9)
        checkpoint = Checkpoint.open(source)
        assert torch.equal(checkpoint.weights["a"], tensors["a"])
        for read in checkpoint.verify, checkpoint.to_dict:
            with pytest.raises(CheckpointError, match=r"'b'.*checksum"):
                read()


def test_a_run_folder_gives_the_newest_whole_checkpoint_unless_one_is_too_new():
    for n in 1, 2, 3:
        Checkpoint.save(f"run/00000{n}", {"n": torch.tensor(n)})
    os.truncate("run/000003/weights.safetensors", 3)
    with pytest.warns(UserWarning, match="000003 is damaged"):
        assert Checkpoint.open("run").weights["n"] == 2
    manifest = Path("run/000003/manifest.json")
    manifest.write_text(json.dumps({**json.loads(manifest.read_text()), "version": 2}))
    with pytest.raises(CheckpointError, match="version 2"):
        Checkpoint.open("run")


def test_saving_over_the_open_checkpoint_is_safe_and_other_folders_are_not_touched():
    old = Checkpoint.save("ck", {"w": torch.ones(3)})
    assert Checkpoint.save("ck", old.weights, meta={"again": True}).weights["w"].sum() == 3
    assert (Checkpoint.save("ck", {"w": torch.zeros(3)}).weights["w"].sum(), old.weights["w"].sum()) == (0, 3)
    with pytest.raises(CheckpointError, match="won't be overwritten"):
        Checkpoint.save(random_store(path="store").path, {})
    with pytest.raises(TypeError, match="meta"):
        Checkpoint.save("ck", {}, meta={"f": print})


@posix_only("resource limits")
def test_a_kill_or_a_full_disk_during_a_save_leaves_the_earlier_checkpoint():
    before = files_of(Checkpoint.save("ck", {"w": torch.ones(3)}).path)
    script = """
        import resource, signal, torch
        from fastai_lmfast import Checkpoint, CheckpointError
        resource.setrlimit(resource.RLIMIT_FSIZE, (10**5, 10**5))
        try:
            Checkpoint.save("ck", {"w": torch.ones(10**6)})
        except CheckpointError as e:
            print(e, flush=True)
        signal.signal(signal.SIGXFSZ, lambda *_: signal.raise_signal(signal.SIGKILL))
        Checkpoint.save("ck", {"w": torch.ones(10**6)})
    """
    assert "Free some space" in run(script, status=-9)
    assert files_of("ck") == before


def test_an_export_in_torchs_old_format(learn):
    learn.dls = learn.dls.new_empty()
    torch.save(learn, "old.pkl", pickle_module=cloudpickle, _use_new_zipfile_serialization=False)
    assert_same_tensors(Checkpoint.open("old.pkl").weights, learn.model.state_dict())
    assert Checkpoint.open("old.pkl").get_preprocessor().vocab == learn.dls.vocab


@pytest.mark.parametrize("prefix", ["module.", "_orig_mod.", "module._orig_mod."])
def test_a_wrappers_prefix_is_ignored(learn, prefix):
    state = {prefix + name: tensor for name, tensor in learn.model.state_dict().items()}
    torch.save(state, "w.pth")
    for source in "w.pth", {"state_dict": state}:
        Checkpoint.open(source).load_into((other := lm(learn.dls, seed=1)).model)
        assert weights(other) == weights(learn)
    with pytest.raises(CheckpointError, match="no tensor's name matches"):
        Checkpoint.open("w.pth").load_into(nn.Linear(1, 1), strict=False)


def test_untied_weights_of_any_file_are_refused_by_a_tied_model(learn):
    state = {name: tensor.clone() for name, tensor in learn.model.state_dict().items()}
    torch.save(state, "equal.pth")
    Checkpoint.open("equal.pth").load_into(learn.model)
    state["1.decoder.weight"] += 1
    torch.save(state, "untied.pth")
    for source in "untied.pth", state:
        with pytest.raises(CheckpointError, match="tied in the model and differ"):
            Checkpoint.open(source).load_into(learn.model)


@pytest.mark.parametrize("zipped", [True, False])
def test_flagged_and_unknown_tensors(zipped):
    z = torch.tensor([1 + 2j, 3 - 4j])
    tensors = {"z": z, "conj": z.conj(), "neg": z.clone().conj().imag}
    odd = {"wide": z.to(torch.complex128), "sparse": torch.eye(2).to_sparse()}
    torch.save(tensors | odd, "w.pth", _use_new_zipfile_serialization=zipped)
    for saved in Checkpoint.save("ck", tensors).weights, Checkpoint.open("w.pth").weights:
        assert {name: saved[name].tolist() for name in tensors} == {name: t.tolist() for name, t in tensors.items()}
    for name in odd:
        with pytest.raises(CheckpointError, match=f"'{name}'.*can't be read"):
            saved[name]


class WithExtra(nn.Linear):
    extra = None

    def get_extra_state(self):
        return self.extra

    def set_extra_state(self, state):
        self.extra = state


@pytest.mark.parametrize("extra", [{"seen": (1, 2), "name": "a"}, torch.tensor(3)])
def test_a_modules_extra_state(extra):
    (model := nn.Sequential(WithExtra(1, 1)))[0].extra = extra
    torch.save(model.state_dict(), "w.pth")
    for source in "w.pth", model.state_dict(), Checkpoint.save("ck", model), Checkpoint.open("w.pth").to_bytes():
        Checkpoint.open(source).load_into(other := nn.Sequential(WithExtra(1, 1)))
        assert other[0].extra == extra
