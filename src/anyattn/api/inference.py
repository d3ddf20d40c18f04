"""The way from a call that needs no gradient to its result."""

from __future__ import annotations

from typing import Any

from anyattn.api.options import Options, Placement
from anyattn.api.preparing import Call, prepare_call
from anyattn.frameworks import framework_of, numpy_arrays
from anyattn.problem.model import NO_EXTRAS, Extras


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
        if inputs.extras is not NO_EXTRAS and device == "cpu" and _may_fail_midway(inputs.extras):
            # An index out of range must not leave `out` half written.
            aside = numpy_arrays.allocate(problem.out.dtype, problem.out_shape)
            call = prepare_call(q, k, v, options._replace(out=None), placement)
            call.plan.run(call.inputs, aside, lse)
            out.to_numpy()[...] = aside.owner
        else:
            plan.run(inputs, out, lse)
        result = options.out
    return (result, framework.finish(lse, q)) if lse else result


def _may_fail_midway(extras: Extras) -> bool:
    return any(mod and not mod.stays_in_range for mod in (extras.score_mod, extras.mask_mod))
