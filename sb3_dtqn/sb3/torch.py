"""Helpers that rely on PyTorch's private API or work around its slow paths."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import lru_cache, wraps
from math import inf, isfinite
from typing import Any, TypeVar

import torch as th
from torch.nn import functional as F

Made = TypeVar("Made")

_LANES = 16  # the floats in the widest vector register


def has_native_bf16(device: th.device) -> bool:
    """Whether the device multiplies bfloat16 in hardware. Otherwise PyTorch emulates it, more slowly than float32."""
    if device.type == "cuda":
        return th.cuda.get_device_capability(device)[0] >= 8
    return device.type == "cpu" and th.backends.mkldnn.is_available() and th.cpu._is_avx512_bf16_supported()


def accept_compiled_names(module: th.nn.Module) -> None:
    """Lets an uncompiled module load weights whose names contain the ``_orig_mod`` that ``torch.compile`` adds."""
    module.register_load_state_dict_pre_hook(_rename_compiled)


def _rename_compiled(module: th.nn.Module, state: dict[str, th.Tensor], prefix: str, *_: object) -> None:
    if compiled := {name for name in state if "_orig_mod." in name.removeprefix(prefix)}:
        for name in compiled - module.state_dict(prefix=prefix).keys():
            state[prefix + name.removeprefix(prefix).replace("_orig_mod.", "")] = state.pop(name)


def clear_gradients(optimizer: th.optim.Optimizer) -> None:
    """A faster ``optimizer.zero_grad()``, which spends more time on profiling hooks than on clearing gradients."""
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            parameter.grad = None


def clipped_step(optimizer: th.optim.Optimizer, loss: th.Tensor, max_grad_norm: float | None) -> th.Tensor:
    """Clips the gradient and steps, unless the loss or gradient isn't finite. Returns the norm before clipping."""
    parameters = [p for group in optimizer.param_groups for p in group["params"]]
    max_grad_norm = inf if max_grad_norm is None else max_grad_norm
    norm = th.stack(th._foreach_norm([p.grad for p in parameters if p.grad is not None])).norm()
    # Only fused optimizers read the attributes that `fused_step` sets.
    if loss.is_cuda and all(group.get("fused") for group in optimizer.param_groups):
        fused_step(optimizer, ((norm + 1e-6) / max_grad_norm).clamp(min=1), ~(norm + loss.detach()).isfinite())
    elif isfinite((size := norm.item()) + loss.item()):
        if size > max_grad_norm:
            th.nn.utils.clip_grads_with_norm_(parameters, max_grad_norm, norm)
        optimizer.step()
    return norm


def fused_step(optimizer: th.optim.Optimizer, divisor: th.Tensor, skip: th.Tensor) -> None:
    """Steps a fused optimizer with the gradients divided by ``divisor``, or does nothing if ``skip`` is true.

    It sets the attributes that ``GradScaler`` uses, so the kernel does both and the CPU needn't wait for the GPU.
    """
    vars(optimizer).update(grad_scale=divisor, found_inf=skip.float())
    try:
        optimizer.step()
    finally:
        del vars(optimizer)["grad_scale"], vars(optimizer)["found_inf"]


def has_free_shapes(tensor: th.Tensor) -> bool:
    """Whether code may use shapes that depend on this tensor's values.

    On a GPU that would force a synchronisation, and a traced or compiled graph needs fixed shapes.
    """
    return tensor.is_cpu and not _is_traced()


def constant(make: Callable[[Any, th.device], Made]) -> Callable[[Any, th.device], Made]:
    """Caches, per device, a frozen object's method that always builds the same tensors.

    The cache is bypassed while tracing or compiling, since the graph folds constants by itself.
    """
    remembered = lru_cache(maxsize=64)(th.inference_mode(False)(make))

    @wraps(make)
    def get(owner: Any, device: th.device) -> Made:
        return make(owner, device) if _is_traced() else remembered(owner, device)

    return get


def _is_traced() -> bool:
    return th.compiler.is_compiling() or th.jit.is_tracing()


@contextmanager
def one_thread() -> Iterator[None]:
    threads = th.get_num_threads()
    th.set_num_threads(1)
    try:
        yield
    finally:
        th.set_num_threads(threads)


def all_modules(root: th.nn.Module) -> list[th.nn.Module]:
    """A faster ``root.modules()``, which takes several times as long because it builds each module's name."""
    modules = [root]
    for module in modules:
        modules.extend(child for child in module._modules.values() if child is not None)
    return modules


def short_softmax(logits: th.Tensor) -> th.Tensor:
    """Softmax over the last axis. On a CPU, rows shorter than a vector register are five times slower unless padded."""
    if not has_free_shapes(logits) or (n := logits.shape[-1]) >= _LANES:
        return logits.softmax(dim=-1)
    return F.pad(logits, (0, _LANES - n), value=-inf).softmax(dim=-1)[..., :n]


def largest_over_tokens(tokens: th.Tensor) -> th.Tensor:
    """The maximum over tokens: (batch, tokens, width) -> (batch, width).

    On a CPU it uses max pooling, whose backward pass takes a third as long as ``amax``'s.
    """
    if has_free_shapes(tokens) and tokens.requires_grad:
        return F.adaptive_max_pool2d(tokens[:, None].permute(0, 3, 1, 2), 1).flatten(1)
    return tokens.amax(dim=1)
