"""What the cache keeps, and who can read it."""

import json
import os
import stat
import threading
import traceback
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import fastai.text.all as fa
import pytest
from helpers import articles_of, flip, posix_only, sentences

from fastai_lmfast import SourceError, build_store, get_settings, use_settings
from fastai_lmfast.cli.main import main
from fastai_lmfast.common.files import drafted
from fastai_lmfast.errors import StoreError

SIZES = ["--emb-sz", 4, "--n-hid", 4, "--n-layers", 1, "--epochs", 1, "--bs", 4, "--seq-len", 12, "--words", 0]


@posix_only("file modes")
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
    pytest.importorskip("aiohttp")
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


@posix_only("file modes")
def test_only_its_owner_reads_a_draft():
    with drafted(Path("named"), StoreError) as draft:
        assert stat.S_IMODE(draft.scratch.stat().st_mode) == 0o700
