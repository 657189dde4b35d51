"""The same store, kernel, fractions and checkpoints, under fastai 1's names."""

from .callbacks import DataFraction, LazyCheckpoint
from .databunch import FastLMDataBunch
from .preloader import LanguageModelPreLoader

__all__ = ["DataFraction", "FastLMDataBunch", "LanguageModelPreLoader", "LazyCheckpoint"]
