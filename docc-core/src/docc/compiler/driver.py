"""From an SDFG to a library in the cache."""

from __future__ import annotations

import json
import logging
import warnings
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Protocol

from docc.codegen.host import Module, generate_module
from docc.compiler.cache import Files, cached
from docc.compiler.debug import Debugger
from docc.compiler.keys import digest
from docc.compiler.natives import native_units
from docc.compiler.options import Options
from docc.compiler.progress import progress, stage
from docc.compiler.toolchain import Unit
from docc.errors import DoccWarning
from docc.passes import implement
from docc.passes.implement import Chooser, Plan, Site
from docc.passes.pipeline import Observer, run_passes, standard_pipeline
from docc.passes.prepare import recipe, split_prepare
from docc.plugins.registry import registry
from docc.plugins.target import Target
from docc.runtime.program import Program
from docc.runtime.signature import Packed, Signature
from docc.sdfg import SDFG, verify
from docc.sdfg.symbolic import hint

_log = logging.getLogger("docc")


class Linked(Protocol):
    """C that goes into a library beside the generated code, such as the runtime of an export."""

    def fingerprint(self) -> str:
        """All that the units depend on, apart from the SDFG and the target."""

    def units(self, signature: Signature) -> Sequence[Unit]: ...


@dataclass(frozen=True)
class Compiled:
    target: Target
    files: Files = field(repr=False)
    signature: Signature
    cache_hit: bool

    @property
    def library(self) -> bytes:
        return self.files["library.so"]

    @property
    def sdfg(self) -> str:
        """The listing after all passes: `run`, and then what `prepare` computes."""
        return self.files["sdfg.txt"].decode()

    @property
    def source(self) -> str:
        return self.files["source.txt"].decode()

    def load(self) -> Program:
        return self.target.load(self.library, self.signature)


@dataclass(frozen=True)
class Lowered:
    """An SDFG after all passes, split in its two entry points, and their loop IR."""

    whole: SDFG
    run: SDFG
    packers: Sequence[SDFG]
    module: Module

    @property
    def listing(self) -> str:
        return "\n".join(map(repr, (self.run, *self.packers)))


def compile_sdfg(
    sdfg: SDFG, target: Target, options: Options | None = None, linked: Sequence[Linked] = ()
) -> Compiled:
    """Build the SDFG for `target`, unless the cache has it. Weights play no part in either."""
    options = options or Options()
    fingerprints = [target.fingerprint(), *(extra.fingerprint() for extra in linked)]
    key = digest(repr(sdfg), repr(options), target.name, *fingerprints)
    debugger = Debugger(f"{sdfg.name}-{key[:8]}")

    def fill(draft: Path) -> None:
        _build(_lower(sdfg, target, options, debugger), target, linked, draft)

    with progress(f"compiling {sdfg.name}", "waiting for the cache"):
        compiled = _opened(target, *cached(key, fill))
        if debugger.dumps and compiled.cache_hit:
            _lower(sdfg, target, options, debugger)
    if debugger.dumps:
        debugger.finish(compiled.source)
    return compiled


def compile_for_report(sdfg: SDFG, target: Target, options: Options) -> tuple[Compiled, Lowered]:
    """Like `compile_sdfg`, but the passes always run, and their result is the library's key.

    An entry of `compile_sdfg` serves all graphs that compute the same, whatever their origins and
    the hints of their symbols. Nothing kept in one could describe this graph in particular.
    """
    with progress(f"compiling {sdfg.name}", ""):
        lowered = _lower(sdfg, target, options, Debugger(sdfg.name, may_dump=False))
        hints = [symbol.hint for symbol in sdfg.symbols]
        key = digest("lowered", lowered.listing, repr(hints), target.name, target.fingerprint())
        entry = cached(key, lambda draft: _build(lowered, target, (), draft))
    return _opened(target, *entry), lowered


def _lower(sdfg: SDFG, target: Target, options: Options, debugger: Debugger) -> Lowered:
    def observe(name: str, result: SDFG, seconds: float) -> None:
        _log.debug("%s: %s took %.3f s", sdfg.name, name, seconds)
        stage(f"optimising, after {name}")
        debugger.after_pass(name, result)
        registry().call("docc_after_pass", target, name=name, sdfg=result, seconds=seconds)

    stage("optimising")
    verify(sdfg)
    debugger.after_pass("imported", sdfg)
    choose = _tuner(target, options) if options.tune else implement.cheapest
    optimised = optimise(sdfg, target, options.math == "fast", choose, observe)
    stage("scheduling kernels")
    lowered = _scheduled(optimised, target)
    if debugger.dumps:
        debugger.dump("run-and-prepare.txt", lowered.listing)
    stage(f"building {len({step.function for step in lowered.module.steps} - {None})} kernels")
    return lowered


def _tuner(target: Target, options: Options) -> Chooser:
    if target.device != "cpu":
        message = f"tune=True times CPU targets only. {target.name!r} keeps to its cost model."
        warnings.warn(message, DoccWarning, stacklevel=3)
        return implement.cheapest
    from docc.compiler.tuning import Tuner

    def build_trial(sdfg: SDFG, choose: Chooser, way: str) -> Compiled:
        def fill(draft: Path) -> None:
            result = optimise(sdfg, target, options.math == "fast", choose, lambda *_: None)
            _build(_scheduled(result, target), target, (), draft)

        key = digest(repr(sdfg), options.math, way, target.name, target.fingerprint())
        return _opened(target, *cached(key, fill))

    return Tuner(target, build_trial).choose


def _opened(target: Target, files: Files, cache_hit: bool) -> Compiled:
    signature = Signature.from_json(json.loads(files["signature.json"]))
    return Compiled(target, files, signature, cache_hit)


def optimise(
    sdfg: SDFG, target: Target, fast_math: bool, choose: Chooser, observe: Observer
) -> SDFG:
    def planner(site: Site) -> list[Plan]:
        return registry().call("docc_plans", target, site=site)

    def implement_library_nodes(sdfg: SDFG) -> SDFG:
        return implement.implement_library_nodes(sdfg, planner, choose, fast_math)

    passes = target.pipeline(standard_pipeline(implement_library_nodes, fast_math))
    return run_passes(sdfg, passes, observe)


def _scheduled(sdfg: SDFG, target: Target) -> Lowered:
    run, packers = split_prepare(sdfg)
    return Lowered(sdfg, run, packers, generate_module(run, packers, target.scheduler(run.symbols)))


def _build(lowered: Lowered, target: Target, linked: Sequence[Linked], folder: Path) -> None:
    sdfg, run, packers, module = lowered.whole, lowered.run, lowered.packers, lowered.module
    inputs = {container.name: position for position, container in enumerate(sdfg.inputs)}
    packed = tuple(
        Packed(
            hint(packer.outputs[0].bytes),
            tuple(inputs[container.name] for container in packer.inputs),
            digest(recipe(packer), target.name, target.fingerprint()),
        )
        for packer in packers
    )
    read = {name for node in run.body for name in node.reads}
    unused = tuple(position for name, position in inputs.items() if name not in read)
    signature = Signature(packed, unused, module.kernels, module.extern_buffers)
    units = [unit for extra in linked for unit in extra.units(signature)]
    units += native_units(sdfg, target)
    source = target.build(module, folder / "library.so", units)
    (folder / "signature.json").write_text(json.dumps(asdict(signature)), "utf-8")
    (folder / "sdfg.txt").write_text(lowered.listing, "utf-8")
    (folder / "source.txt").write_text(source, "utf-8")
