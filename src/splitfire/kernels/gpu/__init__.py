"""The GPU fast path: Triton kernels, cuBLAS and CUDA graphs."""
