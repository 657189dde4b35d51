import ast
import inspect
import re
import sys
from configparser import ConfigParser
from pathlib import Path

import pytest
from helpers import TESTS, run
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

import fastai_lmfast

PACKAGE = Path(fastai_lmfast.__file__).parent
ROWS = [
    {"errors", "settings", "common"},
    {"read"},
    {"text"},
    {"store"},
    {"stream"},
    {"checkpoint"},
    {"step", "pretrained"},
    {"data", "resume", "callback"},
    {"v1"},
    {"generation", "causal_lm", "classifying", "saved", "ray"},
    {"training"},
    {"cli"},
]
ROW_OF = {part: i for i, row in enumerate(ROWS) for part in row}
MODULES = [path for path in sorted(PACKAGE.rglob("*.py")) if not path.relative_to(PACKAGE).parts[0].startswith("_")]


def imported_parts(path):
    package = path.relative_to(PACKAGE.parent).parts[:-1]
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import | ast.ImportFrom):
            base = package[: len(package) - node.level + 1] if getattr(node, "level", 0) else ()
            for alias in node.names:
                parts = ".".join(filter(None, [*base, getattr(node, "module", None), alias.name])).split(".")
                if parts[0] == "fastai_lmfast" and parts[1:]:
                    yield parts[1]


def test_each_part_imports_only_from_its_own_row_and_those_above():
    found = {
        (path.relative_to(PACKAGE).parts[0].removesuffix(".py"), to) for path in MODULES for to in imported_parts(path)
    }
    assert ("store", "text") in found
    assert [(part, to) for part, to in found if ROW_OF[to] > ROW_OF[part]] == []
    assert not found & {("v1", "data"), ("v1", "callback"), ("data", "callback")}


def test_what_both_fastais_share_imports_neither():
    shared = [path for path in MODULES if path.parent.name in ("step", "cuda", "pretrained", "stream")]
    assert shared
    assert [
        path.name
        for path in shared
        if re.search(r"^(from|import) fastai\b", path.read_text(encoding="utf-8"), re.MULTILINE)
    ] == []


# Names of other libraries and of Python's that start with an underscore.
NOT_OURS = {"_replace", "_fields", "_exit", "_getframe", "_C", "_new", "_get", "_types", "_with_events", "_do_epoch"}
NOT_OURS |= {
    "_version",
    "_attn_implementation",
    "_make_wrapper_subclass",
    "_change_hidden",
    "_backward_hooks",
    "_do_epoch_train",
    "_register_state_dict_hook",
    "_register_load_state_dict_pre_hook",
    "_call_one",
    "_modules",
    "_cache",
    "_cache_file",
    "_load_index",
    "_asdict",
    "_call_queue",
    "_reader",
    "_join_texts",
    "_autograd",
    "_get_current_graph_task_keep_graph",
    "_linear_pointwise",
    "_reorder_linear_weight",
    "_is_mkldnn_bf16_supported",
}


def private_names_used(source):
    "Those that a part takes from another, other than through `self`."
    tree = ast.parse(source)
    own = {node.name for node in ast.walk(tree) if isinstance(node, ast.FunctionDef)}
    attributes = [node for node in ast.walk(tree) if isinstance(node, ast.Attribute)]
    own |= {node.attr for node in attributes if ast.unparse(node.value) == "self" and isinstance(node.ctx, ast.Store)}
    used = {node.attr for node in attributes if ast.unparse(node.value) not in ("self", "cls", "super()")} - own
    used |= {alias.name for node in ast.walk(tree) if isinstance(node, ast.ImportFrom) for alias in node.names}
    return {name for name in used - NOT_OURS if name.startswith("_") and not name.endswith("__")}


def test_no_part_uses_the_private_names_of_another():
    parts = {path: path.relative_to(PACKAGE).parts[0] for path in MODULES}
    sources = {
        part: "\n".join(path.read_text(encoding="utf-8") for path in MODULES if parts[path] == part)
        for part in parts.values()
    }
    assert {part: names for part, source in sources.items() if (names := private_names_used(source))} == {}


@pytest.mark.parametrize("method", ["from_folder", "from_df", "from_csv"])
@pytest.mark.parametrize("kind", ["FastLMDataLoaders", "FastTextDataLoaders"])
def test_arguments_can_be_seen(kind, method):
    constructor = getattr(getattr(fastai_lmfast, kind), method)
    shown = inspect.signature(constructor).parameters
    assert [shown[name].default for name in ("bs", "seq_len", "min_freq", "lang")] == [64, 72, 3, "en"]
    assert "kwargs" not in shown


def test_an_unknown_argument_lists_the_right_ones():
    with pytest.raises(TypeError, match=r"Unknown argument 'seqlen'. The arguments are .*seq_len"):
        fastai_lmfast.FastTextDataLoaders.from_folder(".", seqlen=9)


def test_importing_is_light_and_patches_nothing():
    script = """
        import sys
        import fastai_lmfast
        assert not {"numpy", "torch", "fastai", "numba", "spacy"} & set(sys.modules)
        import torch, fastai.text.all as fa
        classes = fa.Learner, fa.DataLoaders, fa.TfmdDL, fa.Callback, fa.Recorder, torch.Tensor, torch.utils.data.DataLoader
        def snapshot(): return [dict(vars(c)) for c in classes], list(fa.defaults.callbacks)
        before = snapshot()
        from fastai_lmfast import *
        assert snapshot() == before and "fastai.distributed" not in sys.modules
        print(FastLMDataLoaders.__name__)
    """  # noqa: E501
    assert run(script) == "FastLMDataLoaders\n"


def test_every_public_name_is_there():
    assert [getattr(fastai_lmfast, name).__name__ for name in fastai_lmfast.__all__] == fastai_lmfast.__all__
    assert "build_store" in fastai_lmfast.__all__


def test_the_other_fastais_layer_says_so():
    with pytest.raises(ImportError, match="needs fastai 1, but fastai 2 is installed"):
        import fastai_lmfast.v1  # noqa: F401


def test_a_missing_extra_names_its_install_command():
    script = """
        import sys
        sys.modules.update(ray=None, pyarrow=None)
        from fastai_lmfast import read_articles
        open("t.parquet", "w").close()
        for use in lambda: list(read_articles("t.parquet")), lambda: __import__("fastai_lmfast.ray"):
            try:
                use()
            except ImportError as e:
                print(e)
    """
    parquet, ray = run(script).splitlines()
    assert '`pip install "pyarrow"`' in parquet
    assert ("needs Linux or macOS" if sys.platform == "win32" else '`pip install "ray[train]"`') in ray


def test_the_other_lists_of_requirements_agree_with_setup_cfg():
    (setup := ConfigParser()).read(TESTS.parent / "setup.cfg")
    required = setup["options"]["install_requires"].strip().splitlines()
    beside_fastai1 = [o for o in required if Requirement(o).name not in ("fastai", "torch", "numpy", "transformers")]
    assert (TESTS.parent / "requirements-fastai1.txt").read_text(encoding="utf-8").splitlines()[1:] == beside_fastai1
    lock = (TESTS.parent / "requirements-lock.txt").read_text(encoding="utf-8")
    assert "://" not in lock
    for requirement in map(Requirement, required):
        versions = re.findall(rf"(?m)^{canonicalize_name(requirement.name)}==(\S+)", lock)
        assert versions and all(version in requirement.specifier for version in versions)
