"""From an optimised SDFG to source text.

`loops` has the grammar of the loop IR, `body` builds it and `printer` prints it. `host` writes the
entry points, and asks a target's `Scheduler` for the kernel of each of the `tasks`.
"""

from pathlib import Path

INCLUDE = Path(__file__).with_name("include")
"""The folder of the C code that generated code includes."""
