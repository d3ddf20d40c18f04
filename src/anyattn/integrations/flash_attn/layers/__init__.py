"""The layers of FlashAttention that model code uses around attention."""
