"""Faulty plugins, installed as a stranger's would be, and what the commands say about targets."""

import sys
from textwrap import dedent

import numpy as np
import pytest

from docc.builder import Builder
from docc.cli import main
from docc.errors import TargetError
from docc.plugins import default_target, find_target
from docc.plugins.registry import registry
from docc_target_openmp.target import OpenMP, Sequential

PLUGIN = """
from docc.plugins import Target, hookimpl
from docc_target_openmp.target import Sequential

docc_api = 1

class Acme(Sequential):
    name, aliases = "acme", ()

@hookimpl
def docc_targets():
    return [Acme]
"""


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Installs PLUGIN, followed by lines that spoil it."""
    modules = []

    def install(lines="", name="acme", package=None):
        modules.append(module := f"stranger_{len(modules)}")
        (tmp_path / f"{module}.py").write_text(PLUGIN + dedent(lines))
        package = package or f"{name}-for-docc"
        (info := tmp_path / f"{package.replace('-', '_')}-2.0.dist-info").mkdir()
        (info / "METADATA").write_text(f"Name: {package}\nVersion: 2.0\n")
        (info / "entry_points.txt").write_text(f"[docc]\n{name} = {module}\n")
        monkeypatch.syspath_prepend(tmp_path)
        registry.cache_clear()

    monkeypatch.setenv("DOCC_CACHE_DIR", str(tmp_path / "cache"))
    yield install
    registry.cache_clear()
    for module in modules:
        sys.modules.pop(module, None)


@pytest.mark.parametrize(
    ("lines", "reason"),
    [
        ("docc_api = 0", "too old, being for version 0 of the plugin API"),
        ("docc_api = 2", "too new"),
        ("del docc_api", "needs `docc_api = 1`"),
        ("import acme_sdk", "ModuleNotFoundError: No module named 'acme_sdk'"),
        ("def (", "SyntaxError"),
        ("raise SystemExit('no licence')", "no licence"),
        ("docc_targets = lambda: [1]", "must give subclasses of Target"),
        ("class Acme(Target): name = 'acme'", "Acme lacks __init__, build"),
        ("Acme.name = 'a:b'", "but one is 'a:b'"),
        ("Acme.aliases = 'ac'", "a tuple of aliases"),
        ("@hookimpl(wrapper=True)\ndef docc_plans(): yield", "is a hook wrapper"),
        ("@hookimpl\ndef docc_plan(): pass", "unknown hook 'docc_plan'"),
        ("@hookimpl\ndef docc_plans(node): pass\n@hookimpl\ndef docc_after_pass(): 1 / 0", "node"),
    ],
)
def test_a_faulty_plugin_is_named_and_fails_alone(install, caplog, capsys, lines, reason):
    install(lines)
    label = "the plugin 'acme' of acme-for-docc 2.0 is left out"
    with pytest.raises(TargetError) as error:
        find_target("acme")
    assert type(find_target("openmp")) is type(default_target("cpu")) is OpenMP
    assert main(["targets"]) == 0
    for text in (str(error.value), caplog.text, capsys.readouterr().out):
        assert text.count(label) == 1 and reason in text
    assert registry().manager.hook.docc_after_pass.get_hookimpls() == []


@pytest.mark.parametrize("entry", ["aaa", "openmp"])
def test_a_stranger_cannot_take_a_built_in_name(install, caplog, entry):
    install("Acme.aliases = ('openmp', 'sequential')", entry)
    assert (type(find_target("openmp")), type(find_target("sequential"))) == (OpenMP, Sequential)
    assert find_target("acme").name == "acme"
    assert f"{entry}-for-docc" in caplog.text and "docc-target-openmp gets it" in caplog.text


def test_a_contested_name_goes_to_its_package_or_to_nobody(install):
    install(name="one")
    install(name="two")
    with pytest.raises(TargetError, match=r"'acme' is taken by the plugin 'one' .* 'two'"):
        find_target("acme")
    install("Acme.priority = -7", "three", "Docc_Target.Acme")
    assert find_target("acme").priority == -7


def test_a_target_that_cannot_start_is_listed_and_is_no_default(install, capsys):
    install("Acme.priority = 9\nAcme.__init__ = lambda self, arch: open('/absent/acme.conf')")
    assert default_target("cpu").name == "openmp"
    assert main(["targets"]) == 0
    listing = capsys.readouterr().out
    assert "acme (acme-for-docc 2.0), for cpu\n  unavailable: " in listing
    assert "FileNotFoundError" in listing
    assert "the default for cpu\n  ready: " in listing and "sequential or none (" in listing


def test_a_hook_that_fails_stops_only_its_own_targets(install, caplog):
    install("""
        @hookimpl
        def docc_plans(target):
            yield target.acme_units

        @hookimpl
        def docc_after_pass():
            raise ValueError("no log file")
    """)
    b = Builder()
    b.output(b.input("x", [2, 2]) @ b.input("y", [2, 2]))
    assert b.build("openmp")(*np.ones((2, 2, 2), np.float32))[0].tolist() == [[2, 2], [2, 2]]
    for hook in ("docc_plans", "docc_after_pass"):
        assert caplog.text.count(f"{hook} of the plugin 'acme' of acme-for-docc 2.0") == 1
    with pytest.raises(ValueError, match="no log file"):
        b.build("acme")


def test_the_listing_says_how_to_get_a_compiler(monkeypatch, capsys):
    monkeypatch.setenv("DOCC_CC", "no-such-compiler")
    assert main(["targets"]) == 0
    assert "unavailable: DOCC_CC names 'no-such-compiler'" in capsys.readouterr().out


def check(capsys, *suites):
    status = main(["check-target", "acme", *(f"--suite={suite}" for suite in suites)])
    said = capsys.readouterr().out
    return status, [line.split()[1] for line in said.splitlines() if "FAILED" in line], said


def miscompiling(*replacements):
    return f"""
        from docc.compiler.toolchain import Toolchain, Unit

        class Wrong(Toolchain):
            def _compile(self, unit, made):
                text = unit.text
                for old, new in {replacements!r}:
                    text = text.replace(old, new)
                super()._compile(Unit(text, (*unit.flags, "-O0")), made)

        def __init__(self, arch):
            Sequential.__init__(self, arch)
            self.toolchain = Wrong(self.toolchain.command)

        Acme.__init__ = __init__
    """


def test_the_kit_finds_a_fault_that_goes_unreported(install, capsys):
    install(miscompiling(("docc_divisor(", "docc_max_int64(1, ")))
    status, failed, said = check(capsys, "contract")
    assert (status, failed) == (1, ["division-by-zero"]) and "4 passed, 1 failed" in said


def test_the_kit_names_a_wrong_primitive(install, capsys):
    install(miscompiling(("docc_floor_mod_int16", "docc_trunc_mod_int16"), ("rint_", "floor_")))
    status, failed, said = check(capsys, "scalars")
    assert (status, failed) == (1, ["int16-arithmetic", "float32-arithmetic", "float64-arithmetic"])
    assert "are wrong (floor_mod)" in said and "are wrong (rint)" in said


def test_the_kit_finds_the_case_that_stops_a_suite(install, capsys):
    install("""
        @hookimpl
        def docc_plans(site):
            if site.node.operands[0].dtype.name == "int32":
                raise NotImplementedError("no integers yet")
            return []
    """)
    status, failed, said = check(capsys, "dtypes")
    assert (status, failed) == (1, ["int32-matmul"])
    assert "NotImplementedError: no integers yet" in said


def test_the_kit_stops_at_a_target_that_builds_nothing(install, capsys):
    install("Acme.build = lambda *_: 1 / 0")
    status, _, said = check(capsys)
    assert status == 1 and said.count("ZeroDivisionError") == 1 and "scalars" not in said
    assert main(["check-target", "acme", "-s", "scalar"]) == 1
    assert "there is no suite 'scalar'" in capsys.readouterr().err
