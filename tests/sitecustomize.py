"""Starts and ends the tests' many processes sooner. Python runs this first if its folder is on PYTHONPATH."""

import atexit
import gc

# Looking for garbage among the objects of torch and fastai is otherwise a third of a short process's life.
gc.set_threshold(100_000)
atexit.register(gc.freeze)
