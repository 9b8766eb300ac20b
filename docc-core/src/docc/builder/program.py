"""What a Builder builds."""

from __future__ import annotations

import os
from collections.abc import Mapping

from docc.compiler import Compiled
from docc.exporter import write_folder
from docc.runtime import GraphExecutor
from docc.runtime.manifest import Bundle
from docc.runtime.tensors import Array


class Program(GraphExecutor):
    """A GraphExecutor that shows how it was compiled. It needs its device only once it is used."""

    def __init__(self, bundle: Bundle, compiled: Compiled, params: Mapping[str, Array]) -> None:
        self._start(bundle, bundle.manifest["libraries"][0]["device"], params)
        self.sdfg = compiled.sdfg
        """The graph after all passes: `run`, and then what is computed from the params ahead."""
        self.source = compiled.source
        self.kernels = list(compiled.signature.kernels)
        """What one call runs."""

    def save(self, path: str | os.PathLike[str]) -> Program:
        """Write the folder that GraphExecutor, C and C++ load, with the current weights."""
        write_folder(path, self._bundle, self.params)
        return self
