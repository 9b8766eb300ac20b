"""What is compiled into one library: weights, state, and entries that are each an SDFG."""

from docc.model.model import Dimension, Entry, Model, Slots, Weight

__all__ = ["Dimension", "Entry", "Model", "Slots", "Weight"]
