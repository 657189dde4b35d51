"""fastai 2 loaders."""

from fastai_lmfast.errors import require_fastai

require_fastai(2)
