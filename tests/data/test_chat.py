"""Conversations: their ids and masks, packed rows, the loss, and the commands."""

import json
import shutil
import warnings
from pathlib import Path

import fastai.text.all as fa
import numpy as np
import pandas as pd
import pytest
import torch
import torch.nn.functional as F
import transformers
from chats import CASES, TOK, answers, loaders, with_masks
from helpers import GOLDEN, flip, run_on_two_ranks
from hypothesis import given, settings
from hypothesis import strategies as st
from learners import Crash, CrashAfterStep
from tiny import MARKING, PLAIN, chat_tok, llama

from fastai_lmfast import (
    DataFraction,
    FastChatDataLoaders,
    FastLMDataLoaders,
    FastStep,
    SaveCheckpoint,
    SourceError,
    StoreError,
    TokenStore,
    causal_lm_learner,
    generate,
)
from fastai_lmfast.step import loss as fused

SUMS = [{"prompt": "wave" * (i % 7) + f" {i}?", "completion": " sail" * (i % 5 * 3) + str(i)} for i in range(23)]


def learner(dls, model=None, **options):
    return causal_lm_learner(dls, model or llama(len(TOK)), **options).remove_cb(fa.ProgressCallback)


contents = st.lists(st.sampled_from(["a", " ", "\n", "sail", "é", "😀", "</turn>", "assistant"]), max_size=5).map(
    "".join
)
chats = st.lists(st.tuples(contents, contents.map("{}x".format)), min_size=1, max_size=3).map(
    lambda pairs: [{"role": r, "content": o} for pair in pairs for r, o in zip(["user", "assistant"], pair)]
)


@settings(max_examples=25)
@given(st.lists(chats, min_size=1, max_size=4))
def test_ids_and_masks_are_the_templates_own_however_the_answers_are_found(conversations):
    marking = chat_tok(MARKING)
    own = marking.apply_chat_template(conversations, return_assistant_tokens_mask=True, return_dict=True)
    expected = sorted(zip(own.input_ids, own.assistant_masks))
    for template in MARKING, PLAIN, PLAIN.replace("add_generation_prompt", "false"):
        assert sorted(with_masks(loaders(conversations, chat_tok(template)).train.store)) == expected


def test_the_layouts_and_the_hard_cases():
    both = "The sail.</turn>The oars.</turn>", "Yes.</turn>"
    assert answers(CASES / "turns.jsonl") == answers(CASES / "from_value.json") == list(both)
    assert answers(CASES / "parts.jsonl") == ["The oak.</turn>"]
    called = answers(CASES / "calls.jsonl")[0]
    assert ('"name": "tide"' in called, called.count("high"), "The tide at" in called) == (True, 1, False)
    records = list(map(json.loads, (CASES / "calls.jsonl").read_text().splitlines()))
    assert "The tide at a pier" in TOK.decode(loaders(records).train.store[0])
    forgets = chat_tok((CASES / "forgets.jinja").read_text())
    assert answers(CASES / "thoughts.jsonl", forgets) == ["Four.</turn><think>Take one off.</think>Three.</turn>"]
    assert answers(CASES / "joined.jsonl", chat_tok(None)) == [" sail</s>", " cupcake</s>", "\nyes</s>"]
    alpaca = loaders([{"instruction": "Add", "input": "1 2", "output": 3}]).train.store[0]
    assert TOK.decode(alpaca) == "<s><turn>user\nAdd\n\n1 2</turn>\n<turn>assistant\n3</turn>\n"


@pytest.mark.parametrize("ending", ["csv", "parquet", "json", "jsonl"])
def test_a_table_reads_alike_in_every_format(ending):
    turns = [
        [{"role": "user", "content": o["prompt"]}, {"role": "assistant", "content": o["completion"]}] for o in SUMS
    ]
    expected, file = sorted(with_masks(loaders(SUMS).train.store)), f"t.{ending}"
    columns = {"prompt_col": "q", "answer_col": "a"}
    for df, options in (
        (pd.DataFrame({"messages": turns}), {}),
        (pd.DataFrame(SUMS).set_axis(["q", "a"], axis=1), columns),
    ):
        if "json" in ending:
            df.to_json(file, orient="records", lines=ending == "jsonl")
        else:
            getattr(df, f"to_{ending}")(file)
        assert sorted(with_masks(loaders(file, **options).train.store)) == expected
        assert (
            sorted(with_masks(FastChatDataLoaders.from_df(df, tok=TOK, valid_pct=0, **options).train.store)) == expected
        )


