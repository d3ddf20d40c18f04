"""Sequences of different lengths, kept as a padded dense call and restated for the other layouts.

The dense oracle then judges them all.
"""

from dataclasses import dataclass, replace

import numpy as np
from support import assert_result, exact_attention, meaning_of, random_qkv, with_offset

import anyattn

WILD_PAGES = (-1, 2**31 - 1, -(2**31), 10**6)


def boundaries(lengths):
    return np.concatenate([[0], np.cumsum(lengths)]).astype(np.int32)


def packed(padded, lengths):
    """`(B, H, S, ...)` as `(tokens, H, ...)`."""
    return padded.swapaxes(1, 2)[np.arange(padded.shape[2]) < np.reshape(lengths, (-1, 1))]


def poison(shape, dtype):
    """NaN where the dtype has one."""
    return np.full(shape, 127 if np.dtype(dtype).kind == "i" else np.nan, dtype)


def shuffled_table(lengths, page_size, seed=0):
    """`(block_table, pages)`: pages in random order, two spare, and wild entries after the last."""
    needed = -(-np.asarray(lengths, np.int64) // page_size)
    pages = needed.sum() + 2
    table = np.resize(np.array(WILD_PAGES, np.int32), (len(needed), needed.max(initial=0) + 1))
    order = np.random.default_rng((seed, 8)).permutation(pages)
    table[np.arange(table.shape[1]) < needed[:, None]] = order[:-2]
    return table, pages


def paged(padded, lengths, table, pages, page_size):
    """`(B, H, S, D)` as `(pages, page_size, H, D)`, with poison in every unused slot."""
    pool = poison((pages, page_size, padded.shape[1], padded.shape[3]), padded.dtype)
    for b, length in enumerate(lengths):
        page, slot = np.divmod(np.arange(length), page_size)
        pool[table[b, page], slot] = padded[b, :, :length].swapaxes(0, 1)
    return pool


@dataclass(frozen=True)
class Ragged:
    """A scale in `options` is a number, `(H, 1, 1)`, `(H, 1, D)` or `(B, H, S, 1)` by token."""

    q: np.ndarray
    k: np.ndarray
    v: np.ndarray
    q_lengths: list
    kv_lengths: list
    options: dict

    @classmethod
    def random(cls, q_lengths, kv_lengths, **sizes):
        sizes = {"batch": len(q_lengths), "heads": 2, "kv_heads": 1, **sizes}
        arrays = random_qkv(max(q_lengths, default=0), max(kv_lengths, default=0), **sizes)
        return cls(*arrays, q_lengths, kv_lengths, {"return_lse": True})

    def using(self, **options):
        return replace(self, options={**self.options, **options})

    def exact(self):
        """The padded `(out, lse)`. Rows past a sequence's queries mean nothing."""
        options = {"kv_lengths": np.array(self.kv_lengths, np.int64), **meaning_of(self.options)}
        in_use = options.get("q_lengths", self.q_lengths)
        if options.get("q_offset") is None:
            options["q_offset"] = np.subtract(options["kv_lengths"], in_use)
        return exact_attention(self.q, self.k, self.v, **options)

    def as_varlen(self):
        """The arguments of `varlen_attention`."""
        return {
            **self.options,
            **self._restated("q", lambda x: packed(x, self.q_lengths)),
            **self._restated("k", lambda x: packed(x, self.kv_lengths)),
            **self._restated("v", lambda x: packed(x, self.kv_lengths)),
            "cu_seqlens_q": boundaries(self.q_lengths),
            "cu_seqlens_k": boundaries(self.kv_lengths),
        }

    def as_paged(self, page_size, packed_q=False, shared=0):
        """The arguments of `paged_attention`. Unless q is packed, all its rows count.

        Every sequence is first given the first one's `shared` keys, and its pages of them.
        """
        table, pages = shuffled_table(self.kv_lengths, page_size)
        by_token = [self.options.get(name) for name in ("k_scale", "v_scale")]
        for entry, length in enumerate(self.kv_lengths if shared else ()):
            common = min(shared, length, self.kv_lengths[0])
            table[entry, : common // page_size] = table[0, : common // page_size]
            for array in (self.k, self.v, *(it for it in by_token if np.ndim(it) == 4)):
                array[entry, :, :common] = array[0, :, :common]
        call = {"q": self.q, **self.options, "block_table": table, "kv_lengths": self.kv_lengths}
        for name in "kv":
            call |= self._restated(
                name, lambda x: paged(x, self.kv_lengths, table, pages, page_size)
            )
            call[f"{name}_pages"] = call.pop(name)
        if packed_q:
            call |= self._restated("q", lambda x: packed(x, self.q_lengths))
            call["cu_seqlens_q"] = boundaries(self.q_lengths)
        return with_offset(call, self.q_lengths if packed_q else self.q.shape[2])

    def check_varlen(self):
        return self._checked(anyattn.varlen_attention(**self.as_varlen()), packed_q=True)

    def check_paged(self, page_size, packed_q=False):
        result = anyattn.paged_attention(**self.as_paged(page_size, packed_q))
        return self._checked(result, packed_q)

    def _checked(self, result, packed_q):
        out, lse = self.exact()
        if packed_q:
            out, lse = packed(out, self.q_lengths), packed(lse, self.q_lengths).T
        assert_result(result, (out, lse), self.q.dtype, self.options)
        return result

    def _restated(self, name, move):
        restated = {name: move(getattr(self, name))}
        scale = self.options.get(f"{name}_scale")
        if np.ndim(scale):
            restated[f"{name}_scale"] = move(scale) if scale.ndim == 4 else scale[:, 0]
        return restated
