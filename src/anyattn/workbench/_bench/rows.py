"""Turns a case's measurement into the row that users get."""

from __future__ import annotations

import math
from dataclasses import replace

from anyattn._problem.cases import Case, dtype_name
from anyattn.workbench._bench.contenders import OURS
from anyattn.workbench._bench.files.results import Result
from anyattn.workbench._bench.results import CaseResult


def row_of(result: CaseResult, shared: Result) -> Result:
    """`shared` holds what is the same for the whole run."""
    case, outcomes = result.case, result.outcomes
    own = next(it for it in outcomes if it.library == OURS)
    bests = [result.best_of(name) for name in case.rivals]
    notes = [
        it.fault if it is own else f"{it.library} {it.form}: {it.fault}"
        for it in outcomes
        if it.fault
    ]
    peer, peak = result.fastest_peer, result.peak_flops_per_second
    row = replace(
        shared,
        tag=shared.tag or case.group, name=case.name, B=case.batch * case.heads, M=case.queries,
        N=case.value_size, K1=case.head_size, K2=case.keys, dtype=dtype_name(case.dtype),
        group=case.group, batch=case.batch, heads=case.heads, kv_heads=case.kv_heads,
        causal=case.causal, options=_options_text(case),
        status=own.status, note=" | ".join(map(str, notes)),
        error=own.error if own.error != math.inf else None,
        checked="" if own.error is None else "sampled" if own.sampled else "whole",
        flops=result.flops or None, bytes=result.bytes_moved or None,
        arithmetic_intensity=result.flops / result.bytes_moved if result.bytes_moved else None,
        peak_tflops=peak / 1e12 or None, read_gbs=result.peak_bytes_per_second / 1e9 or None,
        ratio=result.ratio, fastest_peer=f"{peer.library} {peer.form}" if peer else "",
        peer_microseconds={it.library: it.timing.seconds * 1e6 for it in bests if it},
    )  # fmt: skip
    if not own.timing:
        return row
    seconds, spread = own.timing
    return replace(
        row, ok=True, mean_microseconds=seconds * 1e6, tflops=result.flops / seconds / 1e12,
        spread=spread, rounds=own.rounds, roofline_share=max(result.shares, default=None),
    )  # fmt: skip


def _options_text(case: Case) -> str:
    """What sets the case apart from a plain call of its sizes."""
    usual = Case("", "", 1, 1, 1, 1, 1, 1, 1)
    names = (
        "window",
        "shortest_padded",
        "variant",
        "training",
        "dropout_p",
        "strided",
        "score_deviation",
    )
    return " ".join(
        f"{name}={getattr(case, name)}"
        for name in names
        if getattr(case, name) != getattr(usual, name)
    )
