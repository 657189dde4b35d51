"""Where to find what released exports and pickles name by a path that no longer exists.

Python asks this finder only for a module that it can't find itself, so nothing is imported before a pickle needs it.
"""

from importlib import import_module
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

# Each old module, and the one that has its names now.
MOVED = {
    "fastai_lmfast.data.block_loader": "fastai_lmfast.data.loader",
    "fastai_lmfast.data.whole": "fastai_lmfast.data.base",
    "fastai_lmfast.read.csv_rows": "fastai_lmfast.read.delimited",
    "fastai_lmfast.store.schedule": "fastai_lmfast.fit.schedule",
    "fastai_lmfast.stream.cursor": "fastai_lmfast.stream.preloader",
}


class MovedModules:
    "A finder and a loader for `sys.meta_path`. An old module hands each question on to the new one."

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        return ModuleSpec(name, self) if name in MOVED else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__getattr__"] = import_module(MOVED[module.__name__]).__getattribute__
