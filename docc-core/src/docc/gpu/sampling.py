"""Fingerprints of weights that are in device memory, where the host cannot read them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from docc.errors import GraphError
from docc.gpu import wide
from docc.gpu.reductions import gather
from docc.gpu.writer import GpuOperation, Result, Writer
from docc.sdfg import SDFG, Field, Graph, Role
from docc.sdfg.dtypes import int64, uint8, uint64
from docc.sdfg.scalar import cast, const, equal, guarded, index, op
from docc.sdfg.symbolic import larger, symbol

_SAMPLES, _SAMPLE_BYTES = 8, 32
_MIXER = 0x9E3779B97F4A7C15


@dataclass(frozen=True)
class _Fingerprint(GpuOperation):
    """Samples as `docc_fingerprint.c` does. A block takes a region, and each thread one byte."""

    def expand(self, graph: Graph, *operands: Field) -> Field:
        raise GraphError("only a GPU can follow the addresses in its memory")

    def write(self, writer: Writer, operands: Sequence[Field], store: Result) -> None:
        (regions,), body, threads = operands, writer.body, _SAMPLES * _SAMPLE_BYTES
        (region,), group = writer.launch_groups(regions.shape[:1], threads, threads)
        memory = body.pointer(regions.at(region, 0), uint8, "memory")
        length = body.size(regions.at(region, 1), 2**56, "length")
        sample, byte = writer.thread // _SAMPLE_BYTES, writer.thread % _SAMPLE_BYTES
        at = larger(length - _SAMPLE_BYTES, 0) * sample // (_SAMPLES - 1) + byte
        value = cast(guarded(memory.at(at), index(at) < length), uint64)
        mixed = (value + cast(index(writer.thread * 256 + 1), uint64)) * const(_MIXER, uint64)
        mixed = op("xor", mixed, op("shr", mixed, 29)) * const(_MIXER, uint64)
        total = gather(writer, "add", mixed, group)
        with body.when(equal(writer.thread, 0)):
            store([region], cast(total, int64), wide.lanes(1))


def sampler() -> SDFG:
    """From int64 [n, 2], each row an address and a length in bytes, to a hash for each."""
    count = symbol("count")
    graph = Graph("fingerprints", [count])
    regions = graph.declare(int64, (count, 2), Role.INPUT)
    graph.store(graph.call(_Fingerprint(), [regions.field], (count,), int64), Role.OUTPUT)
    return graph.finish()
