"""The whole job of a fastai language model, made fast: tokenising, batches, the training step and the classifier.

The public names are listed in `__init__.pyi`, and each is imported when it is first used. Those of `fastai_lmfast.v1`
and `fastai_lmfast.ray` are public too. The `__init__` files and `_moved` are written by hand; the rest is from `nbs/`.
"""

import sys

import lazy_loader

from ._moved import MovedModules

__version__ = "0.6.0"
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
sys.meta_path.append(MovedModules())
