"""Resuming a fit."""

from fastai_lmfast.errors import require_fastai

require_fastai(2)
