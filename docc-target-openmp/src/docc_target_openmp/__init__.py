"""The CPU targets of docc: "openmp" and "sequential"."""
