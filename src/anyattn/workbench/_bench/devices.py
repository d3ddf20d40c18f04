"""Back ends that compute somewhere else than on the processor."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

import anyattn
from anyattn._core.errors import UnsupportedError
from anyattn.workbench._bench.budget import PILOT
from anyattn.workbench._bench.contenders import Runnable
from anyattn.workbench._bench.workload import Workload, make_workload


def target_name(backend: str, device: str) -> str:
    if device != "cpu":
        import torch

        return torch.cuda.get_device_name(device)
    pilot = make_workload(PILOT)
    return anyattn.explain(pilot.q, pilot.k, pilot.v, backend=backend).target


def on_cuda(workload: Workload, device: str) -> Runnable:
    import torch

    from anyattn.workbench._bench.peers.pytorch import tensor

    if type(workload) is not Workload:
        raise UnsupportedError("this case runs only on arrays in host memory; see --suite gpu")
    call = _resident(
        workload, lambda array: tensor(array).to(device), lambda _: torch.cuda.synchronize(device)
    )
    return Runnable(call, lambda result: result.cpu().double().numpy())


def on_webgpu(workload: Workload) -> Runnable:
    from anyattn.webgpu import to_device

    # Reading one element is the public way to wait for the device.
    call = _resident(workload, to_device, lambda result: result[0, 0, 0, 0].item())
    return Runnable(call, lambda result: result.numpy())


def _resident(
    workload: Workload, move: Callable[[Any], Any], wait_for: Callable[[Any], object]
) -> Callable[[], Any]:
    """The arrays move once. Each call lasts until the device has finished it."""
    options = {
        name: move(value) if isinstance(value, np.ndarray) else value
        for name, value in workload.options.items()
    }
    q, k, v = map(move, (workload.q, workload.k, workload.v))
    start = replace(workload, q=q, k=k, v=v, options=options).call()

    def call() -> Any:
        result = start()
        wait_for(result)
        return result

    return call
