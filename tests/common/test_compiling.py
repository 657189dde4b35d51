import subprocess
import sys

LOOP = """
from fastai_lmfast.common.compiling import compiled, is_cached

@compiled
def add(x):
    return x + {}

print(is_cached(add))
add(1)
"""


def test_a_loop_is_cached_until_its_source_changes(tmp_path):
    def starts_cached(source=None):
        if source:
            (tmp_path / "loop.py").write_text(source)
        return subprocess.check_output([sys.executable, tmp_path / "loop.py"], text=True).strip() == "True"

    assert not starts_cached(LOOP.format(1))
    starts_cached(LOOP.format(1))  # the same text with a later time, as after an upgrade
    assert starts_cached()
    assert not starts_cached(LOOP.format(20))
