import json
import multiprocessing
import random
import shutil
from itertools import groupby, islice
from pathlib import Path

import numpy as np
import pytest
import torch
from fastai.text.data import LMDataLoader
from helpers import article_lengths, counting_articles, counting_store, lists, run
from hypothesis import assume, example, given
from hypothesis import strategies as st

import fastai_lmfast
from fastai_lmfast import FastLMDataLoader, LMPreLoader

shapes = {"lengths": article_lengths, "bs": st.integers(1, 6), "seq_len": st.integers(1, 9)}


@given(**shapes, backwards=st.booleans())
@example(lengths=[0, 5000, 1, 0], bs=1, seq_len=70, backwards=True)
def test_unshuffled_batches_are_fastais(lengths, bs, seq_len, backwards):
    assume(sum(lengths) > bs)
    tensors = [torch.tensor(a[::-1] if backwards else a, dtype=torch.int64) for a in counting_articles(lengths)]
    expected, store = lists(LMDataLoader(tensors, bs=bs, seq_len=seq_len)), counting_store(lengths)
    pre = LMPreLoader(store, bs, seq_len, backwards=backwards)
    assert lists(pre) == expected
    assert lists(pre[k] for k in range(len(pre))) == expected
    assert lists(FastLMDataLoader(store, bs, seq_len, backwards=backwards)) == expected


def stream(pre):
    "One epoch's tokens in order, after checking that its rows are continuous."
    xs, ys = (torch.cat(tensors, 1) for tensors in zip(*pre))
    assert torch.equal(xs.flatten()[1:], ys.flatten()[:-1])
    return [*xs.flatten().tolist(), ys[-1, -1].item()]


@given(**shapes, backwards=st.booleans(), seed=st.integers(0, 2**64 - 1))
def test_a_shuffled_epoch_is_every_article_whole_and_once(lengths, bs, seq_len, backwards, seed):
    assume(sum(lengths) > bs)
    store, options = counting_store(lengths), {"shuffle": True, "backwards": backwards, "seed": seed}
    whole = stream(LMPreLoader(store, 1, 50, **options))
    articles = [a[::-1] if backwards else a for a in counting_articles(lengths) if a]
    assert whole == [token for a in sorted(articles, key=lambda a: whole.index(a[0])) for token in a]
    cut = stream(LMPreLoader(store, bs, seq_len, **options))
    assert cut == whole[: len(cut)]
    assert len(whole) - len(cut) < bs


def order(store, seed, epoch):
    pre = LMPreLoader(store, 1, 1000, shuffle=True, seed=seed)
    pre.set_epoch(epoch)
    return tuple(stream(pre))


def test_the_order_is_a_pure_function_of_seed_and_epoch():
    store = counting_store([1] * 50, "s")
    states = random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()
    orders = {order(store, seed, epoch) for seed in range(5) for epoch in range(5)}
    FastLMDataLoader(store, 2, shuffle=True).one_batch()
    assert len(orders) == 25
    assert tuple(range(50)) not in orders
    assert states == (random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist())


def test_the_shuffle_is_uniform():
    store = counting_store([1] * 3)
    counts = np.unique([order(store, 0, epoch) for epoch in range(1200)], axis=0, return_counts=True)[1]
    assert len(counts) == 6
    assert counts.min() > 160


ELSEWHERE = """
    import sys
    from fastai_lmfast import LMPreLoader, TokenStore
    from fastai_lmfast.stream import kernels
    kernels.fill_block.patience = kernels.fill_spans.patience = 0
    pre = LMPreLoader(TokenStore.open("s"), 1, 1000, shuffle=True, seed=3)
    pre.set_epoch(2)
    print([pre[0][0][0].tolist(), int("fastai" in sys.modules), len(kernels.fill_block.compiled.stats.cache_hits)])
"""


def test_another_process_agrees_and_caches_the_kernel_though_the_package_is_read_only():
    expected = list(order(counting_store([1] * 50, "s"), 3, 2)[:-1])
    package = shutil.copytree(Path(fastai_lmfast.__file__).parent, "fastai_lmfast", ignore=lambda *_: ["__pycache__"])
    (Path(package) / "stream/__pycache__").touch()  # a file, so that even root can't make the folder
    env = {"XDG_CACHE_HOME": str(Path("home").absolute())}
    assert [json.loads(run(ELSEWHERE, env=env)) for _ in range(2)] == [[expected, 0, 0], [expected, 0, 1]]


@given(**shapes, world_size=st.integers(2, 3))
def test_ranks_stack_to_one_process(lengths, bs, seq_len, world_size):
    assume(sum(lengths) > bs * world_size)
    store = counting_store(lengths)
    ranks = [LMPreLoader(store, bs, seq_len, shuffle=True, rank=r, world_size=world_size) for r in range(world_size)]
    stacked = [[torch.cat(parts) for parts in zip(*batches)] for batches in zip(*ranks, strict=True)]
    assert lists(stacked) == lists(LMPreLoader(store, bs * world_size, seq_len, shuffle=True))


