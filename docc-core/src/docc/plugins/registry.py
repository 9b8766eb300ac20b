"""Finds the installed plugins and their targets. Whatever one does wrong, the others work on."""

from __future__ import annotations

import inspect
import logging
import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache
from importlib.metadata import EntryPoint, distributions, entry_points
from typing import Any

import pluggy

from docc.errors import DoccError, TargetError
from docc.plugins import hooks
from docc.plugins.target import Target

API_VERSION = 1
"""Of the hooks and of the names in docs/targets.md. It grows when a change breaks plugins."""


@dataclass(frozen=True)
class Plugin:
    name: str
    package: str
    version: str

    def __str__(self) -> str:
        return f"the plugin {self.name!r} of {self.package} {self.version}".rstrip()


class Registry:
    def __init__(self, entries: Iterable[EntryPoint]) -> None:
        self.manager = pluggy.PluginManager("docc")
        self.manager.add_hookspecs(hooks)
        self.targets: dict[str, type[Target]] = {}
        """By name and by alias."""
        self.plugins: dict[type[Target], Plugin] = {}
        self.problems: list[str] = []
        """A sentence for each plugin or name that was left out."""
        self._reported: set[str] = set()
        self._offers: dict[str, tuple[type[Target], ...]] = {}

        for entry in sorted(entries, key=lambda entry: (entry.name, entry.value)):
            origin = (entry.dist.name, entry.dist.version) if entry.dist else (entry.module, "")
            plugin = Plugin(entry.name, *origin)
            try:
                self.plugins |= dict.fromkeys(self._load(entry, plugin), plugin)
            except (Exception, SystemExit) as error:
                self.problems.append(f"{plugin} is left out: {_reason(error)}")
        claims = defaultdict(list)
        for target in self.plugins:
            for name in {target.name, *target.aliases}:
                claims[name].append(target)
        for name, claimants in sorted(claims.items()):
            self._settle(name, claimants)

    def create(self, target: type[Target], arch: str | None) -> Target:
        try:
            return target(arch)
        except DoccError:
            raise
        except Exception as error:
            raise TargetError(
                f"the target {target.name!r}, from {self.plugins[target]}, failed: {_reason(error)}"
            ) from error

    def call(self, hook: str, target: Target, **arguments: object) -> list[Any]:
        """All that the plugins give. Only the target's own plugin can stop a compilation."""
        given, results = {"target": target, **arguments}, []
        for offer in getattr(self.manager.hook, hook).get_hookimpls():
            try:
                results += list(offer.function(*(given[name] for name in offer.argnames)) or ())
            except Exception as error:
                if isinstance(target, self._offers.get(offer.plugin_name, ())):
                    raise
                self.report([f"{hook} of {offer.plugin_name} is ignored: {_reason(error)}"])
        return results

    def report(self, problems: Iterable[str]) -> None:
        # Through `logging`: a warning may be an exception, which would stop the working targets.
        for problem in problems:
            if problem not in self._reported:
                self._reported.add(problem)
                logging.getLogger("docc").warning("docc: %s", problem)

    def _load(self, entry: EntryPoint, plugin: Plugin) -> list[type[Target]]:
        module = entry.load()
        _check_version(getattr(module, "docc_api", None))
        offered = list(getattr(module, "docc_targets", tuple)())
        for target in offered:
            _check_target(target)
        # pluggy keeps what it has read of a plugin before a fault, so another manager goes first.
        trial = pluggy.PluginManager("docc")
        trial.add_hookspecs(hooks)
        trial.register(module, plugin.name)
        trial.check_pending()
        for hook in trial.get_hookcallers(module) or ():
            if any(offer.wrapper or offer.hookwrapper for offer in hook.get_hookimpls()):
                raise TargetError(f"its {hook.name} is a hook wrapper, which docc does not call")
        self.manager.register(module, str(plugin))
        self._offers[str(plugin)] = tuple(offered)
        return offered

    def _settle(self, name: str, claimants: list[type[Target]]) -> None:
        """A contested name goes to the package that is called after it, or else to nobody.

        An alias yields to a target's own name.
        """
        owners = [t for t in claimants if _normal(self.plugins[t].package) == package_for(name)]
        winners = owners or [target for target in claimants if target.name == name] or claimants
        if len(winners) == 1:
            self.targets[name] = winners[0]
        if len(claimants) > 1:
            rivals = " and by ".join(str(self.plugins[target]) for target in claimants)
            keeper = self.plugins[winners[0]].package if len(winners) == 1 else "Neither"
            self.problems.append(
                f"the target name {name!r} is taken by {rivals}. {keeper} gets it. "
                "Uninstall one, or rename its target."
            )


