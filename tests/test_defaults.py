"""Seeds, splits, batches and the cache, as they are when nobody asks for anything."""

import json
import os
import random
import stat
import threading
import traceback
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import fastai.text.all as fa
import numpy as np
import pandas as pd
import pytest
import torch
from helpers import articles_of, flip, lists, random_store, sentences
from hypothesis import given, settings
from hypothesis import strategies as st
from learners import Crash, CrashAt, classifier, frame, lm, weights

from fastai_lmfast import (
    CheckpointError,
    FastLMDataLoaders,
    FastTextBlock,
    SaveCheckpoint,
    SourceError,
    TokenStore,
    build_store,
    get_settings,
    use_settings,
)
from fastai_lmfast import FastTextDataLoaders as D
from fastai_lmfast.cli.main import main

SPLIT = {"tok_tfm": fa.BaseTokenizer(), "bs": 2}
SIZES = ["--emb-sz", 4, "--n-hid", 4, "--n-layers", 1, "--epochs", 1, "--bs", 4, "--seq-len", 12, "--words", 0]


def tree(df, root="texts"):
    for i, (text, label) in enumerate(df.values):
        Path(f"{root}/{'train' if i % 3 else 'valid'}/{label}/{i}.txt").mk_write(text)
    return Path(root)


def texts_of(dataset, vocab):
    return [" ".join(vocab[i] for i in dataset[n][0]) for n in range(len(dataset))]


@pytest.mark.parametrize("form", ["df", "csv", "folder"])
def test_after_set_seed_the_split_is_stocks(form):
    (df := frame(30)).to_csv("labels.csv", index=False)
    source = {"df": df, "csv": ".", "folder": tree(df)}[form]
    vocab = build_store(df, text_col="text", min_freq=1, tok=fa.BaseTokenizer()).vocab

    def valid(kind, is_lm, seed):
        fa.set_seed(seed)
        torch.rand(seed)  # the split goes by the generator as it is by then
        dls = getattr(kind, f"from_{form}")(
            source, valid_pct=0.3, is_lm=is_lm, text_vocab=vocab, num_workers=0, **SPLIT
        )
        return texts_of(dls.valid_ds, vocab), torch.rand(1).item()

    for seed in 0, 42:
        stock = valid(fa.TextDataLoaders, False, seed)
        assert [valid(D, False, seed), valid(D, True, seed), valid(FastLMDataLoaders, True, seed)] == [stock] * 3


def test_whose_seed_decides():
    def batches(user=None, **options):
        torch.seed() if user is None else fa.set_seed(user)
        dls = FastLMDataLoaders.from_store(store, bs=4, **options)
        return lists(dls.valid), lists(FastLMDataLoaders.from_store(store, store, bs=4, **options).train)

    store = random_store(40)
    assert batches() == batches() == batches(seed=0) == batches(5, seed=0)
    assert batches(5) == batches(5) == batches(seed=5)
    assert all(a != b for a, b in zip(batches(5), batches(6)))
    with use_settings(seed=3):
        assert (batches(), batches(5)) == (batches(seed=3), batches(seed=5))


@pytest.fixture(scope="module")
def trained():
    "A classifier that reads 4 tokens at a time and keeps 12, though its loaders were told 5."
    with use_settings(cache_dir=fa.tempfile.mkdtemp()):
        dls = D.from_df(frame(40), bs=8, seq_len=5, seed=0)
        (learn := classifier(dls, seq_len=4, max_len=12).remove_cb(fa.ProgressCallback)).fit(1, 0.1)
    texts = sentences(14, seed=3)
    return learn, texts, torch.stack([learn.predict(text)[2] for text in texts])


@settings(max_examples=20)
@given(st.lists(st.integers(0, 13), min_size=1, max_size=14), st.integers(1, 9), st.booleans())
def test_a_texts_prediction_is_its_own(trained, which, bs, by_rows):
    learn, texts, alone = trained
    options = {"after_item": fa.Transform(lambda x: x)} if by_rows else {}
    together = learn.get_preds(dl=learn.dls.test_dl([texts[i] for i in which], bs=bs, **options))[0]
    assert (together - alone[which]).abs().max() < 1e-5


