import dataclasses
from pathlib import Path

import pytest
from helpers import counting_store, run

from fastai_lmfast import LMPreLoader, get_settings, set_settings, use_settings


def test_each_layer_overrides_the_one_before():
    script = """
        from concurrent.futures import ThreadPoolExecutor
        from fastai_lmfast import get_settings, set_settings, use_settings
        seen = [get_settings().seed]
        set_settings(seed=2)
        with use_settings(seed=3):
            seen += [ThreadPoolExecutor().submit(get_settings).result().seed, get_settings().seed]
            set_settings(seed=4)
            seen.append(get_settings().seed)
        print(*seen, get_settings().seed, get_settings().progress)
    """
    assert run(script, env={"LMFAST_SEED": "1", "LMFAST_PROGRESS": "off"}) == "1 2 3 4 2 False\n"


@pytest.mark.parametrize(
    ("change", "error"),
    [({"seed": -1}, ValueError), ({"prefetch": 0}, ValueError), ({"n_workers": "2"}, TypeError), ({"x": 1}, TypeError)],
)
def test_a_wrong_setting_changes_nothing(change, error):
    before = get_settings()
    for function in set_settings, use_settings:
        with pytest.raises(error, match=next(iter(change))):
            function(**change)
    assert get_settings() == before


def test_a_wrong_variable_is_named(monkeypatch):
    monkeypatch.setenv("LMFAST_N_WORKERS", "many")
    with pytest.raises(ValueError, match="LMFAST_N_WORKERS='many'"):
        get_settings()


def test_settings_are_frozen_and_captured():
    with use_settings(seed=5, cache_dir="here") as settings:
        pre = LMPreLoader(counting_store([9]), 1)
    assert (pre.seed, pre.store.path.is_relative_to(Path("here").absolute())) == (5, True)
    with pytest.raises(dataclasses.FrozenInstanceError):
        settings.seed = 6
