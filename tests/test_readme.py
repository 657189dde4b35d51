"""The README's examples run as they stand."""

import re
from pathlib import Path

import pytest
from helpers import TESTS, run


@pytest.mark.slow
def test_the_examples_run_in_an_empty_folder(monkeypatch):
    Path("mes données").mkdir()
    monkeypatch.chdir("mes données")
    examples = re.findall(r"(?s)``` python\n(.*?)```", (TESTS.parent / "README.md").read_text(encoding="utf-8"))
    assert len(examples) == 2
    assert "A list is" in run("\n".join(examples))
