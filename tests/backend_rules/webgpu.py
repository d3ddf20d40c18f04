"""What the shared suites leave out on the "webgpu" back end. CI's adapter is Mesa's lavapipe."""

import os
from importlib.util import find_spec

import pytest
import tint
from gpu_runs import TEST_ALL, Rules, within_budget
from optional import require

import anyattn

# lavapipe takes about a second for each kernel, and a few seconds for 1,000 MFLOP.
MFLOP_OF_A_TEST = 2500 if TEST_ALL else 100


def require_adapter():
    require("wgpu")
    from anyattn._backends.webgpu.device import the_device

    try:
        return the_device()
    except anyattn.UnsupportedError as error:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(str(error))


def _set_up(monkeypatch):
    device = require_adapter()
    if find_spec("wgpudawn"):
        monkeypatch.setattr(device, "dispatch", _validating(device.dispatch))
    if device.is_software:
        from anyattn._backends.webgpu.execution import WebGpuPlan

        run = within_budget(WebGpuPlan.run, _mflop, MFLOP_OF_A_TEST, "MFLOP")
        monkeypatch.setattr(WebGpuPlan, "run", run)


def _validating(dispatch):
    def validate_first(kernel, *rest):
        if "i64" not in kernel.source:  # An extension of wgpu's.
            tint.validate(kernel.source)
        dispatch(kernel, *rest)

    return validate_first


def _mflop(plan):
    problem = plan.problem
    rows = problem.q.shape[0] * problem.heads * problem.q.shape[2]
    return 2e-6 * rows * problem.keys * (problem.head_size + problem.value_size)


RULES = Rules(
    "webgpu",
    lacks="gradients|float64|head sizes above 256|kv_indices|a per-channel ._scale"
    "|integers that may pass 32 bits .*",
    runs_every_test=False,
    set_up=_set_up,
)
