"""The entry point."""

from collections.abc import Iterable

from docc.passes.implement import Plan, Site
from docc.plugins import Target, hookimpl
from docc_target_example.matmul import matmul_plans
from docc_target_example.target import Example

docc_api = 1


@hookimpl
def docc_targets() -> list[type[Target]]:
    return [Example]


@hookimpl
def docc_plans(target: Target, site: Site) -> Iterable[Plan]:
    return matmul_plans(site) if isinstance(target, Example) else []