def test_validation_the_command_and_the_top_losses_agree_with_predict(trained, lmfast):
    learn, texts, alone = trained
    learn.export(Path("export.pkl").absolute())
    pd.DataFrame({"text": texts}).to_csv("new.csv", index=False)
    lmfast("predict", "export.pkl", "new.csv", "--out", "said.jsonl")
    assert pd.read_json("said.jsonl", lines=True).p_even.tolist() == pytest.approx(alone[:, 0].tolist(), abs=1e-5)
    rows = learn.dls.valid.items
    own = torch.stack([learn.predict(text)[2] for text in rows.text])
    losses = -own[range(len(rows)), (rows.label == "odd").astype(int).tolist()].log()
    assert learn.validate()[0] == pytest.approx(losses.mean().item(), abs=1e-5)
    worst = losses.argsort(descending=True)
    inputs, probs, _, _, shown = fa.Interpretation.from_learner(learn)[worst]
    assert [probs.flatten().tolist(), shown.tolist()] == [
        pytest.approx(t.flatten().tolist(), abs=1e-5) for t in (own[worst], losses[worst])
    ]
    assert [int((row != 1).sum()) for row in inputs] == rows.text_length.iloc[worst].tolist()


def test_a_random_getter_draws_each_epoch_and_resumes():
    def loaders():
        block = fa.DataBlock(
            FastTextBlock(is_lm=True, seq_len=8), get_x=lambda text: text + random.choice([" cat", " dog", ""])
        )
        return block.dataloaders(sentences(20), bs=4, shuffle=False, seed=1)

    def fit(*cbs):
        (learn := lm(fa.set_seed(0) or loaders())).fit(3, cbs=list(cbs))
        return weights(learn)

    dls = loaders()
    assert len({str(lists(dls.train)) for _ in range(3)}) == 3
    with pytest.raises(Crash):
        fit(SaveCheckpoint("run", every=1), CrashAt(len(dls.train) + 2))
    assert fit(SaveCheckpoint("run")) == fit()


def test_an_assigned_get_idxs_numbers_stocks_rows():
    df = pd.DataFrame({"text": ["a", "", "b", "c", "d"], "label": list("vwxyv"), "held": [False] * 4 + [True]})
    dls = D.from_df(df, valid_col="held", bs=1)
    assert sorted(y.item() for _, y in dls.train) == [0, 2, 3]
    dls.train.get_idxs = lambda: [2, 3, 0]
    assert [y.item() for _, y in dls.train] == [2, 3, 0]


def test_the_vocabulary_counts_a_folder_beside_the_others():
    root = tree(frame(12))
    Path("texts/unsup/0.txt").mk_write("zebra " * 2 + "and a zebra and a zebra")
    fa.tokenize_folder(root, n_workers=0)  # with workers, the order of words that are equally common is a race
    stock = fa.TextDataLoaders.from_folder(root, is_lm=True, num_workers=0, bs=2).vocab
    block = fa.DataBlock(
        FastTextBlock.from_folder(root, is_lm=True), get_items=partial(fa.get_text_files, folders="train")
    )
    for dls in (
        D.from_folder(root, is_lm=True, bs=2),
        FastLMDataLoaders.from_folder(root, bs=2),
        block.dataloaders(root, bs=2),
    ):
        assert ("zebra" in stock, dls.vocab) == (True, stock)


def test_weights_are_never_loaded_onto_other_words():
    dls = D.from_df(frame(), is_lm=True, bs=4)
    (first := lm(dls)).save_encoder("encoder")
    first.save("whole")
    other = [*dls.vocab[:9], *dls.vocab[:8:-1]]
    embedding = (
        classifier(D.from_df(frame(), text_vocab=other, bs=4), 1).load_encoder("encoder").model[0].module.encoder
    )
    assert torch.equal(embedding.weight[other.index("cat")], first.model[0].encoder.weight[dls.vocab.index("cat")])
    with pytest.raises(CheckpointError, match="another vocabulary"):
        lm(D.from_df(frame(), is_lm=True, text_vocab=other, bs=4)).load("whole")
    stock = lm(fa.TextDataLoaders.from_df(frame(), is_lm=True, text_vocab=dls.vocab, bs=4, num_workers=0), 1)
    assert weights(stock.load("whole")) == weights(first)
    assert "PatchLearner" not in str([*stock.cbs, *first.cbs])


@pytest.mark.parametrize(
    "argument", [{"sample": 0.5}, {"val_lang": "de"}, {"val_min_freq": 1}, {"val_stable_split": True}]
)
def test_no_argument_is_swallowed(argument):
    makers = partial(D.from_df, frame()), partial(D.from_df, frame(), is_lm=True)
    for make in *makers, partial(FastLMDataLoaders.from_store, random_store()):
        with pytest.raises(TypeError, match=next(iter(argument))):
            make(**argument)


