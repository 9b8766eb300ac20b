"""The target "rocm": AMD GPUs, compiled for by Clang and run through HIP."""
