"""Split off the work that depends on parameters alone.

    t = sqrt(p); y = x + t

becomes

    packer:  output t = sqrt(p)
    run:     packed t; y = x + t

Each packed container has a packer of its own, so that a caller who already holds one can skip it.
"""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace

from docc.passes.simplify import renamed
from docc.passes.usage import Usage, constants
from docc.sdfg.nodes import SDFG, Role


def split_prepare(sdfg: SDFG) -> SDFG:
    ahead = constants(sdfg) - {container.name for container in sdfg.inputs}
    body = [node for node in sdfg.body if not ahead.intersection(node.writes)]
    packed = dict.fromkeys(
        name for node in (*body, *sdfg.undo) for name in node.reads if name in ahead
    )
    containers = {
        name: replace(container, role=Role.PACKED) if name in packed else container
        for name, container in sdfg.containers.items()
    }
    usage = Usage(sdfg)
    packers = tuple(producer_of(usage, name) for name in packed)
    return replace(sdfg, containers=containers, packers=packers).with_body(body)


def producer_of(usage: Usage, output: str, given: Collection[str] = ()) -> SDFG:
    """The nodes that compute one container from parameters, and from the containers `given`."""
    names, positions, containers = [output], set(), {}
    for name in names:
        containers[name] = usage.sdfg.containers[name]
        if name in given and name != output:
            containers[name] = replace(containers[name], role=Role.PARAMETER)
            continue
        for position in sorted(usage.writers[name]):
            positions.add(position)
            names += [read for read in usage.nodes[position].reads if read not in names]
    containers[output] = replace(containers[output], role=Role.OUTPUT)
    return SDFG("pack", (), containers, tuple(usage.nodes[at] for at in sorted(positions)))


def anonymous(packer: SDFG) -> SDFG:
    """With names that do not depend on the graph that it came from."""
    names = {name: f"c{n}" for n, name in enumerate(packer.containers)}
    containers = {
        names[name]: replace(c, name=names[name]) for name, c in packer.containers.items()
    }
    return SDFG("pack", (), containers, tuple(renamed(node, names) for node in packer.body))


def recipe(packer: SDFG) -> str:
    return repr(anonymous(packer))
