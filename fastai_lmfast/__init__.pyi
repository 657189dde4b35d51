# The one list of the public names. Type checkers read it, and so does `__init__.py`.
from .callback.fraction import DataFraction as DataFraction
from .callback.lazy import LazyCheckpoint as LazyCheckpoint
from .callback.metrics import TokenLoss as TokenLoss
from .callback.metrics import TokenPerplexity as TokenPerplexity
from .callback.save import SaveCheckpoint as SaveCheckpoint
from .callback.step import FastStep as FastStep
from .callback.throughput import Throughput as Throughput
from .checkpoint.core import Checkpoint as Checkpoint
from .classifying.classifier import Classifier as Classifier
from .classifying.learner import sequence_classifier_learner as sequence_classifier_learner
from .data.block import FastTextBlock as FastTextBlock
from .data.chat import FastChatDataLoaders as FastChatDataLoaders
from .data.loader import FastLMDataLoader as FastLMDataLoader
from .data.loaders import FastLMDataLoaders as FastLMDataLoaders
from .data.text_loaders import FastTextDataLoaders as FastTextDataLoaders
from .errors import CheckpointError as CheckpointError
from .errors import LMFastError as LMFastError
from .errors import SourceError as SourceError
from .errors import StoreError as StoreError
from .generation import generate as generate
from .hf import causal_lm_learner as causal_lm_learner
from .settings import Settings as Settings
from .settings import get_settings as get_settings
from .settings import set_settings as set_settings
from .settings import use_settings as use_settings
from .store.build import build_store as build_store
from .store.core import TokenStore as TokenStore
from .stream.preloader import LMPreLoader as LMPreLoader
from .text.preprocessor import Preprocessor as Preprocessor
from .read.articles import read_articles as read_articles

__version__: str
