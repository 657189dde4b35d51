import multiprocessing
import os
import re
import shutil
import signal
import time
from functools import partial
from pathlib import Path

import psutil
import pytest
import xxhash
from fastai.text.core import BaseTokenizer
from helpers import articles_of, files_of, finish, flip, posix_only, run, sentences, start

from fastai_lmfast import LMFastError, SourceError, build_store, get_settings, use_settings

quick = partial(build_store, tok=BaseTokenizer(), rules=[])


def leftovers():
    return [path for path in Path().rglob("*") if "stage" in path.name or path.name == "tokens.bin"]


def test_the_bytes_are_the_same_for_any_workers_and_any_form_of_the_source():
    texts = sentences(4000)
    Path("t.txt").write_text("\r\n".join(texts), "utf-16")
    stores = []
    for n_workers, source, options in (0, texts, {}), (1, iter(texts), {}), (3, "t.txt", {"articles": "line"}):
        with use_settings(n_workers=n_workers):
            stores.append(files_of(build_store(source, f"s{n_workers}", **options).path))
    assert stores[0] == stores[1] == stores[2]
    assert stores[0]["keys.bin"][:8] == xxhash.xxh3_64_intdigest(texts[0].encode()).to_bytes(8, "little")


SPAWNED = """
    import multiprocessing, sys
    from helpers import files_of, sentences
    from fastai_lmfast import build_store, get_settings, use_settings

    if __name__ == "__main__":
        multiprocessing.set_start_method(sys.argv[1])
        notebook = {"__name__": "__main__", "get_settings": get_settings}  # a function with no file, as in a notebook
        exec("def rule(text): return f'{text} seed{get_settings().seed}'", notebook)
        for n_workers in 0, 2:
            with use_settings(n_workers=n_workers, seed=41):
                store = build_store(sentences(4000), f"s{n_workers}", rules=[notebook["rule"]])
        print(files_of("s0") == files_of("s2"), store.vocab[store[-1][-1]])
"""


def test_spawned_workers_get_a_notebooks_rule_and_the_settings(start_method):
    assert run(SPAWNED, start_method) == "True seed41\n"


