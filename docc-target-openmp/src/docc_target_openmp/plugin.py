"""The entry point. It is imported whenever docc is used, so the kernels load only on demand."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING

from docc.plugins import Target, hookimpl
from docc_target_openmp.target import OpenMP, Sequential

if TYPE_CHECKING:
    from docc.passes.implement import Plan, Site

docc_api = 1


@hookimpl
def docc_targets() -> list[type[Target]]:
    return [OpenMP, Sequential]


@hookimpl
def docc_plans(target: Target, site: Site) -> Iterable[Plan]:
    if not isinstance(target, Sequential):
        return []
    from docc_target_openmp.planning.plans import plans_for

    return plans_for(site, target.cpu)
