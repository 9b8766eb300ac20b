"""What depends on the instruction set: the processor, and the register tile of the products."""
