import math
from fractions import Fraction

import fastai.text.all as fa
import numpy as np
import pytest
from helpers import article_lengths, articles_of, counting_store, lists, random_store, remove, run
from hypothesis import given
from hypothesis import strategies as st
from learners import Crash, CrashAt, Watch, bigram, classifier, frame, lm

from fastai_lmfast import (
    DataFraction,
    FastLMDataLoader,
    FastLMDataLoaders,
    Throughput,
    TokenLoss,
    TokenPerplexity,
    TokenStore,
    get_settings,
)

shares = st.integers(1, 99).map(lambda n: n / 100)


def mix(z):
    z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    z = (z ^ z >> 27) * 0x94D049BB133111EB % 2**64
    return z ^ z >> 31


@given(article_lengths, shares, st.integers(0, 2**64 - 1))
def test_a_fraction_is_the_shortest_prefix_of_the_documented_ranking(lengths, share, seed):
    store = counting_store(lengths)
    keys, salt = np.fromfile(store.path / "keys.bin", "<u8").tolist(), mix((seed + 0x9E3779B97F4A7C15) % 2**64)
    ranking, prefix = sorted(range(len(store)), key=lambda i: mix(keys[i] ^ salt)), []
    while sum(lengths[i] for i in prefix) < Fraction(str(share)) * sum(lengths):
        prefix.append(ranking[len(prefix)])
    for _ in "computed", "cached":
        assert store.fraction(share, seed).indices.tolist() == sorted(prefix)


def test_fractions_are_nested_blind_to_order_and_the_same_elsewhere():
    store = random_store(5000, "s")
    sets = [set(store.fraction(share).indices.tolist()) for share in (0.01, 0.1, 0.5, 1)]
    assert sets[0] < sets[1] < sets[2] < sets[3] == set(range(5000))
    assert set(store.fraction(0.1, seed=1).indices) != sets[1]
    assert sorted(articles_of(store[::-1].save("r").fraction(0.1))) == sorted(articles_of(store.fraction(0.1)))
    script = "from fastai_lmfast import TokenStore; print(TokenStore.open('s').fraction(0.01).indices.tolist())"
    assert run(script, env={"LMFAST_CACHE_DIR": "other"}) == f"{sorted(sets[0])}\n"


def test_a_selection_is_reused_but_never_outlives_its_data(monkeypatch):
    expected = random_store(300, "s").fraction(0.2).indices.tolist()
    with monkeypatch.context() as patch:
        patch.delattr("fastai_lmfast.store.core.window")
        assert TokenStore.open("s").fraction(0.2).indices.tolist() == expected
    (kept,) = (get_settings().cache_dir / "selections").iterdir()
    kept.write_bytes(kept.read_bytes()[8:])
    assert TokenStore.open("s").fraction(0.2).indices.tolist() == expected
    assert random_store(300, "s", seed=1).fraction(0.2).indices.tolist() != expected


def test_a_saved_fraction_stands_alone():
    view = random_store(300, "s").fraction(0.2)
    expected = articles_of(view), view.vocab
    view.save("part")
    remove("s")
    part = TokenStore.open("part")
    assert (articles_of(part), part.vocab) == expected
    part.verify()


@pytest.fixture
def dls():
    return FastLMDataLoaders.from_store(random_store(400), bs=4, seq_len=10)


@pytest.mark.parametrize("wrong", [0, -0.1, 1.5, math.nan, [0.5, 0], []])
def test_a_wrong_fraction_is_refused_at_the_call(wrong):
    with pytest.raises(ValueError, match="fraction must be"):
        DataFraction(wrong)
    with pytest.raises((ValueError, TypeError), match="fraction must be"):
        counting_store([5]).fraction(wrong)


@pytest.mark.parametrize(
    ("cb", "message"),
    [
        (lambda: DataFraction([0.5, 1, 1]), "3 values"),
        (lambda: DataFraction([1, 1e-6]), "too few for one batch"),
        (lambda: DataFraction(1, valid=1e-6), "too few for one batch"),
    ],
)
def test_what_cannot_work_fails_before_training(cb, message):
    watch, learn = Watch(), bigram(FastLMDataLoaders.from_store(random_store(400), bs=50))
    with pytest.raises(ValueError, match=message):
        learn.fit(2, cbs=[cb(), watch])
    assert watch.trained == []


def test_each_epoch_gets_its_fraction_and_the_schedule_follows_the_steps(dls, capsys):
    learn, fractions, store = bigram(dls), [0.1, 0.25, 0.5, 1], dls.train_ds.store
    learn.fit_one_cycle(4, 0.1, cbs=[DataFraction(fractions), watch := Watch()])
    for epoch, fraction in enumerate(fractions):
        expected = FastLMDataLoader(store.fraction(fraction), 4, 10, shuffle=True)
        expected.set_epoch(epoch)
        assert watch.trained[epoch] == [x for x, _ in lists(expected)]
        assert len(watch.validated[epoch]) == len(dls.valid)
    lrs = learn.recorder.lrs
    assert abs(np.argmax(lrs) - len(lrs) / 4) <= 1
    assert lrs[-1] < 1e-4
    assert learn.recorder.iters == np.cumsum(list(map(len, watch.trained))).tolist()
    tenth = store.fraction(0.1)
    assert f"{len(tenth)} of 320 articles, {tenth.n_tokens} of {store.n_tokens:,} tokens" in capsys.readouterr().out


