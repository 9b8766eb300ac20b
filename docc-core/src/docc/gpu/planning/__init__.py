"""Which kernel computes a library node, and the passes that suit maps to a GPU."""
