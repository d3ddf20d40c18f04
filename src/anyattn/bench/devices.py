"""Back ends that compute somewhere else than on the processor."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

import anyattn
from anyattn.bench.budget import PILOT
from anyattn.bench.contenders import Runnable
from anyattn.bench.workload import Workload, make_workload
from anyattn.errors import UnsupportedError


def target_name(backend: str, device: str) -> str:
    if device != "cpu":
        import torch

        return torch.cuda.get_device_name(device)
    pilot = make_workload(PILOT)
    return anyattn.explain(pilot.q, pilot.k, pilot.v, backend=backend).target


def on_device(workload: Workload, device: str) -> Runnable:
    """The arrays move once. Each call is timed until the device has finished it."""
    import torch

    from anyattn.bench.peers.pytorch import tensor

    if type(workload) is not Workload:
        raise UnsupportedError("this case runs only on arrays in host memory; see --suite gpu")

    def moved(value: Any) -> Any:
        return tensor(value).to(device) if isinstance(value, np.ndarray) else value

    options = {name: moved(value) for name, value in workload.options.items()}
    q, k, v = map(moved, (workload.q, workload.k, workload.v))
    start = replace(workload, q=q, k=k, v=v, options=options).call()

    def call() -> Any:
        result = start()
        if result.is_cuda:
            torch.cuda.synchronize(device)
        return result

    return Runnable(call, lambda result: result.cpu().double().numpy())
