"""DataBunches, a preloader and callbacks for fastai 1."""

from fastai_lmfast.errors import require_fastai

require_fastai(1)

from .callbacks import DataFraction, LazyCheckpoint
from .clas_databunch import FastClasDataBunch
from .databunch import FastLMDataBunch
from .fast_step import FastStep
from .preloader import LanguageModelPreLoader

__all__ = ["DataFraction", "FastClasDataBunch", "FastLMDataBunch", "FastStep", "LanguageModelPreLoader", "LazyCheckpoint"]
