"""Tells from their names what a file's arrays are for."""

from __future__ import annotations

import re
from collections.abc import Sequence

from anyattn._core.errors import InputError
from anyattn._problem.options import ARRAYS, Kind, names_of


def _scale_names(*tensors: str) -> str:
    return " ".join(
        f"{it}_scale {it}_scales scale_{it} {it}_descale descale_{it}" for it in tensors
    )


SPELLINGS = {
    **dict.fromkeys(names_of(*ARRAYS, Kind.NUMBER, Kind.LAYOUT), ""),
    "q": "query queries query_states query_layer q_states xq",
    "k": "key keys key_states key_layer k_states xk k_cache key_cache k_pages",
    "v": "value values value_states value_layer v_states xv v_cache value_cache v_pages",
    "mask": "attn_mask attention_mask",
    "bias": "attn_bias attention_bias position_bias pos_bias",
    "q_scale": _scale_names("q", "query"),
    "k_scale": _scale_names("k", "key", "k_cache", "key_cache"),
    "v_scale": _scale_names("v", "value", "v_cache", "value_cache"),
    "scale": "softmax_scale sm_scale scaling attn_scale attention_scale",
    "causal": "is_causal",
    "window": "window_size local_window_size",
    "window_left": "window_size_left left_window_size",
    "window_right": "window_size_right right_window_size",
    "sliding_window": "",
    "q_offset": "q_offsets query_offset start_pos",
    "q_lengths": "q_lens q_len query_lengths query_lens query_seq_lengths q_seqlens seqused_q",
    "kv_lengths": "kv_lens kv_len k_lengths key_lengths key_value_seq_lengths kv_seqlens seqused_k "
    "cache_seqlens nonpad_kv_seqlen seq_lens lengths",
    "softcap": "logit_cap logit_softcap logits_soft_cap attn_logit_softcapping",
    "alibi_slopes": "slopes",
    "sinks": "sink attn_sinks attention_sinks attention_sink learnable_sink s_aux",
    "dropout_p": "dropout attention_dropout",
    "seed": "dropout_seed",
    "cu_seqlens": "",
    "cu_seqlens_q": "query_start_loc",
    "cu_seqlens_k": "cu_seqlens_kv",
    "block_table": "block_tables page_table",
}
"""Each role, and the other names that people give it."""

_POSITIONAL = {"arr_0": "q", "arr_1": "k", "arr_2": "v", "arr_3": "mask"}
"""As `numpy.savez(file, q, k, v, mask)` names them."""
_OF_ANY_LAYER = {"bias", "scale", "scaling", "lengths", "dropout"}
"""Under another prefix than q's, as in `q_proj.bias`, these are not attention's."""
_REQUIRED = ("q", "k", "v")
_MOST_LISTED = 8


def words(name: str) -> list[str]:
    """`layers.0.Query_States` gives `layers`, `0` and `querystates`."""
    return re.split(r"[./\\]", re.sub(r"[\s_-]", "", name).lower())


_ROLES = {words(it)[0]: role for role, rest in SPELLINGS.items() for it in (role, *rest.split())}


def role_of(name: str) -> str | None:
    """By its last two words, as in `k.scale`, or else by its last."""
    parts = words(name)
    return _ROLES.get("".join(parts[-2:])) or _ROLES.get(parts[-1])


def is_positional(name: str) -> bool:
    return name in _POSITIONAL


def assign_roles(names: Sequence[str]) -> dict[str, str]:
    """The name that stands for each role. Every name must have one."""
    found = [(name, role_of(name)) for name in names]
    if not any(role in _REQUIRED for _, role in found):
        found = [(name, _POSITIONAL.get(name, role)) for name, role in found]
    prefixes = [words(name)[:-1] for name, role in found if role == "q"]
    found = [(name, None if _is_foreign(name, prefixes) else role) for name, role in found]
    roles = {}
    for role in SPELLINGS:
        fitting = [name for name, its_role in found if its_role == role]
        if len(fitting) > 1:
            raise InputError(f"each of {listed(fitting)} could be {role}; keep only one")
        if fitting:
            roles[role] = fitting[0]
    if missing := [role for role in _REQUIRED if role not in roles]:
        raise InputError(
            f"it has no array for {', '.join(missing)} (it holds {listed(names) or 'no arrays'}); "
            "name them q, k and v"
        )
    _refuse([name for name, role in found if role is None])
    return roles


def listed(names: Sequence[str]) -> str:
    more = f" and {len(names) - _MOST_LISTED} more" if len(names) > _MOST_LISTED else ""
    return ", ".join(map(repr, names[:_MOST_LISTED])) + more


def _is_foreign(name: str, prefixes: list[list[str]]) -> bool:
    *prefix, last = parts = words(name)
    is_general = last in _OF_ANY_LAYER and "".join(parts[-2:]) not in _ROLES
    return is_general and not any(it[: len(prefix)] == prefix for it in prefixes)


def _refuse(unknown: Sequence[str]) -> None:
    """Leaving an array out could change the result."""
    for name in unknown:
        if "mask" in words(name)[-1]:
            raise InputError(
                f"{name!r} looks like a mask, but its name does not say whether True keeps or "
                "hides a key; save one called mask, in which True keeps, or pass --ignore NAME"
            )
    if unknown:
        raise InputError(
            f"nothing is known by the name of {listed(unknown)}; name each input as attention's "
            "option is called, and pass --ignore NAME for any other array, such as a saved result"
        )
