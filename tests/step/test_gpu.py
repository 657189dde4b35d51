"""What any accelerator must do. Without a GPU, the stand-in device does it."""

from contextlib import contextmanager
from functools import partial

import fastai.text.all as fa
import pandas as pd
import pytest
import torch
from helpers import lists, random_store, sentences
from learners import GPU, STAND_IN, Crash, CrashAt, classifier, frame, lm
from tiny import bert, bert_tok, chat_tok, llama, save_bert, topic_rows
from torch.nn.parallel import DistributedDataParallel

from fastai_lmfast import (
    Checkpoint,
    Classifier,
    DataFraction,
    FastChatDataLoaders,
    FastLMDataLoaders,
    FastStep,
    FastTextBlock,
    FastTextDataLoaders,
    LazyCheckpoint,
    SaveCheckpoint,
    Throughput,
    TokenLoss,
    TokenPerplexity,
    causal_lm_learner,
    export_saved,
    find_label_errors,
    generate,
    sequence_classifier_learner,
    train_language_model,
)
from fastai_lmfast.cli.main import main

on_each_device = pytest.mark.parametrize("device", [GPU, STAND_IN])


@contextmanager
def never_waiting(device):
    if device == "cuda":
        torch.cuda.set_sync_debug_mode("error")  # a copy that blocks would raise
    try:
        yield
    finally:
        if device == "cuda":
            torch.cuda.set_sync_debug_mode("default")


@on_each_device
@pytest.mark.parametrize("options", [{}, {"collate_fn": tuple}, {"collate_fn": tuple, "num_workers": 2}])
def test_batches_reach_the_device_without_waiting_for_it(options, device):
    store = random_store(200)
    on_cpu, moved = (FastLMDataLoaders.from_store(store, bs=8, device=d, **options).train for d in ("cpu", device))
    with never_waiting(device):
        batches = list(moved)
    kinds = {(x.device.type, type(x).__name__, type(y).__name__) for x, y in batches}
    assert kinds == {(device, "LMTensorText", "TensorText")}
    assert lists(batches) == lists(on_cpu)


@on_each_device
def test_a_fit_with_dropout_resumes_with_the_devices_own_random_numbers(device):
    def fit(*cbs):
        dls = FastLMDataLoaders.from_store(random_store(16), bs=8, seq_len=6, device=device)
        learn = lm(dls, metrics=TokenLoss())
        (learn.to_fp16() if device == "cuda" else learn).fit_one_cycle(2, 2e-2, cbs=[Throughput(), *cbs])
        assert next(learn.model.parameters()).device.type == device
        return list(map(float, learn.recorder.losses))

    with pytest.raises(Crash):
        fit(SaveCheckpoint("run", every=1), CrashAt(3))
    assert fit(SaveCheckpoint("run")) == pytest.approx(fit(), rel=1e-3 if device == "cuda" else 0, abs=0)


@on_each_device
def test_a_classifier_predicts_and_a_language_model_writes(device):
    dls = FastTextDataLoaders.from_df(frame(12), bs=4, device=device)
    (learn := classifier(dls, metrics=fa.accuracy, cbs=FastStep())).fit(1)
    assert learn.predict("The cat")[0] in ("odd", "even")
    learn = lm(FastTextDataLoaders.from_df(frame(12), is_lm=True, bs=4, device=device))
    learn.model.to(device)
    assert generate(learn, "the cat", 3).startswith("the cat")


@on_each_device
def test_the_command_takes_the_device_and_the_step_only_if_it_is_tested_there(device, monkeypatch):
    fa.Path("a.txt").write_text("\n".join(sentences(12)))
    seen, fit = [], fa.Learner.fit
    monkeypatch.setattr(fa.Learner, "fit", lambda learn, *args, **kw: seen.append(learn) or fit(learn, *args, **kw))
    sizes = "--emb-sz 8 --n-hid 8 --n-layers 1 --epochs 1 --bs 4 --seq-len 12 --words 2"
    assert main(f"train a.txt --articles line --gpu --out run {sizes}".split()) == 0
    assert (seen[0].dls.device.type, hasattr(seen[0], "fast_step")) == (device, device == "cuda")
    assert Checkpoint.open("run").meta["finished"]


@on_each_device
@pytest.mark.parametrize("model", ["encoder", "scratch"])
def test_a_classifier_from_the_command_says_the_same_on_a_cpu(model, device):
    for part in bert(), bert_tok():
        part.save_pretrained("encoder")
    (rows := pd.DataFrame(topic_rows(n=10), columns=["text", "label"])).to_csv("rows.csv", index=False)
    options = "" if model == "encoder" else "--emb-sz 16 --n-hid 16 --n-layers 1 --seq-len 4 --min-freq 1"
    assert main(f"train rows.csv --label-col label --model {model} --bs 8 --gpu --out run {options}".split()) == 0
    on_gpu, on_cpu = (Classifier.open("run", device=where).predict(rows.text) for where in (device, "cpu"))
    assert on_gpu.p_boat.to_numpy() == pytest.approx(on_cpu.p_boat.to_numpy(), abs=1e-3)
    assert (on_gpu.label == rows.label).mean() > 0.9
    for command in "eval run rows.csv", "predict run rows.csv --out preds.csv", "export run export":
        assert main(command.split()) == 0
    assert list(pd.read_csv("preds.csv").label) == list(Classifier.open("export").predict(rows.text).label)


