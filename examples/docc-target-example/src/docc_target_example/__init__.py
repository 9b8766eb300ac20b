"""The target "example": C99 on one thread. docs/targets.md walks through it."""