def test_resampling_walks_through_the_corpus_and_wraps():
    learn = bigram(FastLMDataLoaders.from_store(counting_store([4] * 100), counting_store([400]), bs=1, seq_len=50))
    learn.fit(4, cbs=[DataFraction(0.4, resample=True), watch := Watch()])
    a, b, c, d = ({token // 4 for (row,) in epoch for token in row} for epoch in watch.trained)
    assert list(map(len, (a, b, c, d))) == [40] * 4
    assert (len(a | b), len(a | b | c), len(a & c), len(c & d)) == (80, 100, 20, 0)


def test_a_fraction_belongs_to_its_fit(dls):
    learn, watch = bigram(dls), Watch()
    with pytest.raises(Crash):
        learn.fit(1, cbs=[DataFraction(0.1, valid=0.2), CrashAt(3)])
    for cbs in [], [DataFraction(0.1, valid=0.2)], []:
        learn.fit(1, cbs=[*cbs, watch])
    for epochs, whole in (watch.trained, dls.train), (watch.validated, dls.valid):
        assert len(epochs[0]) == len(epochs[2]) == len(whole) > 4 * len(epochs[1])


def test_with_fastais_own_callbacks(dls):
    learn = lm(dls, cbs=DataFraction([0.05, 0.1, 0.1, 0.1]))
    learn.lr_find(num_it=60, stop_div=False, show_plot=False)
    assert len(learn.recorder.lrs) == 60
    learn.fit(4, 1e-2, cbs=[fa.SaveModelCallback(), fa.EarlyStoppingCallback(min_delta=9, patience=2)])
    assert len(losses := [row[1] for row in learn.recorder.values]) == 3
    assert learn.validate()[0] == min(losses)
    learn.summary()
    learn.export()
    assert bytes(get_settings().cache_dir) not in (learn.path / "export.pkl").read_bytes()


def numbers_seen(dls, batches):
    return {dls.numericalize.vocab[i] for x in batches for row in x for i in row} & set(map(str, range(10, 200)))


@pytest.mark.parametrize("is_lm", [True, False])
def test_stock_loaders_get_a_nested_share_of_their_items(is_lm, capsys):
    block = fa.TextBlock.from_df("text", is_lm=is_lm, min_freq=1)
    blocks, get_y = ((block,), None) if is_lm else ((block, fa.CategoryBlock), fa.ColReader("label"))
    recipe = fa.DataBlock(blocks, get_x=fa.ColReader("text"), get_y=get_y, splitter=fa.RandomSplitter(seed=0))
    dls = recipe.dataloaders(frame(100), bs=2, num_workers=0)
    learn = (lm if is_lm else classifier)(dls)
    learn.fit_one_cycle(3, cbs=[DataFraction([0.25, 0.5, 0.5], valid=0.5), watch := Watch()])
    quarter, half, again = (numbers_seen(dls, epoch) for epoch in watch.trained)
    assert len(quarter - half - again) == 0
    assert 12 <= len(quarter) <= 20 < len(half) <= 40
    assert watch.trained[1] != watch.trained[2]
    assert abs(np.argmax(learn.recorder.lrs) - len(learn.recorder.lrs) / 4) <= 1
    assert "20 of 80 articles" in capsys.readouterr().out
    assert len(dls.train_ds) == 80


def test_throughput_splits_the_time_between_data_and_model(dls, monkeypatch):
    clock = [0.0]

    def wait(seconds):
        clock[0] += seconds

    monkeypatch.setattr("fastai_lmfast.callback.throughput.perf_counter", lambda: clock[0])
    dls.train.after_batch = lambda batch: wait(1) or batch
    learn = bigram(dls, cbs=[Throughput(), fa.Callback(after_step=lambda cb: wait(3)), fa.CSVLogger()])
    learn.fit(1)
    row, n_tokens = learn.csv_logger.read_log().iloc[0], (dls.train_ds.store.n_tokens - 1) // 4 * 4
    assert (row.tokens_per_s, row.data_wait) == (round(n_tokens / (4 * len(dls.train))), 0.25)
    assert len(learn.validate()) == 1


def test_token_metrics_do_not_move_with_the_batchs_shape(dls):
    learn = bigram(dls, metrics=[TokenLoss(), TokenPerplexity()])
    preds, targets = learn.get_preds(concat_dim=1)
    expected = -preds.gather(2, targets[..., None]).log().mean().item()
    for seq_len in 7, 100, 409:
        _, loss, perplexity = learn.validate(dl=dls.valid.new(seq_len=seq_len))
        assert (loss, perplexity) == pytest.approx((expected, math.exp(expected)), rel=1e-5)


def test_the_fits_fraction_wins_over_the_learners(dls, capsys):
    bigram(dls).fit(1, cbs=[DataFraction(0.5), alone := Watch()])
    capsys.readouterr()
    dls.train.set_epoch(0)
    bigram(dls, cbs=DataFraction(0.1)).fit(1, cbs=[DataFraction(0.5), both := Watch()])
    (line,) = (line for line in capsys.readouterr().out.splitlines() if "DataFraction" in line)
    assert ("50%" in line, both.trained) == (True, alone.trained)


def test_a_stock_loaders_own_arguments_are_kept():
    def seen(kind, **own):
        data = fa.Datasets(range(100), [lambda i: fa.tensor([float(i)])] * 2, splits=[range(100), []])
        dls = fa.DataLoaders(kind(data, bs=5, shuffle=True, num_workers=0, **own), fa.TfmdDL(data, num_workers=0))
        fa.Learner(dls, fa.nn.Linear(1, 1), fa.MSELossFlat()).fit(1, cbs=[DataFraction(0.5), watch := Watch()])
        return [row[0] for batch in watch.trained[0] for row in batch]

    assert {n % 2 for n in seen(fa.WeightedDL, wgts=[0, 1] * 50)} == {1}
    assert len(seen(fa.PartialDL, partial_n=10)) == 10
