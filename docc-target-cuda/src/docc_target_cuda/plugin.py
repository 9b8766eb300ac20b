"""The entry point. Importing it needs neither a driver nor NVRTC."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING

from docc.plugins import Target, hookimpl
from docc_target_cuda.target import Cuda

if TYPE_CHECKING:
    from docc.passes.implement import Plan, Site

docc_api = 1


@hookimpl
def docc_targets() -> list[type[Target]]:
    return [Cuda]


@hookimpl
def docc_plans(target: Target, site: Site) -> Iterable[Plan]:
    return target.plans(site) if isinstance(target, Cuda) else []
