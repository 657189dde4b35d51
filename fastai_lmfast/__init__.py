"""The whole job of a fastai language model, made fast: tokenising, batches, the training step and the classifier.

The public names are listed in `__init__.pyi`, and each is imported when it is first used. Those of `fastai_lmfast.v1`
and `fastai_lmfast.ray` are public too. The `__init__` files are written by hand; all else is exported from `nbs/`.
"""

import lazy_loader

__version__ = "0.2.0"
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
