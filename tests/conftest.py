import errno
import gc
import math
import multiprocessing
import os
import sys
from importlib import import_module
from pathlib import Path

import pytest
from hypothesis import HealthCheck, Phase, settings

os.environ["MPLBACKEND"] = "agg"
os.environ.setdefault("OMP_NUM_THREADS", "1")  # the models are tiny, and tests run side by side

if os.name == "nt":  # stock fastai's tokenizer would start new interpreters for each tiny table
    import_module("fastcore.basics").defaults.cpus = 0

settings.register_profile(
    "quick",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
    phases=[Phase.explicit, Phase.generate],  # shrinking a failure that trains a model takes minutes
)
settings.load_profile("quick")


def pytest_addoption(parser):
    parser.addoption("--stand-ins", action="store_true", help="run the tests marked stand_in, and no others")
    parser.addoption("--as-windows", action="store_true", help="refuse to rename or delete what Windows would not")


def pytest_configure(config):
    "Both stand-ins change the whole process, and would take the place of a real GPU in it."
    if config.getoption("--stand-ins"):
        os.environ.update(TRITON_INTERPRET="1", CUDA_VISIBLE_DEVICES="")
        import_module("stand_in").register()


def pytest_collection_modifyitems(config, items):
    wanted = config.getoption("--stand-ins")
    config.hook.pytest_deselected(items=[o for o in items if bool(o.get_closest_marker("stand_in")) != wanted])
    items[:] = [item for item in items if bool(item.get_closest_marker("stand_in")) == wanted]
    items.sort(key=lambda item: item.path.name != "test_ray.py")  # the longest test first, or the run ends on it alone


def pytest_collection_finish():
    gc.freeze()  # or each collection of garbage walks through all of torch and transformers


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not import_module("torch").cuda.is_available():
        pytest.skip("needs a CUDA GPU")


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch):
    "Each test works in its own folder, with its own cache."
    for name in "SEED", "N_WORKERS", "PREFETCH", "PROGRESS":
        monkeypatch.delenv(f"LMFAST_{name}", raising=False)
    monkeypatch.setenv("LMFAST_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr("fastai_lmfast.common.report.QUIET_SECONDS", math.inf)  # a slow machine prints the same
    monkeypatch.setattr(import_module("torch").backends.cudnn, "allow_tf32", False)  # it rounds a GPU's LSTM
    monkeypatch.setattr("fastai_lmfast.step.layers.MIN_BATCH_WORK", 0)  # or FastStep would leave tiny models alone
    monkeypatch.chdir(tmp_path)
    import_module("torch").manual_seed(2**60)  # as large as an unseeded one, so that no test's seed reaches another


@pytest.fixture(autouse=True)
def windows_rules(request):
    if request.config.getoption("--as-windows"):
        request.getfixturevalue("as_windows")


def _held_files(only_mapped):
    process = import_module("psutil").Process()
    mapped = [region.path for region in process.memory_maps()]
    return mapped if only_mapped else mapped + [file.path for file in process.open_files()]


@pytest.fixture
def as_windows(monkeypatch):
    "Simulates what Windows refuses: to rename a folder with an open file, replace one, or delete a mapped one."
    if sys.platform != "linux":
        return

    def refusing(function, is_refused):
        def call(path, *args, **options):
            folder = "." if options.get("dir_fd") is None else f"/proc/self/fd/{options['dir_fd']}"
            if is_refused(os.path.realpath(os.path.join(folder, path)), *args):
                raise PermissionError(errno.EACCES, "The file is in use", path)
            return function(path, *args, **options)

        return call

    rules = {
        "rename": lambda path, target: (
            os.path.lexists(target)
            or (os.path.isdir(path) and any(held.startswith(f"{path}/") for held in _held_files(False)))
        ),
        "replace": lambda path, target: os.path.exists(target) and os.path.realpath(target) in _held_files(False),
        "unlink": lambda path: path.endswith(".bin") and path in _held_files(True),
    }
    for name, is_refused in rules.items():
        monkeypatch.setattr(os, name, refusing(getattr(os, name), is_refused))
    monkeypatch.setattr("fastai_lmfast.common.files._exchange", lambda a, b: False)


@pytest.fixture(params=["fork", "forkserver", "spawn"])
def start_method(request):
    "Runs a test under each way of starting a worker process."
    if request.param not in multiprocessing.get_all_start_methods():
        pytest.skip(f"this system can't start a process by {request.param}")
    before = multiprocessing.get_start_method(allow_none=True)
    multiprocessing.set_start_method(request.param, force=True)
    yield request.param
    multiprocessing.set_start_method(before, force=True)


@pytest.fixture
def lmfast(capsys):
    "Runs the command, checks its exit status, and returns what it printed: its errors, if it was to fail."

    def call(*args, status=0):
        assert import_module("fastai_lmfast.cli.main").main(list(map(str, args))) == status
        return capsys.readouterr()[status != 0]

    return call


@pytest.fixture(scope="session")
def data():
    if not os.environ.get("LMFAST_TEST_DATA"):
        pytest.skip("needs real text: set LMFAST_TEST_DATA to the folder that CONTRIBUTING.md describes")
    return Path(os.environ["LMFAST_TEST_DATA"])


@pytest.fixture(scope="session")
def tok():
    "GPT-2's tokenizer, which is downloaded on the first run."
    return import_module("transformers").AutoTokenizer.from_pretrained("distilbert/distilgpt2")
