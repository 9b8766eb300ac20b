"""The entry point. Importing it needs neither a driver nor a device compiler."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING

from docc.plugins import Target, hookimpl
from docc_target_rocm.target import Rocm

if TYPE_CHECKING:
    from docc.passes.implement import Plan, Site

docc_api = 1


@hookimpl
def docc_targets() -> list[type[Target]]:
    return [Rocm]


@hookimpl
def docc_plans(target: Target, site: Site) -> Iterable[Plan]:
    return target.plans(site) if isinstance(target, Rocm) else []
