"""The device code of each kernel. Start with `writer`, then `maps` and `gemm`."""
