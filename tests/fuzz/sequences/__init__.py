"""Plays random sequences of events on compiled and exported models, and on eager twins."""