@on_each_device
def test_packed_conversations_train_as_on_a_cpu(device):
    tok, sums = chat_tok(), [{"prompt": "wave" * (i % 7) + "?", "completion": " sail" * (i % 5 + 1)} for i in range(23)]

    def losses(device):
        dls = FastChatDataLoaders.from_files(sums, tok=tok, bs=2, seq_len=80, valid_pct=0.2, seed=0, device=device)
        (learn := causal_lm_learner(dls, llama(len(tok)))).fit(2, 1e-3)
        return [*map(float, learn.recorder.losses), learn.validate()[0]]

    assert losses(device) == pytest.approx(losses("cpu"), rel=1e-4)


@on_each_device
def test_the_command_teaches_an_adapter_to_answer(device):
    for part in (tok := chat_tok()), llama(len(tok), hidden_size=32, initializer_range=0.3):
        part.save_pretrained("model")
    chats = pd.DataFrame({"prompt": [f"wave {i}" for i in range(40)], "completion": " a cupcake"})
    chats.to_json("chats.jsonl", orient="records", lines=True)
    options = "--model model --lora 8 --lr 0.02 --gpu --out run"
    assert main(f"train chats.jsonl {options}".split()) == 0
    export_saved("run", "export")
    for saved, where in ("run", device), ("run", "cpu"), ("export", None):
        assert generate(saved, [{"role": "user", "content": "wave 7"}], temperature=0, device=where) == "a cupcake"


@on_each_device
def test_an_encoders_learner_and_the_labelling_loop(device):
    rows = pd.DataFrame(topic_rows(n=6), columns=["text", "label"])
    dls = FastTextDataLoaders.from_df(rows, tok_tfm=save_bert(), bs=8, seed=0, device=device)
    (learn := sequence_classifier_learner(dls, "encoder", cbs=FastStep())).fit_head()
    learn.fine_tune(1)
    learn.calibrate()
    learn.save_pretrained("saved")
    assert next(learn.model.parameters()).device.type == device
    assert Classifier.open("saved", device).evaluate(rows).accuracy > 0.9
    rows.loc[3, "label"] = "tree"
    assert find_label_errors(rows, model="encoder", gpu=True).index[0] == 3


@on_each_device
def test_a_data_block_a_fraction_negatives_and_a_lazy_checkpoint(device):
    block = fa.DataBlock(FastTextBlock.from_df("text", is_lm=True), get_x=fa.ColReader("text"))
    dls = block.dataloaders(frame(24), bs=4, seq_len=6, device=device)
    (learn := lm(dls, metrics=TokenPerplexity())).fit(1, cbs=[DataFraction(0.5), FastStep(negatives=2)])
    Checkpoint.save("saved", learn.model, preprocessor=dls.preprocessor)
    assert lm(dls, 1, cbs=LazyCheckpoint("saved")).validate()[0] == pytest.approx(learn.validate()[0], rel=1e-4)
    assert generate("saved", "the", 3, temperature=0, device=device) == generate(learn, "the", 3, temperature=0)


SIZES = {"emb_sz": 8, "n_hid": 8, "n_layers": 1, "epochs": 1, "bs": 4, "seq_len": 12}


@on_each_device
def test_fastais_default_device_can_choose_the_cpu(device, monkeypatch):
    monkeypatch.setattr(fa.defaults, "use_cuda", False)
    assert train_language_model(sentences(12), **SIZES).dls.device.type == "cpu"
    with pytest.raises(ValueError, match=r"default_device\(False\)"):
        train_language_model(sentences(12), gpu=True, **SIZES)


@pytest.mark.stand_in
def test_mixed_precision_is_refused_where_it_cant_be_had():
    with pytest.raises(ValueError, match="mixed_precision=True needs a CUDA GPU"):
        train_language_model(sentences(12), mixed_precision=True, **SIZES)


@pytest.mark.stand_in
def test_the_stand_in_has_no_float64():
    with pytest.raises(TypeError, match="float64"):
        torch.ones(2, device="standin").double()


@pytest.mark.gpu
def test_a_model_that_overflows_float16_trains_in_float32_or_raises(monkeypatch):
    monkeypatch.setattr("fastai_lmfast.training.fitting.has_bfloat16", lambda device: False)
    model = llama(len(tok := chat_tok()))
    model.model.layers[0].mlp.down_proj.weight.data *= 1e10
    for part in model, tok:
        part.save_pretrained("model")
    train = partial(train_language_model, sentences(20), model="model", epochs=1, bs=2, seq_len=16)
    assert all(loss.isfinite() for loss in train().recorder.losses)
    with pytest.raises(ValueError, match=r"overflows float16.*mixed_precision=False"):
        train(mixed_precision=True, out="run")


@pytest.mark.gpu
@pytest.mark.parametrize("make", [lm, classifier])
def test_graphs_and_the_kernel_train_under_distributed_data_parallel(make, tmp_path, monkeypatch):
    def fit(*cbs):
        dls = FastTextDataLoaders.from_df(frame(60), is_lm=make is lm, bs=4, seq_len=6, seed=0, device="cuda")
        # The head has no hidden layer, since rounding can flip a ReLU, and the two fits would then drift apart.
        learn = make(dls, drop_mult=1e-12, cbs=list(cbs), **({} if make is lm else {"lin_ftrs": [], "seq_len": 6}))
        learn.model = DistributedDataParallel(model := learn.model.cuda())
        learn.model.reset, learn.splitter = model.reset, fa.trainable_params
        learn.opt_func = partial(fa.Adam, eps=1e-2)  # with a small eps, Adam magnifies the rounding of a zero
        learn.fit(1, 1e-2)
        return list(model.parameters())

    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")
    torch.distributed.init_process_group("nccl", f"file://{tmp_path}/group", rank=0, world_size=1)
    try:
        torch.testing.assert_close(fit(FastStep(graphs=True, kernel=True)), fit(), atol=1e-4, rtol=0)
    finally:
        torch.distributed.destroy_process_group()
