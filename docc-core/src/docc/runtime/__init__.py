"""Loads and runs compiled code. Nothing here needs a compiler or PyTorch."""
