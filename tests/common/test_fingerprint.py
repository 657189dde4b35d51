import tempfile
from pathlib import Path

import pytest

from fastai_lmfast.common.fingerprint import code_digest, fingerprint


def defined(source, has_file):
    "The function `f` of some source code."
    file = Path(tempfile.mkdtemp(dir=".")) / "code.py"
    if has_file:
        file.write_text(source)
    exec(compile(source, str(file), "exec"), namespace := {"__name__": "__main__"})
    return namespace["f"]


@pytest.mark.parametrize("has_file", [False, True])
def test_code_is_known_by_what_it_does(has_file):
    plain = "K = 2\ndef f(x):\n    return [K * y for y in x if y in {1, 2}]\n"
    same = 'K = 2\n\ndef f(x: list):\n    "Doc."\n    # A note\n    return [K * y for y in x if y in {1, 2}]\n'
    others = [plain.replace(*edit) for edit in [("K = 2", "K = 3"), ("*", "+"), ("2}", "3}"), (" in {", " not in {")]]
    assert fingerprint(defined(plain, has_file)) == fingerprint(defined(same, has_file))
    assert len({fingerprint(defined(source, has_file)) for source in [plain, *others]}) == 5


def test_a_file_that_is_edited_after_its_import_does_not_speak_for_the_running_code():
    running = defined("def f(x):\n    return x + 1\n", has_file=True)
    Path(running.__code__.co_filename).write_text(edited := "def f(x):\n    return x + 2\n")
    assert fingerprint(running) != fingerprint(defined(edited, has_file=True))


def test_the_same_instructions_under_another_try_or_signature_are_other_code():
    wide = "def f(x, y):\n    try:\n        x = int(x)\n        y = int(y)\n    except ValueError:\n        return 0\n"
    narrow = wide.replace("    try:\n        x = int(x)\n", "    x = int(x)\n    try:\n")
    sources = wide, narrow, wide.replace("x, y", "y, x")
    assert len({code_digest(defined(source, False).__code__) for source in sources}) == 3
