import gc
import multiprocessing
import os
import pickle
import threading
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from itertools import islice

import psutil
import pytest
import torch
from helpers import counting_store, lists, random_store, run
from learners import Crash, CrashAt, bigram

from fastai_lmfast import FastLMDataLoader, FastLMDataLoaders, Throughput, get_settings, use_settings

MODES = {"here": {"collate_workers": 0}, "threads": {"collate_workers": 3}, "processes": {"num_workers": 2}}
every_mode = pytest.mark.parametrize("mode", MODES.values(), ids=MODES)


def loader(collate_fn=None, **options):
    "Batch `k` is the single token `k`."
    return FastLMDataLoader(counting_store([41]), 1, 1, collate_fn=collate_fn, **options)


def running():
    return [t for t in threading.enumerate() if t.name.startswith("lmfast")] + multiprocessing.active_children()


@every_mode
def test_batches_come_in_order_with_their_types(mode):
    def uneven(batch):
        time.sleep(0.003 * (batch[0].item() % 3 == 0))
        return *batch, torch.tensor([os.getpid(), threading.current_thread() is threading.main_thread()])

    batches = list(loader(uneven, **mode))
    assert lists(b[:2] for b in batches) == lists(loader())
    assert type(batches[0][0]).__name__ == "LMTensorText"
    assert (batches[0][2].tolist() == [os.getpid(), 1]) == (mode is MODES["here"])
    assert running() == []


def test_threads_run_side_by_side_and_only_so_far_ahead():
    meeting, seen = threading.Barrier(3, timeout=20), []

    def collate(batch):
        seen.append(k := batch[0].item())
        return (meeting.wait() if k < 3 else None, *batch)

    with use_settings(prefetch=2):
        dl = loader(collate, collate_workers=3)
    batches = iter(dl)
    next(batches)
    time.sleep(0.3)
    assert sorted(seen) == list(range(1 + 3 * 2))
    assert dl.state_dict()["batch"] == 1


def test_nothing_starts_without_a_collate_fn():
    batches = iter(loader(collate_workers=4, num_workers=2))
    next(batches)
    assert running() == []


@every_mode
def test_an_exception_arrives_at_its_own_batch_with_its_traceback(mode):
    def fails_at_five(batch):
        return [batch, None][batch[0].item() == 5][:]

    batches = iter(dl := loader(fails_at_five, **mode))
    assert len(list(islice(batches, 5))) == 5
    with pytest.raises(TypeError) as caught:
        next(batches)
    assert "in fails_at_five" in "".join(traceback.format_exception(caught.value))
    assert (running(), dl.state_dict()["batch"]) == ([], 5)


@every_mode
def test_no_way_of_stopping_leaves_anything_running(mode):
    from fastai.callback.training import ShortEpochCallback

    learn = bigram(FastLMDataLoaders.from_store(random_store(), bs=4, seq_len=10, collate_fn=tuple, **mode))
    learn.lr_find(num_it=6, suggest_funcs=None, show_plot=False)
    assert running() == []
    learn.fit(1, cbs=ShortEpochCallback(0.1))
    assert running() == []
    for cbs in [], [Throughput()]:
        with pytest.raises(Crash) as caught:  # keeps the traceback alive, as a notebook does
            learn.fit(1, cbs=[CrashAt(3), *cbs])
        assert (running(), bool(caught.traceback)) == ([], True)


@pytest.mark.parametrize("mode", ["threads", "processes"])
def test_200_broken_off_epochs_leak_nothing(mode):
    dl = FastLMDataLoader(counting_store([50] * 20_000), shuffle=True, collate_fn=tuple, **MODES[mode])

    def usage(n_epochs):
        for _ in range(n_epochs):
            next(iter(dl))
        for thread in threading.enumerate():
            if thread.name == "QueueFeederThread":  # loky's, which closes its pipe as it ends
                thread.join(10)
        gc.collect()
        process = psutil.Process()
        return process.num_handles() if psutil.WINDOWS else process.num_fds(), process.memory_info().rss

    (fds, memory), (fds_after, memory_after) = usage(10), usage(200 if mode == "threads" else 25)
    assert (running(), fds_after <= fds) == ([], True)
    assert memory_after - memory < 20e6  # 200 plans would be 64 MB, and 200 blocks 120 MB


@pytest.mark.slow
def test_a_random_collate_fn_in_processes_differs_by_batch_and_epoch_and_repeats(start_method):
    first, second = (loader(lambda batch: (torch.rand(1),), num_workers=n) for n in (1, 2))
    draws = lists(first) + lists(first)
    assert len({draw[0][0] for draw in draws}) == 80
    assert lists(second) == draws[:40]


def seed_in_force(batch):
    return (torch.tensor(get_settings().seed),)


@every_mode
def test_each_loader_keeps_the_settings_of_where_it_was_made(mode):
    def make(seed):
        with use_settings(seed=seed):
            return loader(seed_in_force, **mode)

    with ThreadPoolExecutor(2) as pool:
        one, two = pool.map(make, [1, 2])
    with use_settings(seed=3):
        for a, b in zip(one.new(bs=2), pickle.loads(pickle.dumps(two))):
            assert (a[0].item(), b[0].item(), get_settings().seed) == (1, 2, 3)
        assert one.one_batch()[0].item() == 1


def test_workers_get_a_lambda_and_the_settings(start_method):
    script = f"""
        import multiprocessing
        from helpers import counting_store
        from fastai_lmfast import get_settings, set_settings

        if __name__ == "__main__":
            from fastai_lmfast import FastLMDataLoader
            multiprocessing.set_start_method("{start_method}")
            set_settings(seed=8)
            dl = FastLMDataLoader(counting_store([3]), 1, 1, num_workers=1, collate_fn=lambda b: b[0].item() + get_settings().seed)
            print(list(dl))
    """  # noqa: E501
    assert run(script) == "[8, 9]\n"
