"""`anyattn bench --suite gpu`: the Triton kernels beside PyTorch's, on a CUDA device."""