def test_batches_are_the_callers_own():
    pre = LMPreLoader(counting_store([50] * 200), 2, 5, shuffle=True)
    kept = list(pre)
    copies = lists(kept)
    for x, _ in pre:
        x.zero_()
    assert lists(kept) == copies
    x, y = kept[0]
    x.zero_()
    assert lists([[y], kept[1]]) == [copies[0][1:], copies[1]]
    assert all(t.is_contiguous() and t.dtype == torch.int64 for batch in kept for t in batch)
    assert x.untyped_storage().nbytes() == 2 * 5 * 8


@pytest.mark.parametrize("kind", [LMPreLoader, FastLMDataLoader])
def test_a_state_is_right_at_every_step(kind):
    store = counting_store([3, 0, 40, 9, 1, 25] * 2)

    def make():
        return kind(store, 2, 2, shuffle=True, seed=1)

    loader = make()
    expected, n = [lists(loader) for _ in range(3)], len(loader)
    for step in range(n + 1):
        loader, again = make(), make()
        list(loader)
        list(islice(iter(loader), step))
        again.load_state_dict(json.loads(json.dumps(loader.state_dict())))
        assert again.state_dict() == loader.state_dict()
        assert lists(again) == (expected[1][step:] if step < n else expected[2])
        assert step == n or lists(again) == expected[2]


def test_when_the_epoch_moves_on():
    pre = LMPreLoader(counting_store([4] * 30), 2, 3, shuffle=True)
    iter(pre), pre[3]
    first = iter(pre)
    batches = lists([next(first)])
    assert (pre.epoch, lists([pre[0]])) == (0, batches)
    next(iter(pre))  # after a broken-off epoch
    assert pre.epoch == 1
    batches += lists(first)  # the old iterator keeps its own epoch
    assert pre.state_dict()["batch"] == 1
    pre.set_epoch(0)
    assert (lists(pre), pre.epoch) == (batches, 0)


@pytest.mark.parametrize(("num_workers", "context"), [(0, None), (2, "fork"), (2, "forkserver"), (2, "spawn")])
def test_under_torchs_loader(num_workers, context):
    if context not in (None, *multiprocessing.get_all_start_methods()):
        pytest.skip(f"needs POSIX's {context}")
    pre = LMPreLoader(counting_store([7] * 40).split(0.2)[0], 2, 5, shuffle=True)
    pre.set_epoch(4)
    loader = torch.utils.data.DataLoader(pre, batch_size=None, num_workers=num_workers, multiprocessing_context=context)
    assert lists(loader) == lists(pre)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"bs": 0}, ValueError, "bs must be at least 1, not 0"),
        ({"seq_len": 2.5}, TypeError, "2.5"),
        ({"bs": 10}, ValueError, "10 tokens, too few"),
        ({"bs": 5, "world_size": 2}, ValueError, "too few"),
        ({"rank": 1}, ValueError, "below world_size"),
        ({"seed": -1}, ValueError, "-1"),
    ],
)
def test_wrong_arguments(arguments, error, message):
    with pytest.raises(error, match=message):
        LMPreLoader(counting_store([10]), **{"bs": 2, **arguments})


def test_a_state_of_another_loader_is_refused():
    store = counting_store([100])
    with pytest.raises(ValueError, match="seq_len=5"):
        LMPreLoader(store, 2, 6).load_state_dict(LMPreLoader(store, 2, 5).state_dict())


@given(article_lengths, st.integers(1, 4), st.integers(1, 9), st.booleans(), st.booleans())
def test_positions_start_again_at_each_article_and_each_row(lengths, bs, seq_len, shuffle, backwards):
    assume(sum(lengths) > bs)
    store, options = counting_store(lengths), {"shuffle": shuffle, "backwards": backwards}
    article_of = [i for i, length in enumerate(lengths) for _ in range(length)]
    batches = lists(LMPreLoader(store, bs, seq_len, positions=True, **options))
    assert [[x, y] for x, _, y in batches] == lists(LMPreLoader(store, bs, seq_len, **options))
    for x, positions, _ in batches:
        assert positions == [
            [i for _, run in groupby(row, article_of.__getitem__) for i, _ in enumerate(run)] for row in x
        ]


@given(article_lengths, st.integers(1, 4), st.integers(1, 9), st.booleans(), st.booleans(), st.integers(0, 2**64 - 1))
def test_python_and_the_compiler_give_the_same_batches(lengths, bs, seq_len, backwards, positions, seed):
    from fastai_lmfast.stream import kernels, padded

    store, results = counting_store([*lengths, 9]), []
    for patience in 10**9, 0:
        for kernel in kernels.fill_spans, kernels.fill_block, padded.pad_rows:
            kernel.patience = patience
        pre = LMPreLoader(store, bs, seq_len, shuffle=True, backwards=backwards, positions=positions, seed=seed)
        rows = padded.Padding(seq_len=seq_len).batch(store, np.arange(len(store)), 300, backwards)
        results.append([lists(pre), rows.tolist()])
    assert results[0] == results[1]
