"""`docc targets` and `docc check-target`."""

from __future__ import annotations

import traceback
from argparse import Namespace
from textwrap import indent

from docc.cli import Commands
from docc.errors import DoccError, OptionError


def add_commands(commands: Commands) -> None:
    parser = commands.add_parser("targets", help="list the targets, and what each one lacks")
    parser.set_defaults(action=_list)

    parser = commands.add_parser("check-target", help="test a target against the interpreter")
    parser.add_argument("target", metavar="NAME", help='or "name:arch"')
    parser.add_argument("-s", "--suite", action="append", help="only this suite; may be repeated")
    parser.add_argument("--traceback", action="store_true", help="show where each error arose")
    parser.set_defaults(action=_check)


def _list(_: Namespace) -> None:
    from docc.gpu import GpuTarget
    from docc.plugins import Target
    from docc.plugins.registry import package_for, registry

    found = registry()
    defaults: dict[str, type[Target]] = {}
    for kind in sorted(set(found.targets.values()), key=lambda t: (t.device, -t.priority, t.name)):
        try:
            state = f"ready: {found.create(kind, None).describe()}"
            defaults.setdefault(kind.device, kind)
        except Exception as error:  # One plugin's fault must not hide the others.
            state = f"unavailable: {error}"
        names = [name for name in (kind.name, *kind.aliases) if found.targets.get(name) is kind]
        role = "the default for" if defaults.get(kind.device) is kind else "for"
        # `device` is PyTorch's word, which is the same for the GPUs of several vendors.
        place = "GPUs" if issubclass(kind, GpuTarget) else kind.device
        plugin = found.plugins[kind]
        print(f"{' or '.join(names)} ({plugin.package} {plugin.version}), {role} {place}")
        print(indent(state, "  "))
    if not found.targets:
        print(f"No target is installed. Install {package_for('cpu')} to compile for the CPU.")
    for problem in found.problems:
        print(f"problem: {problem}")


def _check(arguments: Namespace) -> int:
    from docc.plugins import find_target
    from docc.testing.conformance import SUITES

    suites = {suite.name: suite for suite in SUITES}
    if unknown := set(arguments.suite or ()) - suites.keys():
        raise OptionError(f"there is no suite {min(unknown)!r}; there are {', '.join(suites)}")
    target = find_target(arguments.target)
    print(f"{target.name}: {target.describe()}")
    passed = failed = 0
    for name in arguments.suite or suites:
        # If the target's code crashes, this line tells where.
        print(f"{name:<10}", end=" ", flush=True)
        failures, count = suites[name].failures(target), len(suites[name].names)
        print(f"{count - len(failures)} of {count} passed")
        passed, failed = passed + count - len(failures), failed + len(failures)
        if len(failures) == count and len(set(map(str, failures.values()))) == 1:
            _show("each case", next(iter(failures.values())), arguments.traceback)
            print("Stopped, since this error does not depend on the program.")
            return 1
        for case, error in failures.items():
            _show(case, error, arguments.traceback)
    print(f"{passed} passed, {failed} failed")
    return int(failed > 0)


def _show(case: str, error: Exception, in_full: bool) -> None:
    if in_full:
        text = "".join(traceback.format_exception(error))
    else:
        known = isinstance(error, AssertionError | DoccError) and str(error)
        text = known or "".join(traceback.format_exception_only(error))
    print(f"  FAILED {case}\n{indent(text.rstrip(), '    ')}")
