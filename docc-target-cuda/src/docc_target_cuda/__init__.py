"""The target "cuda": NVIDIA GPUs, compiled for by NVRTC and run through the driver API."""
