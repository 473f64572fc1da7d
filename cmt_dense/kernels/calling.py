"""Calls the native library with tensors, and registers the calls as PyTorch operators."""

import ctypes
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

from cmt_dense.kernels import library

ANY_DEVICE = "CompositeExplicitAutograd"
_OPERATORS = torch.library.Library("cmt_dense", "FRAGMENT")


@torch.compiler.assume_constant_result
def is_loaded() -> bool:
    return library.chosen().library is not None


def takes(*tensors: Tensor) -> bool:
    """Whether the native kernels can run on these tensors, given any tracing."""
    if not all(x.is_cpu and x.dtype == torch.float32 for x in tensors) or 0 in tensors[0].shape:
        return False
    return is_loaded() and not is_watched()


def widened(x: Tensor, partner: Tensor) -> Tensor:
    """Undoes autocast's narrowing of x, if the kernels can then take it along with `partner`."""
    return x.float() if torch.is_autocast_enabled("cpu") and takes(partner) else x


@torch.compiler.assume_constant_result
def has_fast_bfloat16() -> bool:
    """Whether the CPU has bfloat16 instructions, without which that type is far slower."""
    return bool(torch.cpu.get_capabilities().get("avx512_bf16"))


def is_watched() -> bool:
    """Whether an exporter, an operator counter or torch.func is active.

    They know only PyTorch's own operators.
    """
    if torch.jit.is_tracing() or torch.compiler.is_exporting():
        return True
    return not torch.compiler.is_compiling() and (
        is_in_torch_dispatch_mode() or torch._C._are_functorch_transforms_active()
    )


def call(name: str, *arguments: Tensor | int | float | None) -> None:
    if (native := library.chosen().library) is None:
        raise RuntimeError(
            f"cmt_dense::{name} is missing, as we use {library.chosen().description}"
        )
    if not _function(native, name)(*map(_for_c, arguments)):
        raise MemoryError(f"cmt_dense::{name} found no memory to work in")


def require_shapes(operator: str, **tensors: tuple[Tensor | None, tuple[int, ...]]) -> None:
    """Raises on a wrong or empty shape, with which the library would reach outside an array."""
    for name, (tensor, shape) in tensors.items():
        if tensor is not None and (tensor.shape != shape or 0 in shape):
            wanted = f"the shape {list(shape)}" if 0 not in shape else "some values"
            raise ValueError(f"{operator}: {name} must have {wanted}, not {list(tensor.shape)}")


class Operator:
    """A function that is registered as cmt_dense::NAME, for torch.compile and other tracers.

    Other callers go straight to the function. PyTorch's dispatcher takes 0.3 ms for a layer's two
    passes, which is longer than many of a small model's layers do.
    """

    def __init__(self, function: Callable[..., Any], shapes: Callable[..., Any], key: str) -> None:
        name = function.__name__
        _OPERATORS.define(name + torch.library.infer_schema(function, mutates_args=()))
        _OPERATORS.impl(name, function, key)
        torch.library.register_fake(f"cmt_dense::{name}", shapes, lib=_OPERATORS)
        self._registered = getattr(torch.ops.cmt_dense, name).default
        self._direct = function

    def __call__(self, *inputs: Any) -> Any:
        if torch.compiler.is_compiling() or is_watched():
            return self._registered(*inputs)
        return self._direct(*inputs)

    def register_autograd(self, backward: Callable[..., Any], keep: Callable[..., None]) -> None:
        """Takes the `backward` and `setup_context` of `torch.library.register_autograd`."""
        torch.library.register_autograd(self._registered, backward, setup_context=keep)
        function = self._direct

        def forward(ctx: Any, *inputs: Any) -> Any:
            keep(ctx, inputs, output := function(*inputs))
            return output

        methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
        node: Any = type(self._registered.name(), (torch.autograd.Function,), methods)
        self._direct = node.apply


def operator(shapes: Callable[..., Any], key: str = "CPU") -> Callable[[Any], Operator]:
    """Returns a decorator that makes a function an `Operator`.

    `shapes` returns empty tensors in the shapes of the results, for torch.compile.
    torch.library.custom_op would do the same, but imports the compiler at its first call.
    """
    return partial(Operator, shapes=shapes, key=key)


@cache
def _function(native: ctypes.CDLL, name: str) -> Any:
    pytorch = ctypes.CDLL(torch._C.__file__)  # also exposes the libraries that it links to
    native.use_pool(pytorch.torch_parallel_for, pytorch.torch_get_num_threads)
    function = native[name]
    function.restype = ctypes.c_bool
    return function


def _for_c(value: Tensor | int | float | None) -> Any:
    if value is None:
        return None
    if not isinstance(value, Tensor):
        return ctypes.c_double(value) if isinstance(value, float) else ctypes.c_int64(value)
    if not (value.is_cpu and value.dtype == torch.float32 and value.is_contiguous()):
        raise TypeError(f"the native kernels take float32 on a CPU, not {value.type()}")
    return ctypes.c_void_p(value.data_ptr())
