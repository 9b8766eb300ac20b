"""Calls of a compiled graph on PyTorch's tensors. Start at `runner`."""
