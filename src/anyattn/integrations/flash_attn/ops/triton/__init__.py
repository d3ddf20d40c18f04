"""What FlashAttention writes in Triton. Here it is PyTorch, and runs on any device."""
