"""The same store, kernel, fractions and checkpoints, under fastai 1's names."""

from fastai_lmfast.errors import require_fastai

require_fastai(1)

from .callbacks import DataFraction, LazyCheckpoint
from .databunch import FastLMDataBunch
from .preloader import LanguageModelPreLoader

__all__ = ["DataFraction", "FastLMDataBunch", "LanguageModelPreLoader", "LazyCheckpoint"]
