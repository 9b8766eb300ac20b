"""From an ATen graph to an SDFG and the Python around it. Start at `importer`."""
