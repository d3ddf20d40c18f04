"""Tells from their names which of a file's arrays are q, k, v and the mask."""

from __future__ import annotations

import re
from collections.abc import Sequence

from anyattn.errors import InputError

_REQUIRED = ("q", "k", "v")
# In lower case and without separators, as `_stem` leaves them.
_SPELLINGS = {
    "q": {"q", "query", "queries", "querystates", "querylayer", "qstates", "xq"},
    "k": {"k", "key", "keys", "keystates", "keylayer", "kstates", "xk", "kcache", "keycache"},
    "v": {"v", "value", "values", "valuestates", "valuelayer", "vstates", "xv", "vcache",
          "valuecache"},
    "mask": {"mask", "attnmask", "attentionmask", "attnbias", "attentionbias"},
}  # fmt: skip
_POSITIONAL = re.compile(r"arr_[0-9]+")
_MOST_LISTED = 8


def assign_roles(names: Sequence[str]) -> dict[str, str]:
    """The name that stands for each of q, k, v and, if there is one, the mask."""
    candidates = {
        role: [name for name in names if _stem(name) in spellings]
        for role, spellings in _SPELLINGS.items()
    }
    if not any(candidates[role] for role in _REQUIRED):
        _add_positional(candidates, names)
    for role, found in candidates.items():
        if len(found) > 1:
            raise InputError(f"each of {listed(found)} could be {role}; keep only one in the file")
    missing = [role for role in _REQUIRED if not candidates[role]]
    if missing:
        raise InputError(
            f"it has no array for {', '.join(missing)} (it holds {listed(names) or 'no arrays'}); "
            "name them q, k and v"
        )
    roles = {role: found[0] for role, found in candidates.items() if found}
    _refuse_other_masks([name for name in names if name not in roles.values()])
    return roles


def listed(names: Sequence[str]) -> str:
    more = f" and {len(names) - _MOST_LISTED} more" if len(names) > _MOST_LISTED else ""
    return ", ".join(map(repr, names[:_MOST_LISTED])) + more


def _stem(name: str) -> str:
    """`layers.0.Query_States` gives `querystates`."""
    return re.sub(r"[\s_-]", "", re.split(r"[./\\]", name)[-1]).lower()


def _add_positional(candidates: dict[str, list[str]], names: Sequence[str]) -> None:
    """`numpy.savez(file, q, k, v, mask)` calls its arrays arr_0 to arr_3."""
    positional = [name for name in names if _POSITIONAL.fullmatch(name)]
    if len(positional) > len(candidates):
        raise InputError(f"it holds {len(positional)} unnamed arrays; name them q, k, v and mask")
    for position, found in enumerate(candidates.values()):
        found += [name for name in positional if name == f"arr_{position}"]


def _refuse_other_masks(unused: Sequence[str]) -> None:
    """Leaving a mask out would change the result, and in a `key_padding_mask` True hides."""
    for name in unused:
        if "mask" in _stem(name):
            raise InputError(
                f"{name!r} looks like a mask, but its name does not say whether True keeps or "
                "hides a key; keep one array called mask, in which True keeps a key"
            )
