"""Attention as one kernel, whose scores never leave the cache."""