@cache
def registry() -> Registry:
    return Registry(entry_points(group="docc"))


def find_target(spec: str) -> Target:
    """The target for "name" or "name:arch"."""
    name, _, arch = str(spec).partition(":")
    if name not in registry().targets:
        raise TargetError(f"unknown target {name!r}. {_installed(name)}")
    registry().report(registry().problems)
    return registry().create(registry().targets[name], arch or None)


def default_target(device: str) -> Target:
    """The best target that works here for tensors on this kind of device."""
    suited = {target for target in registry().targets.values() if target.device == device}
    if not suited:
        raise TargetError(f"no target runs on {device!r}. {_installed(device)}")
    registry().report(registry().problems)
    errors = []
    for target in sorted(suited, key=lambda target: (-target.priority, target.name)):
        try:
            return registry().create(target, None)
        except DoccError as error:
            errors.append(error)
    raise errors[0]


def package_for(name: str) -> str:
    """Where a target is expected, by its name. For a device, an extra of docc-core may say."""
    pattern = rf"(docc-target-[\w-]+).*extra == .{re.escape(name)}."
    for core in distributions(name="docc-core"):
        for requirement in core.requires or ():
            if match := re.fullmatch(pattern, requirement):
                return match[1]
    return _normal(f"docc-target-{name}")


def _installed(wanted: str) -> str:
    names = ", ".join(sorted(registry().targets)) or "none at all"
    return (
        f"Installed targets: {names}. Each other target is a package of its own: "
        f"install {package_for(wanted)} if there is one."
    ) + "".join(f"\nNote that {problem}" for problem in registry().problems)


def _check_version(version: object) -> None:
    if type(version) is not int:
        raise TargetError(
            f"it names no version of the plugin API. Its module needs `docc_api = {API_VERSION}`."
        )
    if version != API_VERSION:
        age, fix = ("old", "it") if version < API_VERSION else ("new", "docc-core")
        raise TargetError(
            f"it is too {age}, being for version {version} of the plugin API. "
            f"This docc has version {API_VERSION}: upgrade {fix}."
        )


def _check_target(target: object) -> None:
    if not (isinstance(target, type) and issubclass(target, Target)):
        raise TargetError(f"docc_targets must give subclasses of Target, but gave {target!r}")
    if inspect.isabstract(target):
        missing = ", ".join(sorted(target.__abstractmethods__))
        raise TargetError(f"{target.__name__} lacks {missing}")
    if isinstance(target.aliases, str) or not isinstance(target.priority, int):
        raise TargetError(f"{target.__name__} needs a tuple of aliases and an int as priority")
    for name in (getattr(target, "name", None), *target.aliases, target.device):
        if not (isinstance(name, str) and re.fullmatch(r"[\w-]+", name, re.ASCII)):
            raise TargetError(
                f"the names and the device of {target.__name__} must consist of letters, digits, "
                f"_ and -, but one is {name!r}"
            )


def _reason(error: BaseException) -> str:
    return str(error) if isinstance(error, DoccError) else f"{type(error).__name__}: {error}"


def _normal(package: str) -> str:
    return re.sub(r"[-_.]+", "-", package).lower()
