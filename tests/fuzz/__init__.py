"""Random programs, run in eager PyTorch and at every stage of docc. See docs/reliability.md."""
