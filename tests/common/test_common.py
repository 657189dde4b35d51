"""Compiling, drafts and progress."""

import errno
import os
from pathlib import Path

import pytest
from helpers import run, sentences

from fastai_lmfast import build_store, use_settings
from fastai_lmfast.common import files
from fastai_lmfast.common.compiling import compiled
from fastai_lmfast.common.files import locked


def test_a_full_disk_costs_only_the_cache_of_compiled_code(monkeypatch):
    def refuse(*args):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr("numba.core.caching.IndexDataCacheFile.save", refuse)
    assert compiled(lambda x: x + 1)(1) == 2


def test_another_hosts_recent_draft_is_left_alone():
    (draft := Path(f"{files.DRAFT_PREFIX}x")).mkdir()
    (draft / "locked").write_text("another-node")
    files.sweep(Path())
    assert draft.exists()
    for path in *draft.iterdir(), draft:
        os.utime(path, (0, 0))
    files.sweep(Path())
    assert not draft.exists()


def test_a_log_gets_a_few_lines_of_progress(capsys, monkeypatch):
    build_store(sentences(20), rules=[], tok=lambda texts: map(str.split, texts))
    assert capsys.readouterr().out == ""  # a short job shows none
    monkeypatch.setattr("fastai_lmfast.common.report.QUIET_SECONDS", 0)
    with use_settings(progress=True, n_workers=0):
        build_store(sentences(20_000), rules=[], tok=lambda texts: map(str.split, texts))
    assert 1 <= len(capsys.readouterr().out.splitlines()) <= 4


def test_worker_processes_start_where_stderr_is_no_real_file():
    script = """
        import contextlib, io
        from fastai_lmfast import get_settings
        from fastai_lmfast.common.parallel import Job, ordered_map, processes
        with contextlib.redirect_stderr(io.StringIO()):
            print(list(ordered_map(Job(abs, get_settings()), [-1, -2, -3], 2, processes)))
    """
    assert "[1, 2, 3]" in run(script)


def test_a_file_system_without_flock_leaves_no_lock_behind(monkeypatch):
    def flock(*args):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr(pytest.importorskip("fcntl", reason="flock is POSIX's"), "flock", flock)
    Path("lock").write_text("1\nanother-node\n")  # as a killed job's soft lock would be
    with locked(Path("lock")) as has_lock, locked(Path("lock"), wait=True) as has_it_again:
        assert (has_lock, has_it_again) == (False, False)
