"""CUDA tensors, for a PyTorch that has no GPU.

They are host tensors whose storage bears a mark. A function mode answers for their device, passes
the mark on to results, and refuses what PyTorch would, such as mixing devices. Unlike a subclass or
a dispatch mode, it does not change the way that a call takes through anyattn.
"""

import ctypes
import importlib
from contextlib import contextmanager
from unittest import mock

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.overrides import TorchFunctionMode, _pop_mode_temporarily, redispatch_function

from anyattn._backends.cpu.entry import known_objects
from anyattn._backends.cpu.readers import KNOWN
from anyattn._frameworks.dlpack_arrays import tensor_describer
from emulated_gpu import driver, runtime

HOST = torch.device("cpu")
_DLPACK_CUDA = 2
_WAITING = {
    *("item", "tolist", "equal", "allclose", "nonzero", "masked_select", "unique"),
    *("__bool__", "__int__", "__float__", "__index__"),
}
_MAY_MIX_DEVICES = {"__getitem__", "__setitem__", "copy_", "expand_as", "view_as", "reshape_as"}
_UNINITIALISED = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"}
_FROM_HOST_DATA = {"tensor", "new_tensor"}
_FACTORIES = ("empty", "zeros", "full", "arange", "randn", "tensor")


def _storage_of(tensor):
    with torch._C.DisableTorchFunction():
        return tensor.untyped_storage() if torch._C._has_storage(tensor) else None


def device_of(tensor):
    """None, unless it is on a GPU."""
    return getattr(_storage_of(tensor), "emulated_device", None)


def _place(tensor, device):
    if device and (storage := _storage_of(tensor)) is not None:
        storage.emulated_device, driver.owners[id(storage)] = device, storage
    return tensor


def _gpu(device):
    """None, unless it names a GPU."""
    if isinstance(device, int) or torch.device(device).type == "cuda":
        return torch.device("cuda", runtime.index_of(device))
    return None


def _tensors_in(value):
    if isinstance(value, list | tuple):
        return [tensor for item in value for tensor in _tensors_in(item)]
    return [value] if isinstance(value, Tensor) else []


class _Transfer(torch.autograd.Function):
    @staticmethod
    def forward(context, tensor, device, non_blocking):
        context.source = device_of(tensor)
        if not (non_blocking or (device and context.source)):
            runtime.wait()
        with torch._C.DisableTorchFunction():
            copy = _place(tensor.clone(), device)
        if driver.captures:
            driver.captures[-1].append(lambda: copy.detach().copy_(tensor.detach()))
        return copy

    @staticmethod
    def backward(context, gradient):
        _Mode.gradients_device = context.source or _Mode.gradients_device
        with torch._C.DisableTorchFunction():
            return _place(gradient.clone(), context.source), None, None


def _moved(tensor, device, non_blocking=False):
    return tensor if device == device_of(tensor) else _Transfer.apply(tensor, device, non_blocking)


def _to(tensor, *arguments, copy=False, **options):
    device, dtype, non_blocking, layout = torch._C._nn._parse_to(*arguments, **options)
    like = next(iter(_tensors_in(arguments)), tensor)
    target = _gpu(device) if device and like is tensor else device_of(like)
    on_host = None if target else device
    layout = layout or torch.preserve_format
    converted = tensor.to(on_host, dtype, copy=copy, memory_format=layout)
    if driver.captures and converted is not tensor:
        driver.captures[-1].append(lambda: converted.detach().copy_(tensor.detach()))
    return _moved(_place(converted, device_of(tensor)), target, non_blocking)


def _as_tensor(data, dtype=None, device=None):
    tensor = data if isinstance(data, Tensor) else torch.as_tensor(data, dtype=dtype)
    return _to(tensor, device=device, dtype=dtype)


def _refuse_numpy(tensor, *arguments, force=False, **options):
    if not force:
        raise TypeError(f"can't convert {device_of(tensor)} device type tensor to numpy")
    return _moved(tensor.detach(), None).numpy()


_MOVES = {
    Tensor.to: _to,
    Tensor.cpu: lambda tensor: _moved(tensor, None),
    Tensor.cuda: lambda tensor, device="cuda", **options: _to(tensor, device, **options),
    Tensor.pin_memory: Tensor.clone,
    torch.as_tensor: _as_tensor,
}
_ON_A_GPU = {
    Tensor.device.__get__: device_of,
    Tensor.is_cuda.__get__: lambda tensor: True,
    Tensor.is_cpu.__get__: lambda tensor: False,
    Tensor.get_device: lambda tensor: device_of(tensor).index,
    Tensor.__dlpack_device__: lambda tensor: (_DLPACK_CUDA, device_of(tensor).index),
    Tensor.numpy: _refuse_numpy,
    Tensor.__array__: _refuse_numpy,
    Tensor.record_stream: lambda tensor, stream: None,
}
_OPERATOR = torch._ops.OpOverload | torch._ops.OpOverloadPacket
_DIFFERENTIATING = {torch.autograd.grad, torch.autograd.backward, Tensor.backward}


