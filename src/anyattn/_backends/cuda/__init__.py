"""What any family of CUDA kernels needs: NVRTC, parameter structs, expressions, the tile walk and common headers."""
