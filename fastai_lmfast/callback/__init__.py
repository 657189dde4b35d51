"""fastai 2 callbacks."""

from fastai_lmfast.errors import require_fastai

require_fastai(2)
