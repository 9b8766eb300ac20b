"""Runs a graph with only some of its layers rounded, for `explain`."""

from __future__ import annotations

import copy
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from docc import compiler, plugins
from docc.passes.switching import with_switches
from docc.pytorch.run.devices import place
from docc.pytorch.run.runner import Runner
from docc.pytorch.translate.host import Imported
from docc.sdfg import Role
from docc.sdfg.symbolic import hint


class Switched:
    """Calling it gives the error of the graph's results for `arguments`, which stay as they are."""

    def __init__(
        self,
        imported: Imported,
        target: plugins.Target,
        device: torch.device,
        options: compiler.Options,
        arguments: Sequence[Any],
    ) -> None:
        sdfg, host = with_switches(imported.sdfg), copy.copy(imported.host)
        self._switches = torch.zeros(
            hint(sdfg.inputs[-1].shape[0]), dtype=torch.bool, device=device
        )
        host.inputs = [*host.inputs, host.slot(self._switches)]
        launcher = compiler.compile_sdfg(sdfg, target, options).load(device.index or 0)
        library = place(launcher, sdfg, target, device)
        self._run = Runner(
            "switched", replace(imported, sdfg=sdfg, host=host), library, device, True
        )
        inputs = {c.name: slot.index for c, slot in zip(sdfg.inputs, host.inputs, strict=True)}
        self._changed = {inputs[c.reuses] for c in sdfg.having(Role.OUTPUT) if c.reuses}
        self._arguments = arguments
        self._exact = self._results()

    def __call__(self, rounded: Sequence[bool]) -> float:
        """The root mean square, over the results, of the difference as a share of the result."""
        self._switches.copy_(torch.tensor(rounded))
        squares = []
        for got, exact in zip(self._results(), self._exact, strict=True):
            finite = exact.isfinite()
            if size := float(exact[finite].square().sum()):
                squares.append(float((got - exact)[finite].square().sum()) / size)
        return math.sqrt(sum(squares) / max(len(squares), 1))

    def _results(self) -> list[torch.Tensor]:
        given = [x.clone() if n in self._changed else x for n, x in enumerate(self._arguments)]
        tensors = (x for x in self._run(given) if isinstance(x, torch.Tensor))
        return [x.double() for x in tensors if x.is_floating_point()]
