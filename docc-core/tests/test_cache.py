"""The cache under races, kills, damage, strangers and a full disk. Entries here are plain text."""

import errno
import os
import signal
import stat
import subprocess
import sys
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from docc.cli import main
from docc.compiler.cache import cache_folder, cached, lookup, usage
from docc.errors import CacheError, DoccPerformanceWarning, OptionError

KEYS = [f"{n:032x}" for n in range(40)]
KEY = KEYS[0]
FILES = {"a": b"first", "b": b"second"}


@pytest.fixture(autouse=True)
def base(tmp_path, monkeypatch):
    monkeypatch.setenv("DOCC_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


def fill(folder):
    for name, content in FILES.items():
        (folder / name).write_bytes(content)


def large(folder):
    (folder / "a").write_bytes(bytes(100_000))


def python(script, *arguments):
    prelude = "import os, sys\nfrom docc.compiler.cache import *\n"
    command = [sys.executable, "-c", prelude + script, *arguments]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)


def test_an_entry_is_built_once_and_leaves_nothing_else():
    assert [cached(KEY, fill), cached(KEY, pytest.fail)] == [(FILES, False), (FILES, True)]
    assert os.listdir(cache_folder()) == [KEY]


@pytest.mark.parametrize("error", [KeyboardInterrupt, ValueError])
def test_a_build_that_stops_leaves_nothing(error):
    def stop(folder):
        fill(folder)
        raise error

    with pytest.raises(error):
        cached(KEY, stop)
    assert not os.listdir(cache_folder())


RACE = """
def fill(folder):
    print(key, flush=True)
    (folder / "a").write_text(key * 999)

print(flush=True), input()
for key in sys.argv[2:]:
    assert cached(key, fill)[0] == {"a": key.encode() * 999}
    if sys.argv[1] == "clear":
        trim(0)
"""


@pytest.mark.parametrize("mode", ["keep", "clear"])
def test_racing_processes(mode, monkeypatch):
    monkeypatch.setenv("PYTHONWARNINGS", "error::UserWarning")
    racers = [python(RACE, mode, *KEYS) for _ in range(3)]
    for racer in racers:
        racer.stdout.readline()
    with ThreadPoolExecutor(len(racers)) as pool:
        built = "".join(pool.map(lambda racer: racer.communicate("\n")[0], racers)).split()
    assert [racer.returncode for racer in racers] == [0, 0, 0]
    assert sorted(built if mode == "keep" else set(built)) == KEYS


def test_a_killed_build_is_swept_up_but_a_running_one_is_not():
    script = "cached(sys.argv[1], lambda d: ((d / 'a').touch(), print(flush=True), input()))"
    killed, running = python(script, KEYS[1]), python(script, KEYS[2])
    killed.stdout.readline(), running.stdout.readline()
    killed.kill(), killed.communicate()
    assert len(os.listdir(cache_folder())) == 4 and lookup(KEYS[1]) is None

    cached(KEY, fill)
    assert not list(cache_folder().glob(f"{KEYS[1]}*"))
    running.communicate("\n")
    assert sorted(os.listdir(cache_folder())) == [KEY, KEYS[2]]
    assert cached(KEYS[1], fill) == (FILES, False)


def test_a_child_forked_during_a_build_gets_the_entry():
    building, forked = threading.Event(), threading.Event()
    with ThreadPoolExecutor(1) as pool:
        pool.submit(cached, KEY, lambda folder: (building.set(), forked.wait(), fill(folder)))
        building.wait()
        if not (child := os.fork()):
            try:
                signal.alarm(600)
                os._exit(cached(KEY, pytest.fail) != (FILES, True))
            finally:
                os._exit(1)
        forked.set()
    assert os.waitpid(child, 0)[1] == 0


DAMAGES = {
    "emptied": lambda file: file.write_bytes(b""),
    "cut": lambda file: file.write_bytes(file.read_bytes()[:-1]),
    "without its first line": lambda file: file.write_bytes(file.read_bytes().partition(b"\n")[2]),
    "altered": lambda file: file.write_bytes(b"\xff" + file.read_bytes()[1:]),
    "extended": lambda file: file.write_bytes(file.read_bytes() + b"\n"),
    "missing": Path.unlink,
    "a folder": lambda file: (file.unlink(), file.mkdir()),
    "a pipe": lambda file: (file.unlink(), os.mkfifo(file)),
    "a link": lambda file: file.symlink_to(file.rename(file.with_name("moved"))),
    "open to others": lambda file: file.chmod(0o666),
}


