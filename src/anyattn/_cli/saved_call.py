"""Turns the arrays in files, and the flags beside them, into the arguments of one call."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from anyattn._cli.array_files import StoredArray, open_arrays
from anyattn._cli.masks import check_unnamed_mask, usable_bias, usable_mask
from anyattn._cli.names import assign_roles, is_positional, listed, role_of, words
from anyattn._core.checks import shown
from anyattn._core.errors import InputError
from anyattn._problem.options import Kind, names_of

_WINDOW_PARTS = ("window_left", "window_right", "sliding_window")


class SavedCall(NamedTuple):
    q: NDArray[Any]
    k: NDArray[Any]
    v: NDArray[Any]
    keywords: dict[str, Any]
    rows: dict[str, str]
    """How the files were understood."""


def read_call(paths: Sequence[str], ignore: Sequence[str], flags: Mapping[str, Any]) -> SavedCall:
    """`flags` are the options from the command line. Every array is used or ignored by name."""
    with open_arrays(*paths) as found:
        stored = [it for it in found if not it.is_metadata or _is_option(it)]
        ignored = _ignored([it.name for it in stored], ignore)
        readers = {it.name: it.read for it in stored}
        names = assign_roles([it.name for it in stored if it.name not in ignored])
        arrays = {role: readers[name]() for role, name in names.items()}
        q, k, v, keywords = _arguments(arrays, names, flags)
    rows = {role: f"{described(arrays[role])}, from {name!r}" for role, name in names.items()}
    if ignored:
        rows["ignored"] = listed(ignored)
    return SavedCall(q, k, v, keywords, rows)


def _arguments(
    arrays: Mapping[str, NDArray[Any]], names: Mapping[str, str], flags: Mapping[str, Any]
) -> tuple[NDArray[Any], NDArray[Any], NDArray[Any], dict[str, Any]]:
    keywords = {role: _value(role, names[role], array) for role, array in arrays.items()}
    q, k, v = (keywords.pop(role) for role in "qkv")
    _join_window(keywords, causal=flags.get("causal") or keywords.get("causal"))
    for role, value in flags.items():
        if not _agree(keywords.setdefault(role, value), value):
            raise InputError(
                f"it has {role} {shown(keywords[role])} but the command has {shown(value)}; "
                "leave out the flag, or pass --ignore NAME"
            )
    _place_sequences(keywords)
    if min(q.ndim, k.ndim, v.ndim) >= 2:  # Otherwise the call will say what is wrong.
        _check_conventions(q, k, keywords, names)
        _shape_masks(q, v, keywords, names)
    return q, k, v, keywords


def _agree(saved: Any, flag: Any) -> bool:
    # A file may hold a scale in float32.
    return (
        math.isclose(saved, flag, rel_tol=1e-7)
        if isinstance(flag, float)
        else np.array_equal(saved, flag)
    )


def described(array: NDArray[Any]) -> str:
    if array.size == 1 and array.ndim < 2:
        return str(array.item())
    return f"{array.shape} {array.dtype}"


def _is_option(entry: StoredArray) -> bool:
    return role_of(entry.name) not in (None, "q", "k", "v")


def _ignored(names: Sequence[str], patterns: Sequence[str]) -> list[str]:
    ignored = set()
    for pattern in patterns:
        fitting = {name for name in names if name == pattern or fnmatchcase(name, pattern)}
        if not fitting:
            raise InputError(f"--ignore {pattern!r} fits none of {listed(names) or 'its arrays'}")
        ignored |= fitting
    return [name for name in names if name in ignored]


def _number(array: NDArray[Any]) -> Any:
    if array.size != 1:
        raise InputError("one number")
    return array.item()


def _truth(array: NDArray[Any]) -> bool:
    if array.size != 1 or array.item() not in (0, 1):
        raise InputError("one boolean, or 0 or 1")
    return bool(array.item())


def _sides(array: NDArray[Any], count: int) -> tuple[int | None, ...]:
    """-1 is no bound, as in FlashAttention."""
    if array.size != count or array.dtype.kind not in "iu" or int(array.min()) < -1:
        raise InputError(f"{('one integer', 'two integers')[count - 1]} of -1 or more")
    return tuple(None if side == -1 else side for side in array.ravel().tolist())


def _per_entry(array: NDArray[Any]) -> Any:
    return array.item() if array.size == 1 else array


_READERS: dict[str, Callable[[NDArray[Any]], Any]] = {
    **dict.fromkeys(names_of(Kind.NUMBER, Kind.SEED), _number),
    **dict.fromkeys(names_of(Kind.PER_BATCH), _per_entry),
    **dict.fromkeys(_WINDOW_PARTS, lambda array: _sides(array, 1)[0]),
    "window": lambda array: _sides(array, 2),
    "causal": _truth,
    "softcap": lambda array: _number(array) or None,  # 0 is none, as in FlashAttention.
}


def _value(role: str, name: str, array: NDArray[Any]) -> Any:
    if role == "layout":
        return str(_per_entry(array)).lower()
    try:
        if array.dtype.kind == "U":
            raise InputError("made of numbers")
        return _READERS[role](array) if role in _READERS else array
    except InputError as wanted:
        raise InputError(f"{name!r} must be {wanted}, got {described(array)}") from None


def _join_window(keywords: dict[str, Any], causal: bool | None) -> None:
    parts = {role: keywords.pop(role) for role in _WINDOW_PARTS if role in keywords}
    windows = [keywords["window"]] if "window" in keywords else []
    if size := parts.pop("sliding_window", None):
        if not causal:
            raise InputError(
                "libraries differ on what a sliding_window means without causal; "
                "ignore it and pass --window LEFT RIGHT"
            )
        windows.append((size - 1, None))
    if parts:
        windows.append((parts.get("window_left"), parts.get("window_right")))
    if len({(left, 0 if causal else right) for left, right in windows}) > 1:
        raise InputError("it has windows that differ; keep only one")
    if windows:
        keywords["window"] = windows[0]


def _place_sequences(keywords: dict[str, Any]) -> None:
    """Completes the arguments of a packed or a paged call."""
    is_paged = "block_table" in keywords
    if (both := keywords.pop("cu_seqlens", None)) is not None:
        for role in ("cu_seqlens_q", "cu_seqlens_k")[: 1 if is_paged else 2]:
            if not np.array_equal(keywords.setdefault(role, both), both):
                raise InputError(f"its cu_seqlens and {role} differ; keep only one")
    if is_paged and ("kv_lengths" not in keywords or "cu_seqlens_k" in keywords):
        raise InputError("with a block_table, it must have kv_lengths and no cu_seqlens_k")
    if not is_paged and ("cu_seqlens_q" in keywords) != ("cu_seqlens_k" in keywords):
        raise InputError("packed sequences need both cu_seqlens_q and cu_seqlens_k")
    for role in ("cu_seqlens_q", "cu_seqlens_k"):
        offsets = keywords.get(role)
        if offsets is not None and (offsets.ndim != 1 or offsets.dtype.kind not in "iu"):
            raise InputError(f"{role} must be a list of integers, got {described(offsets)}")


def _lengths(tensor: NDArray[Any], offsets: Any, keywords: dict[str, Any]) -> Any:
    if offsets is not None:
        return np.diff(offsets)
    return tensor.shape[-3 if keywords.get("layout") == "bshd" and tensor.ndim > 2 else -2]


def _check_conventions(
    q: NDArray[Any], k: NDArray[Any], keywords: dict[str, Any], names: Mapping[str, str]
) -> None:
    """Refuses what the library behind a name would read otherwise than `attention` does."""
    is_causal = keywords.get("causal") and words(names.get("causal", ""))[-1] == "iscausal"
    if is_causal and "q_offset" not in keywords:
        queries = keywords.get("q_lengths", _lengths(q, keywords.get("cu_seqlens_q"), keywords))
        keys = keywords.get("kv_lengths", _lengths(k, keywords.get("cu_seqlens_k"), keywords))
        if not _all_equal(queries, keys):
            raise InputError(
                f"PyTorch's {names['causal']!r} lines the first query up with the first key, and "
                "others the last with the last; pass --q-offset 0 for the first, or ignore it and "
                "pass --causal"
            )
    for role in names_of(Kind.SCALE):
        is_descale = "descale" in words(names.get(role, ""))[-1]
        if is_descale and keywords[role].size > 1 and keywords[role].ndim < q.ndim:
            raise InputError(
                f"FlashAttention's {names[role]!r} has the axes (batch, heads), which would "
                f"broadcast wrongly; save it with as many axes as {role[0]}"
            )
    if keywords.get("dropout_p") and "seed" not in keywords:
        raise InputError(
            f"{names['dropout_p']!r} asks for dropout, which no run can repeat without a seed; "
            "save one called seed, or pass --ignore NAME"
        )


def _all_equal(first: Any, second: Any) -> bool:
    """Each is one number, or one for each batch entry."""
    return np.array_equal(first, second) or len(np.union1d(first, second)) == 1


def _shape_masks(
    q: NDArray[Any], v: NDArray[Any], keywords: dict[str, Any], names: Mapping[str, str]
) -> None:
    q_shape, layout = q.shape, keywords.get("layout", "bhsd")
    if is_positional(names.get("mask", "")):
        check_unnamed_mask(names["mask"], keywords["mask"], (*q_shape[:-1], v.shape[-1]))
    if "cu_seqlens_q" in keywords:
        lengths = np.diff(keywords["cu_seqlens_q"])
        q_shape, layout = (len(lengths), q.shape[1], lengths.max(initial=0), q.shape[-1]), "bhsd"
    for role, usable in (("mask", usable_mask), ("bias", usable_bias)):
        if role in keywords:
            keywords[role] = usable(keywords[role], q_shape, layout)
