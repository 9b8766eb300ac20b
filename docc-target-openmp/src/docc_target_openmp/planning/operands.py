"""With fast math, a product may read what its first operand was made of, and so save a map."""

from __future__ import annotations

from dataclasses import replace

from docc.passes.implement import Site
from docc.sdfg.dtypes import bfloat16, float32
from docc.sdfg.nodes import Field, Map
from docc.sdfg.operations import Conv
from docc.sdfg.scalar import TRUE, Expr, Memlet, Op, may_fault
from docc.sdfg.symbolic import Axis, hint, volume
from docc.sdfg.terms import substitute

_DEARER = 8
"""How much more it costs to scale and pack a weight than to scale a pixel."""


def unrounded(site: Site) -> Site:
    """Without the rounding of a first operand that its kernel would have to widen again."""
    x, *others = site.node.operands
    match x.dtype is bfloat16 and _definition(site, x):
        case Op("narrow", (Memlet() as wide,)):
            return _with_operands(site, Field(x.axes, wide), *others)
    return site


def with_scaled_weights(site: Site, conv: Conv) -> Site:
    """For the last step of squeeze-and-excite: conv(x * s[c], w) = conv(x, w * s[c])."""
    image, weight = site.node.operands
    is_pointwise = conv.groups == 1 and volume(weight.shape[2:]) == 1
    is_small = hint(volume(weight.shape)) * _DEARER <= hint(volume(image.shape))
    is_single = image.dtype is weight.dtype is float32
    match is_pointwise and is_small and is_single and _definition(site, image):
        case Op("mul", (Memlet() as a, Memlet() as b)) if a.guard is b.guard is TRUE:
            for x, scale in ((a, b), (b, a)):
                if {axis for axis in scale.free if isinstance(axis, Axis)} == {image.axes[1]}:
                    scaled = weight.value * substitute(scale, {image.axes[1]: weight.axes[1]})
                    return _with_operands(site, Field(image.axes, x), Field(weight.axes, scaled))
    return site


def _definition(site: Site, x: Field) -> Expr | None:
    """What a map stores in `x`, if that is all of a container and has no other writer."""
    if not isinstance(x.value, Memlet):
        return None
    match [node for node in site.sdfg.body if x.value.container in node.writes]:
        case [Map(axes, target, value)] if Field(axes, target) == x and not may_fault(value):
            return value
    return None


def _with_operands(site: Site, *operands: Field) -> Site:
    return replace(site, node=replace(site.node, operands=operands))
