"""The way from a call that needs no gradient to its result."""

from __future__ import annotations

from typing import Any

from anyattn.api.options import Options, Placement
from anyattn.api.preparing import Call, prepare_call
from anyattn.frameworks import framework_of
from anyattn.problem.model import NO_EXTRAS, Inputs


def infer(q: Any, k: Any, v: Any, options: Options, placement: Placement | None) -> Any:
    return run(prepare_call(q, k, v, options, placement), q, k, v, options, placement)


def run(call: Call, q: Any, k: Any, v: Any, options: Options, placement: Placement | None) -> Any:
    """The result of a call that was prepared from these arguments."""
    problem, plan, inputs, out = call
    framework = framework_of("q", q)
    device, lse_shape = problem.q.device, problem.lse_shape
    lse = framework.allocate(problem.sum_dtype, lse_shape, device) if lse_shape else None
    if out is None:
        out = framework.allocate(problem.out.dtype, problem.out_shape, device)
        plan.run(inputs, out, lse)
        result = framework.finish(out, q)
    else:
        if inputs.extras is not NO_EXTRAS and _may_fail_midway(inputs):
            # An index out of range must not leave `out` half written.
            aside = framework.allocate(problem.out.dtype, problem.out_shape, device)
            call = prepare_call(q, k, v, options._replace(out=None), placement)
            call.plan.run(call.inputs, aside, lse)
            if device == "cpu":
                out.to_numpy()[...] = aside.to_numpy()
            else:  # Only a kernel can write every kind of device array.
                plan.run(inputs, out, lse)
        else:
            plan.run(inputs, out, lse)
        result = options.out
    return (result, framework.finish(lse, q)) if lse else result


def _may_fail_midway(inputs: Inputs) -> bool:
    functions = inputs.extras.score_mod, inputs.extras.mask_mod
    return inputs.unchecked is None and any(it and not it.stays_in_range for it in functions)
