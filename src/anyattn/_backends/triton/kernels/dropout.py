"""The pattern of `anyattn._problem.dropout`, in Triton's language."""

import triton
import triton.language as tl


@triton.jit
def word(value):
    return tl.cast(value, tl.int64).to(tl.uint64, bitcast=True)


@triton.jit
def mix(bits):
    bits = (bits ^ (bits >> 30)) * 0xBF58476D1CE4E5B9
    bits = (bits ^ (bits >> 27)) * 0x94D049BB133111EB
    return bits ^ (bits >> 31)


@triton.jit
def is_kept(dropout, b, h, i, j):
    key = mix(word(dropout.seed) + 0x9E3779B97F4A7C15)
    key = mix(key + word(b + 1) * 0x9E3779B97F4A7C15)
    key = mix(key + word(h + 1) * 0x9E3779B97F4A7C15)
    key = mix(key + word(i + 1) * 0x9E3779B97F4A7C15)
    bits = key.to(tl.uint32) + j.to(tl.uint32) * 0x9E3779B9
    bits = ((bits ^ (bits >> 16)) * 0x21F0AAAD) ^ (key >> 32).to(tl.uint32)
    bits = (bits ^ (bits >> 15)) * 0x735A2D97
    return bits.to(tl.int32, bitcast=True) >= dropout.threshold