@pytest.mark.parametrize("argument", [{"val_backwards": True}, {"val_seq_len": 9}, {"collate_workers": 2}])
def test_nor_is_one_that_only_a_language_model_has(argument):
    with pytest.raises(TypeError, match=next(iter(argument))):
        D.from_df(frame(), **argument)


@settings(max_examples=15)
@given(st.integers(0, 99), st.integers(1, 4))
def test_no_split_of_a_joined_store_validates_on_what_was_trained_on(seed, n_copies):
    weeks = [random_store(40, seed=week) for week in range(3)]
    mixed = TokenStore.mix(weeks[:2], [1, 1], n_tokens=2 * n_copies * weeks[0].n_tokens)
    for before, after in (mixed, TokenStore.open(mixed.save("saved").path)), map(TokenStore.concat, (weeks[:2], weeks)):
        (train, _), (_, valid) = before.split(0.3, seed), after.split(0.3, seed)
        assert len(valid)
        assert not set(train.article_keys) & set(valid.article_keys)


@pytest.fixture
def sides(monkeypatch):
    "The keys of the training and validation articles of each language model that the command trains."
    seen, from_store = [], FastLMDataLoaders.from_store

    def noting(train, valid, **options):
        seen.append((set(train.article_keys), set(valid.article_keys)))
        return from_store(train, valid, **options)

    monkeypatch.setattr(FastLMDataLoaders, "from_store", noting)
    return seen


def test_the_command_never_validates_on_what_its_start_was_trained_on(lmfast, sides):
    for week, n in enumerate([30, 45, 60]):
        Path("a.txt").write_text("\n".join(sentences(n)))
        lmfast("train", "a.txt", "--articles", "line", "--out", week, *SIZES, *(["--model", week - 1] if week else []))
    assert [len(valid) for _, valid in sides] == [3, 4, 6]
    assert not set().union(*(train for train, _ in sides[:2])) & sides[2][1]


def test_the_language_model_never_sees_the_classifiers_validation_texts(lmfast, sides):
    frame(20).to_csv("train.csv", index=False)
    (held := frame(6, seed=1)).to_csv("held.csv", index=False)
    flags = "--label-col", "label", "--valid", "held.csv", "--unlabelled", "held.csv", "--classifier-epochs", 1
    lmfast("train", "train.csv", *flags, "--out", "run", *SIZES)
    assert not sides[0][0] & set(build_store(held, text_col="text").article_keys)
    frame(8).to_csv("few.csv", index=False)
    few = "train", "few.csv", "--label-col", "label", "--model", "scratch"
    assert "--valid-pct 0.1 of 8 texts leaves none" in lmfast(*few, status=1)


def test_the_advice_after_an_interrupted_fresh_start_goes_on_with_it(lmfast, monkeypatch):
    def train(lr, *flags, status=0):
        labelled = "train", "t.csv", "--label-col", "label", "--classifier-epochs", 1, "--every", 1, "--out", "run"
        return lmfast(*labelled, *SIZES, "--lr", lr, *flags, status=status)

    def interrupted(learn, i, batch):
        if i == 2:
            raise KeyboardInterrupt
        one_batch(learn, i, batch)

    frame(20).to_csv("t.csv", index=False)
    train(0.01)
    one_batch = fa.Learner.one_batch
    with monkeypatch.context() as patch:
        patch.setattr(fa.Learner, "one_batch", interrupted)
        assert "the same command without --no-resume" in train(0.02, "--no-resume", status=130)
    assert "resuming from checkpoint" in train(0.02)
    assert train(0.02).count("skipping fit") == 4


def test_gpt2s_quotation_mark_is_not_its_end_token():
    df = pd.DataFrame({"text": ['say "cat"', "say cat"] * 5, "label": ["quoted", "bare"] * 5})
    dls = D.from_df(df, tok_tfm="distilbert/distilgpt2", bs=2)
    (x,) = dls.test_dl(['"']).one_batch()
    assert (len(set(x[0].tolist())), 1 in x) == (2, False)
    assert dls.train_ds.tls[0].decode(x[0]) == '"<|endoftext|>'


def test_only_its_owner_reads_the_default_cache(monkeypatch):
    monkeypatch.delenv("LMFAST_CACHE_DIR")
    monkeypatch.setenv("XDG_CACHE_HOME", os.path.abspath("home"))
    (default := get_settings().cache_dir).mkdir(parents=True, mode=0o755)
    build_store(["a secret"], tok=fa.BaseTokenizer())
    Path("named").mkdir(mode=0o755)
    with use_settings(cache_dir="named"):
        build_store(["a secret"], tok=fa.BaseTokenizer())
    assert [stat.S_IMODE(os.stat(folder).st_mode) for folder in (default, "named")] == [0o700, 0o755]


