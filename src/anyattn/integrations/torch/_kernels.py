"""What anyattn registers with PyTorch. With no switch on, each kernel calls the one it replaced.

They stay for good, because the dispatcher would free a kernel that another thread is running.
"""

from __future__ import annotations

import re
import sys
import threading
import warnings
from collections.abc import Callable
from functools import partial, wraps
from typing import Any

import torch
from torch import Tensor

from anyattn._backends import cpu, sizes
from anyattn._core.errors import InputError, UnsupportedError
from anyattn._frameworks.torch import private, routing, uncompiled
from anyattn.integrations.torch import _checkpoints, _multi_head, _switch
from anyattn.integrations.torch._function import attend_if_warm, scaled_dot_product_attention
from anyattn.integrations.torch._switch import count_call, count_miss, thread

_WEIGHTS = (
    "nn.MultiheadAttention was asked for its weights, which anyattn never stores; pass "
    "need_weights=False, or give the switch drop_weights=True if the model does not read them"
)
_OTHER_DEVICES = ["NestedTensorCPU"]
if torch.backends.cuda.is_built():  # type: ignore[no-untyped-call]
    _OTHER_DEVICES += ["CUDA", "NestedTensorCUDA"]
_LOCK = threading.Lock()
_libraries: list[torch.library.Library] = []


def register() -> None:
    with _LOCK:
        if not _libraries:
            _libraries.append(_registered())


def _registered() -> torch.library.Library:
    aten, library = torch.ops.aten, torch.library.Library("aten", "IMPL")  # type: ignore[no-untyped-call]
    sdpa = aten.scaled_dot_product_attention.default
    kernels: list[tuple[Any, Callable[..., Any], list[str]]] = [
        # Above autograd, so that it sees our operator. Inference mode skips those keys.
        (sdpa, _on_cpu, ["AutogradCPU", "CPU"]),
        (sdpa, _below_transforms, ["AutogradCUDA", "AutogradNestedTensor", *_OTHER_DEVICES]),
        (sdpa, _sdpa, private.BEFORE_TRANSFORMS),
    ]
    path = ":ops.aten._native_multi_head_attention.default"
    if native := private.find(path, "the fast paths of nn.Transformer stay with PyTorch"):
        kernels.append((native, _native_multi_head, ["CPU", *_OTHER_DEVICES]))
    for operator, kernel, keys in kernels:
        # All first: a kernel for a device changes which one serves its autograd key.
        originals = {key: torch.library.get_kernel(operator, key).call_boxed for key in keys}
        for key, original in originals.items():
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered")
                library.impl(operator, uncompiled(partial(kernel, original)), key, with_keyset=True)  # type: ignore[no-untyped-call]
        private.forget_dispatch(operator)
    private.wrap_jagged_attention(_for_jagged)
    functional = torch.nn.functional
    functional.multi_head_attention_forward = _for_weights(functional.multi_head_attention_forward)
    if "torch._dynamo" in sys.modules:
        torch.compiler.reset()  # The graphs so far have no guard on the switch.
    return library


def _sdpa(original: Any, keys: Any, *args: Any, **kwargs: Any) -> Any:
    switch, is_traced = thread.switch, private.dispatch_modes() and _mark_graph()
    dropout_p = args[4] if len(args) > 4 else kwargs.get("dropout_p")
    if dropout_p and not is_traced:
        switch = _checkpoints.switch_for_dropout(switch, args[0].device)
    if switch is None or (is_traced and routing.exports_to_onnx()):
        return original(keys, *args, **kwargs)
    try:
        if is_traced:
            _check_head_sizes(*args[:3])
        out = scaled_dot_product_attention(*args, **kwargs)
    except (InputError, UnsupportedError) as error:
        reason = str(error)
    else:
        if not is_traced:
            count_call(switch)
        return out
    out = original(keys, *args, **kwargs)  # If the arguments are wrong, the error is PyTorch's.
    count_miss(switch, reason, is_traced=is_traced)
    return out


def _below_transforms(original: Any, keys: Any, *args: Any, **kwargs: Any) -> Any:
    """A call that is still under a transform has been left to PyTorch already."""
    if private.transforms():
        return original(keys, *args, **kwargs)
    return _sdpa(original, keys, *args, **kwargs)


def _on_cpu(original: Any, keys: Any, *args: Any, **kwargs: Any) -> Any:
    switch = thread.switch
    if switch and not private.is_watching():
        out = attend_if_warm(*args, **kwargs)
        if out is not None:
            count_call(switch)
            return out
    return _below_transforms(original, keys, *args, **kwargs)


def _check_head_sizes(*tensors: Tensor) -> None:
    """Once a graph runs, it is too late to choose PyTorch."""
    most = (cpu if tensors[0].is_cpu else sizes).MAX_HEAD_SIZE
    if not all(each.dim() and 0 < each.shape[-1] <= most for each in tensors):
        raise UnsupportedError(f"head sizes must lie from 1 to {most}")


def _mark_graph() -> bool:
    """Whether a tracer is calling. A compiled graph then holds for this state of the switch."""
    if "torch._dynamo" in sys.modules and private.guard_graph(_switch.__name__, "thread", "tag"):
        # The caches on disk go by dynamo's graph, which is the same under any switch.
        config = torch.compiler.config
        config.cache_key_tag = re.sub(r"\+anyattn\d", "", config.cache_key_tag) + thread.tag
    return private.in_fake_mode() or private.fx_is_tracing()


def _for_jagged(original: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def attend(query: Tensor, key: Tensor, value: Tensor, *args: Any, **kwargs: Any) -> Any:
        if query.dim() == 4 and query.is_nested and not isinstance(query.shape[2], torch.SymInt):
            return original(query, key, value, *args, **kwargs)  # It calls the operator.
        call = (query, key, value, *args)
        return _sdpa(lambda _, *a, **k: original(*a, **k), None, *call, **kwargs)

    return attend


def _native_multi_head(original: Any, keys: Any, *args: Any) -> Any:
    """The fast path of `nn.MultiheadAttention` and `nn.TransformerEncoder`."""
    if (switch := thread.switch) is None:
        return original(keys, *args)
    call = _multi_head.Call(*args)
    reason = _WEIGHTS
    if switch.drop_weights or not call.need_weights:
        try:
            out = _multi_head.attend(call)
        except (InputError, UnsupportedError) as error:
            reason = str(error)
        else:
            count_call(switch)
            return out, None
    results = original(keys, *args)
    count_miss(switch, reason)
    return results


def _for_weights(original: Any) -> Any:
    """With `need_weights`, this function attends by matrix products, which no kernel can catch."""
    place = original.__code__.co_varnames.index("need_weights")

    @wraps(original)
    def forward(*args: Any, **kwargs: Any) -> Any:
        if not (args[place] if len(args) > place else kwargs.get("need_weights", True)):
            return original(*args, **kwargs)
        is_read = torch.compiler.is_dynamo_compiling()
        is_traced = not is_read and private.dispatch_modes() and _mark_graph()
        switch = thread.switch
        if switch is not None and switch.drop_weights:
            if len(args) > place:
                return original(*args[:place], False, *args[place + 1 :], **kwargs)
            return original(*args, **kwargs | {"need_weights": False})
        results = original(*args, **kwargs)
        # A mode or a subclass is handed this function, and so has called it again.
        if switch is not None and not is_read and not torch.overrides.has_torch_function(args):
            count_miss(switch, _WEIGHTS, is_traced=is_traced)
        return results

    forward.__prepare_scriptable__ = lambda: original  # type: ignore[attr-defined]
    return forward
