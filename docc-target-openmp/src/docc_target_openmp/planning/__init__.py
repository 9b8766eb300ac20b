"""Which kernel computes a library node, and how its operands are laid out for that kernel."""