@pytest.mark.parametrize(
    ("turns", "cause"),
    [
        ([("narrator", "Hi"), ("assistant", "Ho")], "'narrator' is unknown"),
        ([("system", "Hi"), ("assistant", "Ho")], "This template has no system turn"),
    ],
)
def test_an_error_names_the_line(turns, cause):
    wrong = {"messages": [{"role": role, "content": content} for role, content in turns]}
    Path("t.jsonl").write_text(f"{json.dumps(SUMS[0])}\n{json.dumps(wrong)}\n")
    with pytest.raises(SourceError, match=f"t.jsonl, line 2: .*{cause}"):
        loaders("t.jsonl", chat_tok((CASES / "strict.jinja").read_text()))


def test_too_long_is_an_error_unless_it_is_dropped_or_cut():
    longest = loaders(file := CASES / "long_prompt.jsonl").train.seq_len
    with pytest.raises(ValueError, match=f"1 conversation of 2 .* seq_len={longest}"):
        loaders(file, seq_len=32)
    for too_long in "drop", "cut":
        (learn := learner(dls := loaders(file, seq_len=32, too_long=too_long))).fit(1)
        assert (len(dls.train.store), bool(learn.recorder.losses[-1].isfinite())) == (1, True)
    ((_, y),) = loaders([{"prompt": "a", "completion": " sail" * 40}], seq_len=16, too_long="cut").train
    assert (y.shape, TOK.decode(y[0, -2])) == ((1, 16), " sail")
    with pytest.raises(ValueError, match="row of 32"):
        learner(loaders(file), llama(len(TOK), max_position_embeddings=32))


@settings(max_examples=10)
@given(st.integers(40, 200), st.integers(1, 4))
def test_each_epoch_has_every_conversation_once_and_whole(seq_len, bs):
    dl, orders = loaders(SUMS, seq_len=seq_len, bs=bs).train, []
    for _ in range(2):
        batches, found = list(dl), []
        for x, y in batches:
            for ids, positions, targets in zip(x.numpy(), x.positions.numpy(), y.numpy()):
                parts = zip(*(np.split(o, np.flatnonzero(positions == 0)[1:]) for o in (ids, targets)))
                found += [(a.tolist(), np.roll(b != -100, 1).tolist()) for a, b in parts if (b != -100).any()]
        assert (len(batches), sorted(found)) == (len(dl), sorted(with_masks(dl.store)))
        orders.append(found)
    assert orders[0] != orders[1]


def one_by_one(store):
    "The loss over all the answers' tokens, and the weights after one step of 1 on it."
    model, total, n = llama(len(TOK)), 0, 0
    for ids, mask in ((torch.tensor(ids), torch.tensor(mask)) for ids, mask in with_masks(store)):
        total += F.cross_entropy(model(ids[None]).logits[0, :-1][mask[1:]], ids[mask], reduction="sum")
        n += mask.sum()
    (total / n).backward()
    return (total / n).item(), torch.cat([(p - p.grad).flatten() for p in model.parameters()])


def stepped(learn):
    learn.opt_func = fa.SGD
    learn.fit(1, 1.0, wd=0)
    return torch.nn.utils.parameters_to_vector(learn.model.parameters())


