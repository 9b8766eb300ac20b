"""Finds the installed plugins and their targets."""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import cache
from importlib.metadata import entry_points

import pluggy

from docc.errors import DoccError, TargetError
from docc.plugins import hooks
from docc.plugins.target import Target


@dataclass
class Registry:
    manager: pluggy.PluginManager
    targets: dict[str, type[Target]] = field(default_factory=dict)
    """By name and by alias."""
    problems: dict[str, str] = field(default_factory=dict)
    """Why each broken plugin was left out."""

    def add(self, name: str, plugin: object) -> None:
        offered = list(getattr(plugin, "docc_targets", tuple)())
        names = {key: target for target in offered for key in (target.name, *target.aliases)}
        for key in names.keys() & self.targets.keys():
            raise TargetError(f"the target name {key!r} is taken by {self.targets[key].__module__}")
        self.manager.register(plugin, name)
        self.targets.update(names)


@cache
def registry() -> Registry:
    found = Registry(pluggy.PluginManager("docc"))
    found.manager.add_hookspecs(hooks)
    for entry in sorted(entry_points(group="docc"), key=lambda entry: entry.name):
        try:
            found.add(entry.name, entry.load())
        except Exception as error:  # Whatever a plugin does wrong, the others go on working.
            found.problems[entry.name] = f"{type(error).__name__}: {error}"
    return found


def find_target(spec: str) -> Target:
    """The target for "name" or "name:arch"."""
    name, _, arch = str(spec).partition(":")
    if name not in registry().targets:
        raise TargetError(f"unknown target {name!r}. {_installed(name)}")
    return registry().targets[name](arch or None)


def default_target(device: str) -> Target:
    """The best target that works here for tensors on this kind of device."""
    suited = {target for target in registry().targets.values() if target.device == device}
    errors = []
    for target in sorted(suited, key=lambda target: (-target.priority, target.name)):
        try:
            return target(None)
        except DoccError as error:
            errors.append(error)
    raise (
        errors[0] if errors else TargetError(f"no target runs on {device!r}. {_installed(device)}")
    )


def _installed(wanted: str) -> str:
    names = ", ".join(sorted(registry().targets)) or "none at all"
    broken = [f" The plugin {name!r} failed: {why}." for name, why in registry().problems.items()]
    package = "openmp" if wanted in ("cpu", "sequential", "none") else wanted
    return (
        f"Installed targets: {names}. Each other target is a package of its own: "
        f"install docc-target-{package} if there is one.{''.join(broken)}"
    )
