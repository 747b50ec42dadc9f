"""The Triton kernels. Each file also has the function that launches its kernels."""
