"""The loops of each kernel. `maps` writes any map; the others are planned operations."""
