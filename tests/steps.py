"""Callbacks and devices for the tests of the training step."""

from contextlib import contextmanager
from functools import partial

import fastai.text.all as fa
import torch
from learners import GPU
from torch.utils._python_dispatch import TorchDispatchMode

DEVICES = ["cpu", GPU]


class Record(fa.Callback):
    "Keeps every loss and every gradient."

    order = fa.GradientClip.order + 1

    def before_fit(self):
        self.seen = getattr(self, "seen", [])

    def before_step(self):
        gradients = [p.grad for p in self.learn.model.parameters() if p.grad is not None]
        self.seen.append(
            torch.cat([t.detach().as_subclass(torch.Tensor).cpu().double().flatten() for t in (self.loss, *gradients)])
        )


class CpuAutocast(fa.MixedPrecision):
    "fastai's callback and a real scaler, on the CPU."

    def before_fit(self):
        dtype = torch.float16 if self.amp_mode == fa.AMPMode.FP16 else torch.bfloat16
        self.autocast, self.scales = torch.autocast("cpu", dtype), fa.L()
        self.learn.scaler = torch.amp.GradScaler("cpu", enabled=dtype == torch.float16, **self.kwargs)


@contextmanager
def shapes_seen():
    class Spy(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **(kwargs or {}))
            seen.add(tuple(getattr(result, "shape", ())))
            return result

    seen = set()
    with Spy():
        yield seen


class Sharpen(fa.Callback):
    def after_pred(self):
        self.learn.pred = 2 * self.pred


def record_eagerly(functions):
    "A fake `record_on_cuda`. It saves no time."
    modes = torch.is_grad_enabled(), torch.is_autocast_enabled("cpu"), torch.get_autocast_dtype("cpu")

    def again(function, results):
        with torch.set_grad_enabled(modes[0]), torch.autocast("cpu", modes[2], modes[1], cache_enabled=False):
            for old, new in zip(results, function()):
                old.data.copy_(new)

    first_results = [[t.clone() for t in function()] for function in functions]
    return [(results, partial(again, function, results)) for function, results in zip(functions, first_results)]
