"""The host's time for a warm call, beside that of a trivial Triton kernel.

Without a GPU, it goes down to a stand-in driver that returns at once.
"""

import itertools
import time
from contextlib import nullcontext

import emulated_gpu
import torch
import triton
import triton.language as tl
from backend_rules.triton import EMULATED

import anyattn
from anyattn.integrations import flash_attn

ROUNDS, CALLS = 30, 50


@triton.jit
def trivial(target, source, addend):
    tl.store(target, tl.load(source) + addend)


def normal(*shape):
    return torch.randn(shape, device="cuda", dtype=torch.float16)


def calls():
    q, step, k = normal(1, 2, 256, 128), normal(1, 4, 1, 128), normal(1, 1, 900, 128)
    cache = normal(1, 1, 1024 + ROUNDS * CALLS + 3, 128)
    grown = itertools.cycle([cache[:, :, :keys] for keys in range(1024, cache.shape[2])])
    pages, table = normal(48, 16, 1, 128), torch.arange(48, device="cuda")[None]
    lengths, ids = torch.tensor([700], device="cuda"), torch.zeros(640, device="cuda").int()
    long, slopes = normal(1, 1, 640, 128), normal(2)
    token, rows = normal(1, 1, 1, 128), k.transpose(1, 2)
    return {
        "trivial Triton kernel": lambda: trivial[(1,)](slopes, slopes, 0),
        "prefill": lambda: anyattn.attention(q, q, q, causal=True),
        "decode": lambda: anyattn.attention(step, k, k),
        "decode, growing cache": lambda: anyattn.attention(step, keys := next(grown), keys),
        "paged, validate=False": lambda: anyattn.paged_attention(
            step, pages, pages, table, lengths, validate=False
        ),
        "softcap and ALiBi": lambda: anyattn.attention(q, q, q, softcap=30.0, alibi_slopes=slopes),
        "mask_mod": lambda: anyattn.attention(
            long, long, long, causal=True, mask_mod=lambda b, h, i, j: ids[i] == ids[j]
        ),
        "flash_attn_with_kvcache": lambda: flash_attn.flash_attn_with_kvcache(
            token, rows, cache[:, :, :900].transpose(1, 2), token, token, cache_seqlens=lengths
        ),
    }


def microseconds(call):
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(CALLS):
        call()
    return (time.perf_counter() - start) / CALLS * 1e6


def main():
    timed = calls()
    for call in [*timed.values()] * 3:
        call()
    rounds = [[microseconds(call) for call in timed.values()] for _ in range(ROUNDS)]
    fastest = [*map(min, *rounds)]  # Other programs can only add time.
    for name, best in zip(timed, fastest, strict=True):
        print(f"{name:<26}{best:7.1f} us {best / fastest[0]:5.1f}x")


if __name__ == "__main__":
    with emulated_gpu.idle() if EMULATED else nullcontext():
        main()
