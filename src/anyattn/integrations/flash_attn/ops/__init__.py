"""The operators of FlashAttention that its layers are made of."""