def test_the_cache_goes_by_content_and_not_by_place_or_date():
    (path := Path("a.txt")).write_text("one two")
    first, stat = quick(path), path.stat()
    written = (first.path / "tokens.bin").stat().st_ino
    assert (quick(shutil.copy(path, "b.txt")).path / "tokens.bin").stat().st_ino == written
    path.write_text("one six")
    os.utime(path, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    assert quick(path).path != first.path


def test_every_option_is_in_the_key():
    Path("a.txt").write_text("a b\nc d\n" * 9)
    changes = [{}, {"articles": "line"}, {"min_freq": 1}, {"max_vocab": 9}, {"vocab": ["a"]}, {"vocab": ["b"]}]
    changes += [{"tok": BaseTokenizer(",")}, {"rules": None}, {"tok": None}, {"tok": None, "lang": "de"}]
    assert len({quick("a.txt", **change).path for change in changes}) == len(changes)


CELL = """
import re
PATTERN, LIMIT = re.compile("a"), 5
class Helper:
    def clean(self, text): return PATTERN.sub("b", text)
def helper(text, n=1): return Helper().clean(text)[:LIMIT] * n
def rule(text): return "".join(helper(part) for part in [text])
"""


def test_any_edit_to_a_notebooks_function_is_noticed():
    def built(cell):
        exec(cell, notebook := {"__name__": "__main__"})
        return quick(["a cat"], rules=[notebook["rule"]]).path

    edits = [('"a"', '"c"'), (", 5", ", 4"), ('"b"', '"d"'), ("n=1", "n=2"), ('"".join', '"-".join')]
    assert built(CELL) == built("\n\n# moved\n" + CELL)
    assert len({built(CELL), *(built(CELL.replace(*edit)) for edit in edits)}) == len(edits) + 1
    assert len({quick(["a cat"], rules=[partial(re.sub, "a", new)]).path for new in "bbc"}) == 2


@pytest.mark.slow
def test_an_edit_to_a_helper_module_is_noticed_in_a_new_process():
    script = """
        import own
        from fastai_lmfast import build_store
        print(build_store(["a cat"], tok=lambda texts: (own.split(t) for t in texts), rules=[]).path)
    """
    paths = []
    for separator in "aac":
        Path("own.py").write_text(
            f"STOP = {{'x', 'y', 'z'}}\ndef split(t): return [*t.split({separator!r}), min(STOP)]"
        )
        paths.append(run(script, env={"PYTHONDONTWRITEBYTECODE": "1"}))
    assert paths[0] == paths[1] != paths[2]


def test_a_given_path_is_reused_replaced_or_refused():
    inode = (quick(["a b"], "s").path / "tokens.bin").stat().st_ino
    assert (quick(["a b"], "s").path / "tokens.bin").stat().st_ino == inode
    assert quick(["a b c"], "s").n_tokens == 3
    assert quick(["a b"], "s").n_tokens == 2
    Path("s/mine").touch()
    with pytest.raises(LMFastError, match="mine"):
        quick(["c"], "s")


def test_a_damaged_cache_entry_is_built_again():
    (quick(["a b"]).path / "manifest.json").write_text("")
    assert quick(["a b"]).n_tokens == 2


def test_warnings_come_again_from_the_cache():
    Path("long.txt").write_text("word " * 1000)
    for _ in range(2):
        with pytest.warns(UserWarning, match="Skipped 2 empty texts.*item 1") as caught:
            assert "nan" not in quick(["a", None, float("nan")], min_freq=1).vocab
        assert [w.filename for w in caught] == [__file__]
        with pytest.warns(UserWarning, match='only 1 article.*articles="paragraph"'):
            quick("long.txt")


def test_no_text_is_an_error():
    with pytest.raises(SourceError, match="holds no text"):
        quick(["", " "])


def test_a_sample_is_a_prefix_of_the_ranking_and_only_it_is_tokenised():
    texts = sentences(3000)
    whole = quick(texts)

    def logged(text):
        with open("seen", "a") as file:
            file.write("x")
        return text

    sample = quick(texts, sample=0.1, vocab=whole.vocab, rules=[logged])
    assert 240 < len(sample) == Path("seen").stat().st_size < 360
    assert articles_of(sample) == articles_of(whole.fraction((sample.n_tokens - 0.5) / whole.n_tokens))
    with use_settings(seed=1):
        assert articles_of(quick(texts, sample=0.1, vocab=whole.vocab)) != articles_of(sample)
    assert len(quick(texts, sample=0.1, min_freq=1).vocab) < len(quick(texts, min_freq=1).vocab)


def slow(text):
    with open("working", "a") as file:
        file.write(f"{os.getpid()}\n")
    time.sleep(0.05)
    return text


def build_slowly():
    quick(sentences(20), rules=[slow])


@posix_only("fork")
def test_processes_that_build_at_once_do_the_work_once():
    builders = [multiprocessing.get_context("fork").Process(target=build_slowly) for _ in range(3)]
    for builder in builders:
        builder.start()
    for builder in builders:
        builder.join()
    assert [builder.exitcode for builder in builders] == [0, 0, 0]
    assert len(Path("working").read_text().split()) == 20


def test_a_killed_worker_or_a_failing_rule_leaves_nothing(monkeypatch):
    monkeypatch.setattr("fastai_lmfast.store.tokenize.SMALL_TEXT", 0)  # without fork, so little text has no workers
    with use_settings(n_workers=2):
        with pytest.raises(LMFastError, match="worker process died"):
            quick(sentences(3000), rules=[lambda t: os.kill(os.getpid(), 9) if t.endswith(" 2000.") else t])
        with pytest.raises(ZeroDivisionError) as caught:
            quick(sentences(3000), rules=[lambda t: 1 / 0])
    assert "lambda" in str(caught.value.__cause__)
    assert (leftovers(), multiprocessing.active_children()) == ([], [])


def test_a_file_that_changes_during_the_build_is_not_cached():
    Path("t.txt").write_text("a b")
    with pytest.raises(SourceError, match="changed while"):
        quick("t.txt", rules=[lambda text: Path("t.txt").write_text("a b c") and text])
    assert leftovers() == []


ENDLESS = """
    import os, time
    from fastai_lmfast import build_store

    def rule(text):
        open(f"worker-{os.getpid()}", "w").close()
        time.sleep(0 if os.path.exists("hurry") else 60)
        return text

    print(len(build_store(["a b"], tok=lambda texts: map(str.split, texts), rules=[rule])))
"""


@posix_only("signals and process groups")
@pytest.mark.parametrize("how", [signal.SIGINT, getattr(signal, "SIGKILL", None)])
def test_an_interrupted_build_leaves_no_worker_and_holds_up_no_later_build(how):
    process = start(ENDLESS, start_new_session=True, preexec_fn=lambda: signal.signal(2, signal.default_int_handler))
    while not (marks := list(Path().glob("worker-*"))):
        assert process.poll() is None
        time.sleep(0.05)
    worker = psutil.Process(int(marks[0].name[7:]))
    (os.killpg if how == signal.SIGINT else os.kill)(process.pid, how)
    finish(process, -how)  # its pipes close only when the worker has gone too
    assert not worker.is_running() or worker.status() == psutil.STATUS_ZOMBIE or not psutil.wait_procs([worker], 5)[1]
    assert how == signal.SIGKILL or leftovers() == []
    Path("hurry").touch()
    assert run(ENDLESS) == "1\n"
    assert [path.name for path in leftovers()] == ["tokens.bin"]


@posix_only("resource limits")
def test_a_full_disk_leaves_nothing():
    script = """
        import resource
        from fastai_lmfast import StoreError, build_store
        resource.setrlimit(resource.RLIMIT_FSIZE, (10**5, 10**5))
        for texts in ["a b"] * 10**5, iter(["a b"] * 10**5):
            try:
                build_store(texts, tok=lambda texts: map(str.split, texts), rules=[])
            except StoreError as e:
                print(e)
    """
    assert run(script).count("Free some space") == 2
    assert leftovers() == []


def test_a_cached_build_imports_neither_torch_nor_spacy():
    Path("t.txt").write_text("A cat.")
    script = "import sys, fastai_lmfast as f; print(f.build_store('t.txt').path, {'torch', 'spacy'} & set(sys.modules))"
    path = build_store("t.txt").path
    assert run(script) == f"{path} set()\n"
    assert path.is_relative_to(get_settings().cache_dir)


@pytest.mark.slow
def test_a_script_needs_no_main_guard(start_method):
    script = f"""
        import multiprocessing, os
        from helpers import sentences
        from fastai_lmfast import build_store, set_settings
        multiprocessing.set_start_method("{start_method}")
        set_settings(n_workers=2)
        store = build_store(sentences(4000), tok=lambda texts: ([str(os.getpid())] for _ in texts), rules=[])
        print(sum(token.isdigit() for token in store.vocab), str(os.getpid()) in store.vocab)
    """
    # A worker that takes seconds to start may find that the other has done it all.
    assert run(script) in ["2 False\n", *["1 False\n"] * (start_method != "fork")]


@pytest.mark.slow
def test_a_child_does_not_wait_for_its_parents_lock():
    script = """
        import os, subprocess, sys
        from fastai_lmfast import build_store

        def rule(text):
            if not os.path.exists("started"):
                open("started", "w").close()
                subprocess.run([sys.executable, sys.argv[0]], check=True, timeout=300)
            return text

        print(len(build_store(["a b"], tok=lambda texts: map(str.split, texts), rules=[rule])))
    """
    assert run(script) == "1\n1\n"


def test_a_copy_checks_what_it_reads():
    flip((store := quick(["a b"], "s")).path / "tokens.bin", 0)
    with pytest.raises(LMFastError, match="does not match its checksum"):
        store.save("copy")
    assert not Path("copy").exists()


def test_a_broken_spacy_is_not_blamed_on_the_language():
    script = """
        import sys
        from fastai_lmfast import build_store
        sys.modules["thinc"] = None
        try:
            build_store(["a b"])
        except ImportError as e:
            print(e)
    """
    assert "thinc" in run(script)


@pytest.mark.parametrize("n_new", [0, 30])
def test_texts_that_a_vocabulary_was_counted_on_are_not_tokenised_again(n_new, monkeypatch):
    texts = sentences(3000)
    vocab, some = build_store(texts, max_vocab=12).vocab, [*texts[::-2], *["A new text."] * n_new]
    with use_settings(cache_dir="other"):
        expected = build_store(some, vocab=vocab)
    if not n_new:
        monkeypatch.setattr("fastai_lmfast.store.tokenize._Tokenize", None)
    assert build_store(some, vocab=vocab).identity == expected.identity
    with use_settings(cache_dir="other"):  # where the vocabulary was given, and never counted
        assert articles_of(build_store(some[1:], vocab=vocab)) == articles_of(expected)[1:]


def test_numba_without_its_compiler_is_named():
    script = """
        from fastai_lmfast import LMFastError
        from fastai_lmfast.common.compiling import compiled
        try:
            compiled(abs)
        except LMFastError as e:
            print(e)
    """
    assert "NUMBA_DISABLE_JIT is set" in run(script, env={"NUMBA_DISABLE_JIT": "1"})
