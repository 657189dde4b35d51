"""Fast data loading, data fractions and lazy checkpoints for fastai language models.

The names in `__all__` are the public API, with those of `fastai_lmfast.v1` and `fastai_lmfast.ray`. Each is imported
when it is first used. The `__init__.py` files are written by hand; every other module is exported from `nbs/`.
"""

from importlib import import_module
from typing import TYPE_CHECKING

__version__ = "0.1.0"

if TYPE_CHECKING:
    from .callback.fraction import DataFraction
    from .callback.lazy import LazyCheckpoint
    from .callback.metrics import TokenLoss, TokenPerplexity
    from .callback.save import SaveCheckpoint
    from .callback.throughput import Throughput
    from .checkpoint.core import Checkpoint
    from .data.loader import FastLMDataLoader
    from .data.loaders import FastLMDataLoaders
    from .errors import CheckpointError, LMFastError, SourceError, StoreError
    from .settings import Settings, get_settings, set_settings, use_settings
    from .store.build import build_store
    from .store.core import TokenStore
    from .stream.preloader import LMPreLoader
    from .text.preprocessor import Preprocessor
    from .text.sources import read_articles

__all__ = [
    "Checkpoint", "CheckpointError", "DataFraction", "FastLMDataLoader", "FastLMDataLoaders", "LMFastError",
    "LMPreLoader", "LazyCheckpoint", "Preprocessor", "SaveCheckpoint", "Settings", "SourceError", "StoreError",
    "Throughput", "TokenLoss", "TokenPerplexity", "TokenStore", "build_store", "get_settings", "read_articles",
    "set_settings", "use_settings",
]

_HOMES = {
    "callback.fraction": ["DataFraction"],
    "callback.lazy": ["LazyCheckpoint"],
    "callback.metrics": ["TokenLoss", "TokenPerplexity"],
    "callback.save": ["SaveCheckpoint"],
    "callback.throughput": ["Throughput"],
    "checkpoint.core": ["Checkpoint"],
    "data.loader": ["FastLMDataLoader"],
    "data.loaders": ["FastLMDataLoaders"],
    "errors": ["CheckpointError", "LMFastError", "SourceError", "StoreError"],
    "settings": ["Settings", "get_settings", "set_settings", "use_settings"],
    "store.build": ["build_store"],
    "store.core": ["TokenStore"],
    "stream.preloader": ["LMPreLoader"],
    "text.preprocessor": ["Preprocessor"],
    "text.sources": ["read_articles"],
}

if not TYPE_CHECKING:  # hidden from type checkers, which would otherwise accept any misspelt name

    def __getattr__(name: str) -> object:
        for home, names in _HOMES.items():
            if name in names:
                globals()[name] = getattr(import_module(f"{__name__}.{home}"), name)
                return globals()[name]
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__() -> list[str]:
        return [*__all__, "__version__"]