def records():
    return " ".join(file.read_text() for file in get_settings().cache_dir.glob("builds/*.json"))


def test_no_record_or_listing_holds_text(lmfast):
    store = build_store(["a secret"], tok=fa.BaseTokenizer())
    assert "secret" not in records() + lmfast("cache")
    record = get_settings().cache_dir / f"builds/{store.path.name}.json"
    for old in "1 item: 'a secret'", "http://me:secret@host/a.txt?token=secret":  # as release 0.3 wrote them
        record.write_text(json.dumps({"source": old}))
        assert "secret" not in lmfast("cache") + records()


@pytest.mark.parametrize("url", ["http://me:secret@{}/{}", "http://{}/{}?token=abc.secret"])
def test_credentials_go_nowhere(url, capsys):
    Path("a.txt").write_text("\n".join(sentences(20)))
    server = ThreadingHTTPServer(
        ("127.0.0.1", 0), type("Quiet", (SimpleHTTPRequestHandler,), {"log_message": lambda *_: None})
    )
    threading.Thread(target=server.serve_forever, daemon=True).start()
    there, missing = (url.format(f"127.0.0.1:{server.server_port}", name) for name in ("a.txt", "b.txt"))
    try:
        assert main(["train", there, "--articles", "line", *map(str, SIZES)]) == main(["cache"]) == 0
        with pytest.raises(SourceError, match=r"b\.txt") as caught:
            build_store(missing)
    finally:
        server.shutdown()
    assert (caught.value.__cause__, caught.value.__context__) == (None, None)
    seen = [*capsys.readouterr(), records(), *os.listdir("lmfast-runs"), *traceback.format_exception_only(caught.value)]
    assert ("a.txt" in records(), "secret" in " ".join(seen)) == (True, False)


def without_stop_words(text):
    return text.replace(Path("stop.txt").read_text(), "") if "rare" in text else text


def without_variable(text):
    return text.replace(os.environ["STOP"], "")


@pytest.mark.parametrize("rule", [without_stop_words, without_variable])
def test_a_rule_that_reads_from_outside_is_run_again(rule, monkeypatch):
    def tokens(stop):
        Path("stop.txt").write_text(stop)
        monkeypatch.setenv("STOP", stop)
        store = build_store(
            ["a", "a rare bird"], tok=fa.BaseTokenizer(), rules=[rule], vocab=["?", "a", "rare", "bird"]
        )
        return store, store.preprocessor.decode(store[1])

    (first, old), (_, new), (again, _) = tokens(" rare"), tokens(" bird"), tokens(" rare")
    assert (old, new, again.path) == ("a bird", "a rare", first.path)


def test_damaged_ids_in_the_cache_are_never_used():
    right = articles_of(store := build_store(texts := sentences(20)))
    for again in partial(build_store, texts[:9], vocab=store.vocab), partial(build_store, texts):
        flip(store.path / "tokens.bin", 4)
        found = articles_of(again())
        assert found == right[: len(found)]
        flip(store.path / "tokens.bin", 4)


def test_recent_combining_marks_get_the_tokenizers_ids():
    from tokenizers import normalizers
    from transformers import AutoTokenizer

    tok = AutoTokenizer.from_pretrained("distilbert/distilgpt2").backend_tokenizer
    tok.normalizer = normalizers.NFC()
    texts = ["plain words " * 100 + end for end in ("\u0c15\u0c4d\u0c3c", "a\u1df6\u0323")] * 100
    assert articles_of(build_store(texts, tok=tok))[-2:] == [[*tok.encode(text).ids, 50256] for text in texts[-2:]]


def test_what_would_be_useless_is_an_error():
    with pytest.raises(ValueError, match=r"valid_pct=0.2 of 4 texts leaves none.*valid_pct=0"):
        D.from_df(frame(4), bs=1)
    np.arange(9, dtype=np.uint16).tofile("ids.bin")
    with pytest.raises(SourceError, match="never has the id 99"):
        TokenStore.from_token_files("ids.bin", eos=99)
    stores = [build_store(["a b"], vocab=["xxunk", "a"], tok=tok) for tok in (None, fa.BaseTokenizer())]
    with pytest.raises(ValueError, match="not one tokenizer"):
        TokenStore.concat(stores)