@pytest.mark.parametrize("name", ["a", "checksum"])
@pytest.mark.parametrize("damage", DAMAGES)
def test_a_damaged_entry_is_built_again(damage, name):
    cached(KEY, fill)
    DAMAGES[damage](cache_folder() / KEY / name)
    assert [cached(KEY, fill), cached(KEY, fill)] == [(FILES, False), (FILES, True)]


def test_an_entry_under_another_key_is_not_believed():
    cached(KEYS[1], large)
    (cache_folder() / KEYS[1]).rename(cache_folder() / KEY)
    (cache_folder() / KEYS[2]).touch()
    assert cached(KEY, fill) == cached(KEYS[2], fill) == (FILES, False)


def mode_of(path):
    return stat.S_IMODE(path.stat().st_mode)


def test_the_cache_is_private_whatever_the_umask(base):
    before = os.umask(0)
    try:
        cached(KEY, fill)
    finally:
        os.umask(before)
    assert {mode_of(path) for path in (base, *base.rglob("*"))} == {0o700, 0o600}


def test_an_open_folder_is_closed_and_a_shared_one_left_as_it_is(base):
    cached(KEY, fill)
    base.chmod(0o1777), cache_folder().chmod(0o777)
    assert lookup(KEY) == FILES
    assert (mode_of(base), mode_of(cache_folder())) == (0o1777, 0o700)


def test_a_strangers_folder_is_neither_read_nor_written(base, monkeypatch, capsys):
    cached(KEY, large)
    folder, me = cache_folder(), os.geteuid() + 1
    monkeypatch.setattr(os, "geteuid", lambda: me)
    folder.rename(cache_folder())
    with pytest.warns(DoccPerformanceWarning, match="not a folder that this user owns"):
        assert cached(KEY, fill) == (FILES, False)
    assert main(["cache", "clear"]) == 1 and "this user owns" in capsys.readouterr().err
    assert (cache_folder() / KEY / "a").stat().st_size == 100_000


@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EROFS, errno.EDQUOT])
def test_a_full_or_read_only_disk_gives_a_temporary_build(code, base, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))

    def fill_unless_in(full):
        def attempt(folder):
            fill(folder)
            if folder.is_relative_to(full):
                raise OSError(code, os.strerror(code))

        return attempt

    with pytest.warns(DoccPerformanceWarning, match=f"{os.strerror(code)}.*DOCC_CACHE_DIR"):
        assert cached(KEY, fill_unless_in(base)) == (FILES, False)
    with pytest.raises(CacheError, match=f"{os.strerror(code)}.*temporary.*DOCC_CACHE_DIR"):
        cached(KEY, fill_unless_in(tmp_path))
    assert os.listdir(tmp_path) == ["cache"] and not os.listdir(cache_folder())


def test_a_file_in_the_caches_place_is_left_alone(base):
    base.write_text("mine")
    with pytest.warns(DoccPerformanceWarning, match=base.name):
        assert cached(KEY, fill) == (FILES, False)
    assert base.read_text() == "mine"


def test_the_entries_used_least_recently_make_room(monkeypatch):
    monkeypatch.setenv("DOCC_CACHE_MB", "1")
    for age, key in enumerate(KEYS):
        cached(key, large)
        os.utime(cache_folder() / key, (age, age))
        assert lookup(KEY) and sum(entry.bytes for entry in usage()) <= 10**6
    *recent, favourite = [entry.key for entry in usage()]
    assert len(recent) > 4 and (recent, favourite) == (KEYS[-len(recent) :], KEY)


def test_a_limit_of_zero_keeps_nothing(monkeypatch):
    monkeypatch.setenv("DOCC_CACHE_MB", "0")
    assert cached(KEY, fill) == (FILES, False) and not usage()


@pytest.mark.parametrize("text", ["-1", "2G", "9" * 5000])
def test_a_bad_limit_is_named(text, monkeypatch):
    monkeypatch.setenv("DOCC_CACHE_MB", text)
    with pytest.raises(OptionError, match="DOCC_CACHE_MB must be a whole number"):
        cached(KEY, fill)


def test_the_command_shows_and_clears(base, capsys):
    assert main(["cache"]) == main(["cache", "clear"]) == 0
    assert "entries: 0" in capsys.readouterr().out and not base.exists()

    cached(KEY, large), cached(f"traced-{KEY}-0", large)
    for stranger in ("notes.txt", "my.lock"):
        (cache_folder() / stranger).touch()
    assert main(["cache", "show"]) == main(["cache", "clear"]) == 0
    assert capsys.readouterr().out.splitlines() == [
        f"folder:  {cache_folder()}",
        "entries: 2",
        "size:    0.2 MB of at most 1000.0 MB (DOCC_CACHE_MB)",
        f"freed 0.2 MB in {cache_folder()}",
    ]
    assert sorted(os.listdir(cache_folder())) == ["my.lock", "notes.txt"]
