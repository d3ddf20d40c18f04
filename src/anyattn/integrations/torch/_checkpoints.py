"""Has a reentrant checkpoint compute its layer again with the attention that it first used.

Dropout's patterns differ between the two, and nothing in PyTorch would notice the change. A
checkpoint restores the generators, so their state tells which call is being repeated.
"""

from __future__ import annotations

from collections import OrderedDict

import torch

from anyattn._frameworks.torch import private
from anyattn.integrations.torch._switch import Switch, count_miss

_MOST_STATES, _MOST_CALLS = 1 << 14, 64
_first_runs: OrderedDict[int, list[tuple[int, Switch | None]]] = OrderedDict()
"""For each state of the generators: autograd's next node number at each call, and its switch."""


def switch_for_dropout(current: Switch | None, device: torch.device) -> Switch | None:
    position = private.autograd_position()
    if position is None:
        return current
    is_first_run, following, node, number = position
    if not is_first_run and node is None:
        return current
    states = [torch.get_rng_state()]
    if device.type == "cuda":
        states.append(torch.cuda.get_rng_state(device))
    state = hash(tuple(bytes(each.tolist()) for each in states))

    switch = current
    if node is not None:
        # A program may seed twice alike. A checkpoint's calls are the first that follow its node.
        runs = [it for after, it in _first_runs.get(state, ()) if after > number]
        if runs or type(node).__name__ == "CheckpointFunctionBackward":
            switch = runs[0] if runs else None
        if current and not switch:
            count_miss(current, "this checkpoint first ran with PyTorch's dropout")
    if is_first_run:
        _first_runs[state] = [*_first_runs.pop(state, [])[-_MOST_CALLS:], (following, switch)]
        if len(_first_runs) > _MOST_STATES:
            _first_runs.popitem(last=False)
    return switch