class _Mode(TorchFunctionMode):
    gradients_device = None
    """Autograd makes tensors unseen, in C++. They are on the GPU that the pass last touched."""

    def __torch_function__(self, function, types, arguments=(), options=None):
        options = options or {}
        inputs = _tensors_in([*arguments, *options.values()])
        device = next(filter(None, map(device_of, inputs)), None)
        if function in _MOVES:
            return _MOVES[function](*arguments, **options)
        if device and function in _ON_A_GPU:
            return _ON_A_GPU[function](*arguments, **options)
        if function in _DIFFERENTIATING:
            return self._differentiate(function, types, arguments, options, device)
        if isinstance(function, _OPERATOR) and not str(function).startswith("aten."):
            with self:  # A custom operator's own calls must be seen.
                return redispatch_function(function, types, arguments, options)
        if options.get("device") is not None:
            device = _gpu(options["device"])
            options = options | {"device": HOST} if device else options
        elif device and function.__name__ not in _MAY_MIX_DEVICES:
            _check_on(device, function, inputs)
        if options.get("pin_memory"):
            options = options | {"pin_memory": False}
        if not device:
            return function(*arguments, **options)
        return _run_on(device, function, arguments, options, inputs)

    def _differentiate(self, function, types, arguments, options, device):
        _Mode.gradients_device = device
        with self:
            result = redispatch_function(function, types, arguments, options)
        if function is torch.autograd.grad:
            for gradient, leaf in zip(result, _tensors_in(arguments[1]), strict=True):
                _place(gradient, gradient is not None and device_of(leaf))
        return result


def _check_on(device, function, inputs):
    if any(device_of(it) != device and it.dim() for it in inputs):
        raise RuntimeError(f"{function.__name__} got tensors on different devices")


def _run_on(device, function, arguments, options, inputs):
    name = function.__name__
    crosses = name == "copy_" and len(set(map(device_of, inputs))) > 1
    if name in _WAITING | _FROM_HOST_DATA or (crosses and not options.get("non_blocking")):
        runtime.wait()
    result = function(*arguments, **options)
    given = [_storage_of(it) for it in inputs]
    fresh = [it for it in _tensors_in(result) if not any(_storage_of(it) is x for x in given)]
    for tensor in fresh:
        _place(tensor, device)
        if name in _UNINITIALISED:
            _storage_of(tensor).fill_(0xFF)
    if driver.captures:
        driver.captures[-1].append(lambda: _repeat(function, arguments, options, fresh))
    return result


@torch.no_grad()
def _repeat(function, arguments, options, results):
    with torch._C.DisableTorchFunction():
        for old, new in zip(results, _tensors_in(function(*arguments, **options)), strict=False):
            old.data.copy_(new)


def _apply_backward(node, *gradients, apply=BackwardCFunction.apply):
    if node._forward_cls is not _Transfer:
        for gradient in _tensors_in(gradients):
            _place(gradient, device_of(gradient) or _Mode.gradients_device)
    return apply(node, *gradients)


_DESCRIBER = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object, ctypes.POINTER(ctypes.c_int32))


@_DESCRIBER
def _describe(tensor, described):
    """For generated code, which reads tensors through DLPack and not through Python."""
    failed = _DESCRIBER(tensor_describer(Tensor))(tensor, described)
    if device := device_of(tensor):
        described[2], described[3] = _DLPACK_CUDA, device.index
    return failed


@contextmanager
def installed():
    importlib.import_module("anyattn._frameworks.torch.tensors")  # It sets the describer, once.
    known, place = known_objects(), KNOWN.offsets["describe_tensor"] // 8
    before, known[place] = known[place], ctypes.cast(_describe, ctypes.c_void_p).value
    try:
        with _Mode(), mock.patch.object(BackwardCFunction, "apply", _apply_backward):
            yield
    finally:
        known[place] = before


def _ignoring_device(factory):
    return lambda *arguments, device=None, **options: factory(*arguments, **options)


@contextmanager
def idle():
    """Every tensor claims the current GPU. The mode would slow each look at one."""
    device = _gpu("cuda")
    claims = {
        "is_cuda": True,
        "is_cpu": False,
        "device": device,
        "get_device": device.index.__int__,
    }
    factories = {name: _ignoring_device(getattr(torch, name)) for name in _FACTORIES}
    with (
        _pop_mode_temporarily(),
        mock.patch.multiple(Tensor, **claims),
        mock.patch.multiple(torch, **factories),
    ):
        yield