@pytest.mark.parametrize(("bs", "is_fused"), [(99, True), (99, False), (1, True), (4, True)])
def test_a_step_is_that_of_the_conversations_one_by_one(bs, is_fused, monkeypatch):
    dls, n_rows, real = loaders(SUMS, seq_len=60, bs=bs), [], fused._loss_and_gradients
    monkeypatch.setattr(fused, "_loss_and_gradients", lambda *args: n_rows.append(len(args[0])) or real(*args))
    learn = learner(dls, cbs=[fa.GradientAccumulation(dls.train.packing.n_rows)] * (bs < 99))
    learn = learn if is_fused else learn.remove_cb(FastStep)
    loss, weights = one_by_one(dls.train.store)
    assert list(learn.validate(dl=dls.train)) == pytest.approx([loss, np.exp(loss)], rel=1e-5)
    assert torch.allclose(stepped(learn), weights, atol=1e-6)
    assert sum(n_rows) == 2 * is_fused * dls.train.store.arrays.mask.sum()


def test_two_processes_take_the_same_step():
    script = """
        import fastai.distributed, fastai.text.all as fa, torch
        from test_chat import SUMS, learner, loaders, one_by_one, stepped
        dls = loaders(SUMS, seq_len=60, bs=1)
        if dls.train.packing.n_rows % 2 == 0:
            dls = loaders(SUMS, seq_len=66, bs=1)
        assert dls.train.packing.n_rows % 2  # so one process gets a row of padding
        learn = learner(dls, cbs=fa.GradientAccumulation((dls.train.packing.n_rows + 1) // 2))
        with learn.distrib_ctx(sync_bn=False, cpu=True):
            weights = stepped(learn)
        assert torch.allclose(weights, one_by_one(dls.train.store)[1], atol=1e-6)
        assert torch.stack(learn.recorder.losses).isfinite().all()
        print("equal")
    """
    assert run_on_two_ranks(script).count("equal") == 2


def test_a_model_that_sees_its_neighbours_gets_a_row_for_each():
    model = transformers.BloomForCausalLM(transformers.BloomConfig(vocab_size=len(TOK), hidden_size=8, n_head=2))
    assert learner(loaders(SUMS, seq_len=200), model).dls.train.packing.n_rows == len(SUMS)


def test_resuming_within_a_step_of_a_fraction_is_bit_for_bit():
    def fitted(folder, *cbs):
        learn = learner(
            loaders(SUMS, bs=1, valid_pct=0.2), cbs=[fa.GradientAccumulation(3), DataFraction(0.7), FastStep()]
        )
        learn.fit_one_cycle(2, 1e-2, cbs=[SaveCheckpoint(folder, every=1), *cbs])
        return torch.nn.utils.parameters_to_vector(learn.model.parameters())

    with pytest.raises(Crash):
        fitted("run", CrashAfterStep(11))
    assert torch.equal(fitted("run"), fitted("other"))


def test_a_store_keeps_its_mask_and_is_no_plain_text():
    store = loaders(SUMS).train.store
    assert (
        with_masks(TokenStore.concat([store[5:], store[:2]], "joined")) == with_masks(store)[5:] + with_masks(store)[:2]
    )
    assert json.loads(Path("joined/manifest.json").read_text())["version"] == 2
    with pytest.raises(ValueError, match="FastChatDataLoaders"):
        FastLMDataLoaders.from_store(store, bs=2)
    flip("joined/mask.bin", 3)
    with pytest.raises(StoreError, match=r"mask\.bin"):
        TokenStore.open("joined").verify()
    golden = TokenStore.open(shutil.copytree(GOLDEN / "store-2", "golden"))
    assert [golden.preprocessor.decode(np.array(a)[b]) for a, b in with_masks(golden)][1] == "Yes.</turn>"


def test_showing_and_predicting(capsys):
    learn = learner(loaders(SUMS, valid_pct=0.3, bs=1))
    learn.show_batch()
    learn.show_results(max_n=1)
    assert "</turn>⟧" in capsys.readouterr().out
    probs, targets = learn.get_preds()
    assert probs.shape[:2] == targets.shape
    learn.lr_find(num_it=8, show_plot=False, suggest_funcs=None)
    learn.export()
    assert fa.load_learner("export.pkl").predict("wave", 5, 0) == learn.predict("wave", 5, 0)


