"""The hooks that a plugin may implement. The built-in targets use nothing else.

A plugin is a module that also says which version of all this it is for: `docc_api = 1`.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING

import pluggy

if TYPE_CHECKING:
    from docc.passes.implement import Plan, Site
    from docc.plugins.target import Target
    from docc.sdfg import SDFG

hookimpl = pluggy.HookimplMarker("docc")
_hookspec = pluggy.HookspecMarker("docc")


@_hookspec
def docc_targets() -> Iterable[type[Target]]:
    """Give the plugin's targets. Called once, when a target is first looked for."""
    raise NotImplementedError


@_hookspec
def docc_plans(target: Target, site: Site) -> Iterable[Plan]:
    """Offer ways to compute one library node on `target`. Called for each such node.

    The cheapest plan of all plugins wins. With none, the node's reference expansion is used.
    """
    raise NotImplementedError


@_hookspec
def docc_after_pass(name: str, sdfg: SDFG, seconds: float) -> None:
    """Look at the result of a pass. Not called for a graph that is found in the cache."""
