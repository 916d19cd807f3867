"""CPU kernels in C++, for the work that lies between a model's large matrix products.

Torch runs a norm or an attention call as many small operators, each a pass over memory and a call
from Python. Here each is one loop. build.py compiles them for this machine, and layers.py and
attention.py call the .cpp files of the same names. Every caller first asks `takes`, and otherwise
runs torch's operators, so a machine without a compiler only trains more slowly.
"""

from ctypes import c_float, c_long, c_void_p

import torch
from torch import Tensor

from rollbook_core.models.kernels.compiled import build

_SUFFIXES = {torch.float32: "_float32", torch.bfloat16: "_bfloat16"}
_PLAIN = (Tensor, torch.nn.Parameter)


def takes(first: Tensor, *others: Tensor) -> bool:
    """Whether the kernels are there, and these are plain CPU tensors of one precision."""
    for each in (first, *others):
        if not each.is_cpu or each.dtype != first.dtype or type(each) not in _PLAIN:
            return False
    return first.dtype in _SUFFIXES and build.library() is not None


def call(name: str, out: Tensor, *arguments: Tensor | int | float) -> Tensor:
    """Run a kernel in the precision of `out`, and return that. Nothing checks the shapes."""
    getattr(build.library(), name + _SUFFIXES[out.dtype])(*map(_as_c, (out, *arguments)))
    return out


def _as_c(value: Tensor | int | float) -> c_void_p | c_long | c_float:
    if isinstance(value, int):
        return c_long(value)
    return c_float(value) if isinstance(value, float) else c_void_p(value.data_ptr())
