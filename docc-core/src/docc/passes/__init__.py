"""Functions from SDFG to SDFG. `pipeline` lists them in the order in which they run."""
