import ast
import re
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest
from helpers import GOLDEN, flip, sentences

import fastai_lmfast
from fastai_lmfast import Checkpoint, get_settings

SMALL = ["--emb-sz", "16", "--n-hid", "16", "--n-layers", "1", "--words", "5"]


def perplexities(out):
    return [float(row.split()[3]) for row in re.findall(r"[\r\n](\d+ +\d.*)", out)]


@pytest.mark.slow
def test_training_on_wikitext_lowers_perplexity(lmfast, data):
    out = lmfast("train", data / "wikitext-2/valid.txt", "--epochs", 2, "--fraction", "0.2,0.4", *SMALL)
    first, second = perplexities(out)
    assert second < first
    assert re.search(r"articles +60\n", out)


def test_train_resume_generate_info_and_verify(lmfast):
    arguments = "train", "--epochs", 2, "--fraction", 0.1, "--prompt", "A list", *SMALL
    first, again = lmfast(*arguments), lmfast(*arguments)
    assert "skipping fit 1" in again
    assert perplexities(first) == perplexities(again) != []
    (run,) = Path("lmfast-runs").iterdir()
    lmfast("cache", "clear")
    text = lmfast("generate", run, "A list", "--words", 5)
    assert text.startswith("A list")
    assert first.endswith(text)
    assert re.search(r"finished +True", lmfast("info", run))
    assert lmfast("verify", run).count("OK") == 2
    flip(Checkpoint.open(run).path / "weights.safetensors", -1)
    assert "damaged" in lmfast("verify", run, status=1)


def test_build_info_verify_and_cache(lmfast):
    Path("t.csv").write_text("a,b\n" + "".join(f'"\x1b[2J {text}",x\n' for text in sentences(30)))
    assert lmfast("build", "t.csv", "--out", "s", "--text-col", "a", "--min-freq", 1) == (out := lmfast("info", "s"))
    assert all(word in out for word in ("articles        30", "lengths", "unknown tokens  0.00%", "xxbos \\x1b"))
    assert "OK" in lmfast("verify", "s")
    flip("s/tokens.bin", 0)
    assert "tokens.bin does not match" in lmfast("verify", "s", status=1)
    lmfast("build", "t.csv", "--text-col", 0, "--text-col", "b")
    (mine := get_settings().cache_dir / "stores/mine").mkdir()
    assert re.search(r"[/\\]t\.csv\n1 store,", lmfast("cache", "list"))
    assert "Removed 1 store" in lmfast("cache", "clear")
    assert ("0 stores" in lmfast("cache"), mine.exists()) == (True, True)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["build", "t.csv"], "Its columns are 'a', 'b'. Choose with --text-col."),
        (["build", "t.txt", "typo"], "There is no file or folder typo."),
        (["build", "nowhere"], "There is no file or folder nowhere."),
        (["train", "t.txt"], "--articles paragraph"),
        (["train", GOLDEN / "store-1", "--sample", 0.5], "already a store, so --sample"),
        (["build", GOLDEN / "store-1"], "holds no .txt"),
        (["train", "--lr", 1e30, "--epochs", 1, "--fraction", 0.1, *SMALL], "lower --lr"),
        (["info", "t.txt"], "Can't read"),
        (["verify", "."], "it has no manifest.json"),
        (["generate", "nowhere", "Hi"], "There is no checkpoint"),
    ],
)
def test_an_error_is_one_line(lmfast, arguments, message):
    Path("t.csv").write_text("a,b\n1,2\n")
    Path("t.txt").write_text("One short text.")
    (line,) = lmfast(*arguments, status=1).splitlines()
    assert message in line


def test_the_installed_command():
    if not (command := shutil.which("lmfast", path=sysconfig.get_path("scripts"))):
        pytest.skip("needs the package to be installed")
    result = subprocess.run([command, "info", "nowhere"], capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (1, "lmfast: error: There is no store or checkpoint at nowhere.\n")


def test_several_sources_a_validation_source_and_the_cache(lmfast):
    for i, name in enumerate(["a.csv", "b.csv", "held.csv"]):
        Path(name).write_text("".join(f"{text}<|>x\n" for text in sentences(30, i)))
    table = "--header", "none", "--delimiter", "<|>", "--text-col", 0
    assert re.search(r"articles +60\n", lmfast("build", "a.csv", "b.csv", *table))
    assert re.search(r"articles +90\n", lmfast("build", "[ab].csv", "held.csv", "--out", "s", *table))
    assert (
        len(perplexities(lmfast("train", "a.csv", "b.csv", "--valid", "held.csv", "--epochs", 1, *table, *SMALL))) == 1
    )
    assert re.search(r"held.csv\n.*a.csv and 1 other\n2 stores", lmfast("cache"))
    assert "2 cached stores match" in lmfast("cache", "remove", ".csv", status=1)
    assert "Removed 1 store" in lmfast("cache", "remove", "held")
    assert "held" not in lmfast("cache")


def test_the_command_only_parses_calls_public_names_and_prints():
    for_flags = {"TrainOptions", "build_options", "reading_of", "Column", "Locations", "as_flag", "changed_arguments"}
    for_flags |= {"column_named"}
    for_printing = {"counted", "option", "printable", "spelt", "table_row", "warn"}
    allowed, used, libraries = {*fastai_lmfast.__all__, "__version__", *for_flags, *for_printing}, set(), set()
    for path in Path(fastai_lmfast.__file__).with_name("cli").glob("*.py"):
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Import):
                libraries |= {alias.name for alias in node.names}
            elif isinstance(node, ast.ImportFrom) and node.level == 0 and not node.module.startswith("fastai_lmfast"):
                libraries.add(node.module.partition(".")[0])
            elif isinstance(node, ast.ImportFrom) and "cli" not in (node.module or "cli") and node.level != 1:
                used |= {alias.name for alias in node.names}
            elif isinstance(node, ast.Attribute) and ast.unparse(node.value) in ("lmfast", "fastai_lmfast"):
                used.add(node.attr)
    assert {"train_classifier", "train_language_model"} <= used <= allowed
    assert libraries - sys.stdlib_module_names == {"fastai_lmfast"}
    assert not libraries & {"importlib", "pathlib", "shutil"}
    for path in Path(fastai_lmfast.__file__).parent.rglob("*.py"):
        assert "cli" in path.parts[-2] or "import argparse" not in path.read_text(encoding="utf-8")
