"""A stand-in accelerator, so that code for devices runs where there is none.

Its tensors lie in ordinary memory, and the CPU's kernels do its work. But torch takes it for a device: an operation
that mixes it with the CPU fails, so do `numpy()` and float64, and it draws from a generator of its own.
Registering it changes
`torch.accelerator` for good, so it is only for a process of its own.
"""

from functools import partialmethod

import numpy as np
import torch
from torch.utils._pytree import tree_leaves, tree_map

NAME = "standin"
DEVICE, _generator = f"{NAME}:0", torch.Generator()
_libraries = []  # they unregister when they are dropped
_aten, _CPU = torch.ops.aten, torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)


class Module:
    "What `torch.cuda` is to a GPU."

    def is_available(self):
        return True

    is_initialized = is_available

    def _is_in_bad_fork(self):
        return False

    def current_device(self):
        return 0

    def device_count(self):
        return 1

    def manual_seed_all(self, seed):
        _generator.manual_seed(seed)

    def get_rng_state(self, device=NAME):
        return _generator.get_state()

    def set_rng_state(self, state, device=NAME):
        _generator.set_state(state)

    def get_amp_supported_dtype(self):
        return [torch.float16, torch.bfloat16]


def _laid_over(tensor, device):
    "A tensor on `device` with the memory of `tensor`."
    memory = tensor.untyped_storage()
    storage = torch._C._construct_storage_from_data_pointer(memory.data_ptr(), device, memory.nbytes())
    storage.owner = memory
    if device.type == "cpu":
        result = torch.empty(0, dtype=tensor.dtype)
    else:
        result = torch._C._acc.create_empty_tensor((0,), tensor.dtype)
    layout = tensor.storage_offset(), tensor.shape, tensor.stride()
    return _aten.set_.source_Storage_storage_offset.redispatch(_CPU, result, storage, *layout)


def _run(op, *args, **kwargs):
    leaves = tree_leaves([args, kwargs])
    devices = {o if isinstance(o, torch.device) else o.device for o in leaves if _is_placed(o)}
    may_mix = op._schema.name.removeprefix("aten::").startswith(("copy_", "_copy_from", "index", "_index_put"))
    if not may_mix and any(device.type == "cpu" for device in devices):
        raise RuntimeError(f"Expected all tensors of {op} to be on the same device, but found {devices}")
    if any(getattr(o, "dtype", o) is torch.float64 and _is_on_device(o, kwargs) for o in leaves):
        raise TypeError(f"{op} was given float64, which this device lacks, as Apple's does")
    device, originals = torch.device(DEVICE), {}

    def down(o):
        if isinstance(o, torch.device):
            return torch.device("cpu")
        if not (isinstance(o, torch.Tensor) and o.device.type == NAME):
            return o
        twin = _laid_over(o, torch.device("cpu")) if o.numel() else torch.empty(o.shape, dtype=o.dtype)
        originals[id(twin)] = o, twin
        return twin

    def up(o):
        if not isinstance(o, torch.Tensor):
            return o
        if id(o) not in originals:
            return _laid_over(o, device)
        original = originals[id(o)][0]
        if original.shape != o.shape:  # an `out` that the kernel has resized
            original.set_(_laid_over(o, device))
        return original

    args, kwargs = tree_map(down, (args, kwargs))
    # A number that torch had wrapped as a tensor arrives here as a number again.
    args = [
        torch.from_numpy(np.array(o)) if _was_wrapped(o, formal) else o for o, formal in zip(args, op._schema.arguments)
    ]
    if torch.Tag.nondeterministic_seeded not in op.tags:
        return tree_map(up, op(*args, **kwargs))
    with torch.random.fork_rng([]):
        torch.set_rng_state(_generator.get_state())
        result = op(*args, **kwargs)
        _generator.set_state(torch.get_rng_state())
    return tree_map(up, result)


def _is_on_device(o, kwargs):
    "Whether a tensor lies on this device, or a dtype is that of a result which will."
    return getattr(o.device if isinstance(o, torch.Tensor) else kwargs.get("device"), "type", NAME) == NAME


def _was_wrapped(o, formal):
    return isinstance(o, int | float) and isinstance(formal.type, torch.TensorType)


def _is_placed(o):
    "torch lets a single number on the CPU go with any device."
    return isinstance(o, torch.device) or (isinstance(o, torch.Tensor) and bool(o.ndim or o.device.type != "cpu"))


def _lstm_cell(from_input, from_hidden, c, input_bias=None, hidden_bias=None):
    "torch expects every accelerator to have this fused."
    i, f, g, o = sum(t for t in (from_input, from_hidden, input_bias, hidden_bias) if t is not None).chunk(4, 1)
    c = f.sigmoid() * c + i.sigmoid() * g.tanh()
    return o.sigmoid() * c.tanh(), c, c.new_empty(0)


def _move_if_elsewhere(module, move, *args, **kwargs):
    "A parameter that has a gradient's graph can't be swapped, even for itself."
    device = torch._C._nn._parse_to(*args, **kwargs)[0]
    is_there = device and all(p.device.type == device.type for p in module.parameters())
    for layer in module.modules() if not is_there else ():
        if getattr(vars(layer).get("weight_hh_l0"), "grad_fn", None):  # weight dropout's copy has such a graph
            layer.weight_hh_l0 = layer.weight_hh_l0.detach()
    return module if is_there else move(module, *args, **kwargs)


def register():
    torch.utils.backend_registration._setup_privateuseone_for_python_backend(NAME, Module())
    # `model.to` keeps the parameters' identity on a real GPU, and an optimizer that was made earlier counts on that.
    torch.__future__.set_swap_module_params_on_conversion(True)
    torch.nn.Module.to = partialmethod(_move_if_elsewhere, torch.nn.Module.to)
    _libraries.extend([everything := torch.library.Library("_", "IMPL"), aten := torch.library.Library("aten", "IMPL")])
    everything.fallback(_run, "PrivateUse1")
    only_layout = _aten.as_strided.default, _aten.view.default, _aten._reshape_alias.default, _aten.unfold.default
    for op in *only_layout, _aten.set_.source_Tensor, _aten.set_.source_Storage_storage_offset:
        aten.impl(op, lambda *args, op=op, **kwargs: op.redispatch(_CPU, *args, **kwargs), "PrivateUse1")
    aten.impl("copy_", lambda *args: _run(_aten.copy_.default, *args), "PrivateUse1")
    aten.impl("_thnn_fused_lstm_cell", _lstm_cell, "AutogradPrivateUse1")
