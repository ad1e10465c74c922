"""A device that computes on the CPU, but is as strict as CUDA about where each tensor lies.

PyTorch can't unregister a backend, so call ``register`` only in a process of its own.
"""

from typing import Any

import torch as th
from torch.utils import backend_registration
from torch.utils._pytree import tree_map_only

NAME = "pretend"
aten = th.ops.aten

_COPIES = {aten.copy_, aten._to_copy, aten._copy_from}
_INDEXING = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}
_FILLS = {aten.fill_, aten.masked_fill, aten.masked_fill_, *_INDEXING}
_READS = {aten._local_scalar_dense, aten.nonzero, aten.masked_select, aten.equal}
_FACTORIES = aten.empty.memory_format, aten.empty_strided.default, aten.arange.default, aten.arange.start_step

waits: list[str] = []  # each operation for which the host would have had to wait for a GPU


class OnDevice(th.Tensor):
    """Says that it is on the device, and keeps its numbers in ``host``."""

    host: th.Tensor
    __torch_function__ = th._C._disabled_torch_function_impl

    def __new__(cls, host: th.Tensor) -> "OnDevice":
        layout = host.shape, host.stride(), host.storage_offset()
        tensor = th.Tensor._make_wrapper_subclass(cls, *layout, dtype=host.dtype, device=th.device(NAME, 0))
        tensor.host = host
        return tensor

    @classmethod
    def __torch_dispatch__(cls, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return _run(operation, *args, **(kwargs or {}))

    # PyTorch refuses these two to any subclass.
    def numpy(self, *, force: bool = False) -> Any:
        if not force:
            raise TypeError(f"can't convert a {self.device} tensor to numpy: copy it to the CPU first")
        return self.detach().cpu().numpy()

    def tolist(self) -> Any:
        return self.detach().cpu().tolist()


def _tensors(values: Any) -> list[th.Tensor]:
    if isinstance(values, list | tuple):
        return [tensor for value in values for tensor in _tensors(value)]
    return [values] if isinstance(values, th.Tensor) else []


def _check_devices(operation: Any, args: Any, kwargs: Any) -> None:
    """CUDA takes a CPU tensor in a copy, as an index, and as a lone number that is only read."""
    family = operation.overloadpacket
    if family in _COPIES:
        return
    takes_numbers = th.Tag.pointwise in operation.tags or family in _FILLS
    for place, argument in enumerate(operation._schema.arguments):
        if family in _INDEXING and argument.name == "indices":
            continue
        is_target = argument.is_write or (family in _FILLS and place == 0)
        for tensor in _tensors(args[place] if place < len(args) else kwargs.get(argument.name)):
            if tensor.is_cpu and (tensor.ndim or is_target or not takes_numbers):
                raise RuntimeError(
                    f"Expected all tensors to be on the same device, but {argument.name} of {operation} is on the CPU"
                )


def _run(operation: Any, *args: Any, **kwargs: Any) -> Any:
    _check_devices(operation, args, kwargs)
    family, given = operation.overloadpacket, _tensors([args, *kwargs.values()])
    leaves = kwargs.get("device") == th.device("cpu") or (family is aten.copy_ and args[0].is_cpu)
    masks = family is aten.index and any(index.dtype == th.bool for index in _tensors(args[1]))
    if leaves or masks or family in _READS:
        waits.append(str(operation))
    if kwargs.get("device"):
        kwargs["device"] = th.device("cpu")
    args, kwargs = tree_map_only(OnDevice, lambda tensor: tensor.host, (args, kwargs))
    try:
        results = operation(*args, **kwargs)
    except IndexError as error:  # which a kernel can't raise
        raise RuntimeError(f"device-side assert triggered in {operation}") from error
    originals = {id(getattr(tensor, "host", tensor)): tensor for tensor in given if operation._schema.is_mutable}

    def placed(result: th.Tensor) -> th.Tensor:
        if (original := originals.get(id(result))) is None:
            return result if leaves else OnDevice(result)
        if original.shape != result.shape:
            raise NotImplementedError(f"The pretend device can't reshape a tensor in place, as {operation} does")
        return original

    return tree_map_only(th.Tensor, placed, results)


def _copy_from(source: th.Tensor, target: th.Tensor, non_blocking: bool = False) -> th.Tensor:
    """For ``th.tensor(..., device=...)``, which goes round ``__torch_dispatch__``."""
    return _run(aten.copy_.default, target, source)


class _Backend(backend_registration._DummyBackendModule):
    def get_amp_supported_dtype(self) -> list[th.dtype]:
        """``th.autocast`` asks, even when it is off."""
        return [th.bfloat16]


def register() -> None:
    backend_registration._setup_privateuseone_for_python_backend(NAME, _Backend())
    for factory in _FACTORIES:
        th.library.impl(factory.name(), "PrivateUse1", lambda *args, _it=factory, **kwargs: _run(_it, *args, **kwargs))
    th.library.impl("aten::_copy_from", "PrivateUse1", _copy_from)
    th.autograd.set_multithreading_enabled(False)  # a device's own thread can abort Python as it exits
    th.__future__.set_swap_module_params_on_conversion(True)  # so that an optimizer follows its weights, as on CUDA
