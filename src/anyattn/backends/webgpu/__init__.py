"""The "webgpu" back end."""

from __future__ import annotations

from anyattn.backends.protocol import Plan, Tiles
from anyattn.problem.model import Problem


def why_unsupported(problem: Problem) -> str | None:
    return "any call in this release"


def plan(problem: Problem, tiles: Tiles) -> Plan:
    raise NotImplementedError