def test_one_long_conversation_leaves_the_steps_and_the_padding_as_they_were():
    rng = np.random.default_rng(0)
    short = [{"prompt": "wave" * rng.integers(5, 30), "completion": f" sail {i}"} for i in range(300)]
    before = loaders(short).train
    after = loaders([*short, {"prompt": "wave" * 10 * before.seq_len, "completion": "Yes."}]).train
    sizes = sorted(x.numel() for x, _ in after)
    assert 0.8 * len(before) <= len(after) <= 1.2 * len(before)
    assert after.store.n_tokens > 0.9 * sum(sizes)
    assert sizes[-2:] == [max(x.numel() for x, _ in before), after.seq_len]  # it has a step of its own


def test_copies_stay_in_one_split_and_an_overlap_is_counted():
    dls = loaders(SUMS * 4, valid_pct=0.3)
    assert len(dls.valid.store) >= 20
    assert not np.isin(dls.valid.store.article_keys, dls.train.store.article_keys).any()
    with pytest.warns(UserWarning, match="repeats 5 validation conversations"):
        loaders(SUMS, valid=SUMS[:5])


def test_the_learner_its_run_its_adapter_and_its_merged_export_give_one_answer():
    llama(len(TOK), hidden_size=32, initializer_range=0.3).save_pretrained("model")
    dls = loaders([{"prompt": f"wave {i}", "completion": " a cupcake"} for i in range(40)])
    learn = learner(dls, "model", lora=8)
    learn.fit_one_cycle(3, 3e-2, cbs=SaveCheckpoint("run"))
    learn.save_pretrained("adapter")
    learn.save_pretrained("merged", merge=True)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*renamed")
        replies = [generate(source, "wave 7", temperature=0) for source in (learn, "run", "adapter", "merged")]
    assert replies == ["a cupcake"] * 4


def test_a_half_precision_model_is_never_copied(monkeypatch):
    model = llama(len(TOK)).bfloat16()
    for name in "float", "__deepcopy__":
        monkeypatch.setattr(type(model), name, None if name == "float" else lambda *_: 1 / 0, raising=False)
    learn = learner(loaders(SUMS), model, lora=2)
    assert learn.dls.train.shares_rows
    assert {p.dtype for p in learn.model.parameters() if not p.requires_grad} == {torch.bfloat16}


def test_packed_rows_stay_within_the_positions_that_llama_4_keeps_apart():
    sizes = {"hidden_size": 16, "intermediate_size": 16, "intermediate_size_mlp": 16, "head_dim": 8}
    sizes |= {"num_hidden_layers": 4, "num_attention_heads": 2, "num_key_value_heads": 2, "num_local_experts": 2}
    limits = {"attention_chunk_size": 64, "floor_scale": 64}
    config = transformers.Llama4TextConfig(vocab_size=len(TOK), initializer_range=0.3, **sizes, **limits)
    model = transformers.Llama4ForCausalLM(config)
    packed, alone = learner(loaders(SUMS, seq_len=300), model), loaders(SUMS).train.new(shares_rows=False)
    assert packed.validate(dl=packed.dls.train)[0] == pytest.approx(packed.validate(dl=alone)[0], rel=1e-5)


def test_the_commands_train_answer_and_export(lmfast):
    for part in llama(len(TOK), hidden_size=32, initializer_range=0.3), TOK:
        part.save_pretrained("model")
    pd.DataFrame({"prompt": [f"wave {i}" for i in range(40)], "completion": " a cupcake"}).to_json(
        "t.jsonl", orient="records", lines=True
    )
    pd.read_json("t.jsonl", lines=True).assign(text="A formatted copy").to_csv("with_text.csv", index=False)
    assert "--model" in lmfast("train", "t.jsonl", status=1)
    lmfast("train", "with_text.csv", "--model", "model", "--lora", 8, "--lr", 0.02, "--out", "run")
    assert lmfast("generate", "run", "wave 7", "--temperature", 0) == "a cupcake\n"
    lmfast("export", "run", "folder")
    messages = [{"role": "user", "content": "wave 7"}]
    assert generate("folder", messages, temperature=0) == "a cupcake"
    assert not Path("folder/adapter_config.json").exists()
    said = transformers.pipeline("text-generation", "folder", device="cpu")(messages, do_sample=False, max_new_tokens=9)
    assert said[0]["generated_text"][-1]["content"].strip() == "a cupcake"
