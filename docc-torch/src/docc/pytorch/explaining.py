"""`explain`: compile a model, run it, and report on each kernel."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import cache, partial
from pathlib import PurePath
from typing import TYPE_CHECKING, Any

import torch
from torch import fx

from docc import compiler, plugins
from docc.compiler.progress import progress, stage
from docc.errors import OptionError
from docc.pytorch.backend import graph_name
from docc.pytorch.capture.compiled_modules import original, with_hooks_of
from docc.pytorch.capture.tracing import trace
from docc.pytorch.options import read_options
from docc.pytorch.run.devices import following_flags, place, target_and_device
from docc.pytorch.run.runner import Runner
from docc.pytorch.run.switches import Switched
from docc.pytorch.translate.host import Boxed, Imported

if TYPE_CHECKING:
    from docc.report import Recorder, Report, Rounding


@dataclass(frozen=True)
class _Graph:
    name: str
    recorder: Recorder
    runner: Runner
    device: torch.device
    reasons: list[str]
    ending: str
    imported: Imported
    arguments: list[Any] = field(default_factory=list)
    """Those of its last call."""

    def __call__(self, arguments: Sequence[Any]) -> list[Any]:
        self.arguments[:] = arguments
        return self.runner(arguments)


def explain(
    model: Callable[..., Any],
    /,
    *inputs: Any,
    options: Mapping[str, Any] | None = None,
    runs: int = 15,
    **keywords: Any,
) -> Report:
    """Report what docc makes of `model(*inputs, **keywords)`, and how long each kernel takes.

    `options` are those of `torch.compile`. The model is called without gradients, once to compile
    it, `runs` times as it is and `runs` times with timers. As `torch._dynamo.explain` does, this
    resets Dynamo, so that other compiled models are traced again on their next call.
    """
    # Only here, so that loading the backend does not load templates and tables.
    from docc.report import Machine, Recorder, Report

    if not callable(model):
        raise OptionError(f"explain takes a module or a function, not {type(model).__name__}")
    if not isinstance(runs, int) or runs < 1:
        raise OptionError(f"runs must be an integer from 1 up, not {runs!r}")
    settings = read_options(options or {})
    compiler_options = settings.for_compiler()
    if settings.target is not None:
        plugins.find_target(settings.target)  # A wrong name should not wait for tracing.
    given, model = model, original(model)
    owner = getattr(model, "__self__", model)
    modules = owner.named_modules() if isinstance(owner, torch.nn.Module) else ()
    names = {id(module): name for name, module in modules}
    graphs: list[_Graph] = []

    def backend(module: fx.GraphModule, examples: Sequence[Any]) -> Callable[..., Any]:
        name = graph_name(module)

        def build(imported: Imported, devices: set[torch.device]) -> Boxed:
            target, device = target_and_device(settings.target, devices)
            return following_flags(partial(record, imported, device), target, device)

        def record(imported: Imported, device: torch.device, target: plugins.Target) -> Boxed:
            recorder = Recorder(imported.sdfg, target, compiler_options, device.index or 0)
            library = place(recorder.launcher, imported.sdfg, target, device)
            reasons = [call.reason for call in imported.host.fallbacks]
            runner = Runner(name, imported, library, device, settings.frozen)
            graphs.append(
                _Graph(name, recorder, runner, device, reasons, _ending(module), imported)
            )
            return partial(graphs[-1])  # Tracing sets an attribute on it.

        with progress(f"compiling {name}", "tracing"):
            return trace(module, examples, build, names, settings.exclude)

    # Dynamo keeps a few graphs for each function, and runs it eagerly once they are used up.
    torch.compiler.reset()
    try:
        compiled = with_hooks_of(given, torch.compile(model, backend=backend))
        with torch.no_grad():
            seconds = _sample(lambda: compiled(*inputs, **keywords), graphs, runs)
    finally:
        torch.compiler.reset()

    ran = [graph for graph in graphs if graph.recorder.has_run]
    weights = sum(graph.recorder.weight_traffic for graph in ran)
    machines = {
        g.device: Machine(g.recorder.target, settings.math, g.recorder.threads) for g in ran
    }
    records = tuple(
        g.recorder.record(g.name, machines[g.device], weights, g.reasons, _notes(g)) for g in ran
    )
    if settings.quantize:
        measured = (_rounding(graph, compiler_options) for graph in ran)
        records = tuple(replace(r, rounding=x) for r, x in zip(records, measured, strict=True))
    title = getattr(model, "__name__", None) if owner is model else None
    return Report(
        title or type(owner).__name__, seconds, records, tuple(map(str, machines.values()))
    )


def _sample(call: Callable[[], object], graphs: list[_Graph], runs: int) -> float:
    """Let the recorders time `runs` calls, and give the median time of as many without them."""

    def finished() -> float:
        for device in {graph.device for graph in graphs if graph.device.type != "cpu"}:
            torch.accelerator.synchronize(device)
        return time.perf_counter()

    call()
    times = []
    with progress("explaining", ""):
        for done in range(runs):
            stage(f"timing run {done + 1} of {runs}")
            started = finished()
            call()
            times.append(finished() - started)
            with ExitStack() as samples:
                for graph in graphs:
                    samples.enter_context(graph.recorder.sample())
                call()
    return statistics.median(times)


def _rounding(graph: _Graph, options: compiler.Options) -> Rounding:
    from docc.report import measure_rounding

    assert options.quantize
    where = graph.recorder.target, graph.device
    switched = cache(lambda: Switched(graph.imported, *where, options, graph.arguments))
    with torch.no_grad(), progress("explaining", ""):
        return measure_rounding(graph.imported.sdfg, options.quantize, lambda on: switched()(on))


def _notes(graph: _Graph) -> tuple[str, ...]:
    from docc.report import words

    advice = 'Give the model copies of its own, or promise not to edit them with "frozen": True.'
    unwatched = [
        f"Each call reads {words.amount(size, 'B')} of weights in full, since {why}. {advice}"
        for why, size in graph.runner.weights.unwatched.items()
    ]
    return *([f"Graph break: {graph.ending}"] if graph.ending else []), *unwatched


def _ending(module: fx.GraphModule) -> str:
    """Dynamo's reason for a graph break, and the line that caused it."""
    cause = getattr(module, "compile_subgraph_reason", None)
    if cause is None or not cause.graph_break:
        return ""
    places = [f"({PurePath(frame.filename).name}:{frame.lineno})" for frame in cause.user_stack]
    return " ".join([*cause.reason.strip().splitlines()[:1], *places[-1:]])
