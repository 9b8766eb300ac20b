"""The Python side of `include/docc_abi.h`: its structures, and finding a library for a device."""

from __future__ import annotations

import ctypes
import os
import struct
from collections.abc import Mapping
from ctypes import CFUNCTYPE, POINTER, c_char_p, c_int, c_int32, c_int64, c_void_p
from typing import Any, NamedTuple

from docc import errors
from docc.errors import FormatError, TargetError
from docc.runtime.loader import load_library
from docc.runtime.manifest import Bundle, crc_of

ABI_VERSION = 1
MAX_RANK = 16
ERROR_BYTES = 1024

DTYPES = (
    *("float32", "float64", "float16", "bfloat16"),
    *("int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64", "bool"),
)
"""In the order of `docc_dtype`."""

_ERRORS = (
    errors.InputError,
    errors.FormatError,
    errors.TargetError,
    errors.OutOfMemoryError,
    errors.OutOfRangeError,
    errors.DivisionByZeroError,
)
"""In the order of `docc_status`, after DOCC_OK."""


class Tensor(ctypes.Structure):
    _fields_ = (
        ("data", c_void_p),
        ("dtype", c_int32),
        ("rank", c_int32),
        ("shape", c_int64 * MAX_RANK),
        ("device", c_char_p),
        ("release", CFUNCTYPE(None, c_void_p)),
        ("owner", c_void_p),
    )


def _fallible(*arguments: Any) -> Any:
    return CFUNCTYPE(c_int, *arguments, c_char_p)


class Api(ctypes.Structure):
    """ctypes releases the GIL around each of these functions."""

    _fields_ = (
        ("abi_version", c_int64),
        ("model_id", POINTER(c_char_p)),  # The first field of `docc_interface`.
        ("unsupported", CFUNCTYPE(c_char_p)),
        ("dlpack_type", CFUNCTYPE(c_int32)),
        ("create", _fallible(c_char_p, POINTER(c_void_p))),
        ("destroy", CFUNCTYPE(None, c_void_p)),
        ("device", CFUNCTYPE(c_char_p, c_void_p)),
        ("threads", CFUNCTYPE(c_int64, c_void_p, c_int64)),
        ("load_file", _fallible(c_void_p, c_char_p)),
        ("load_memory", _fallible(c_void_p, c_void_p, c_int64)),
        ("set_params", _fallible(c_void_p, POINTER(c_char_p), POINTER(Tensor), c_int64)),
        ("get_params", _fallible(c_void_p, POINTER(Tensor))),
        ("check_input", _fallible(c_int64, POINTER(Tensor))),
        ("forward", _fallible(c_void_p, POINTER(Tensor), c_int64, POINTER(Tensor), c_int64)),
        ("time", _fallible(c_void_p, POINTER(Tensor), c_int64, c_int64, POINTER(ctypes.c_double))),
        ("copy", _fallible(POINTER(Tensor), c_char_p, POINTER(Tensor))),
    )


class Request(ctypes.Structure):
    _fields_ = (
        ("entry", c_int64),
        ("by_name", c_int64),
        ("inputs", POINTER(Tensor)),
        ("input_count", c_int64),
        ("outputs", POINTER(Tensor)),
        ("output_count", c_int64),
    )


class Sampling(ctypes.Structure):
    _fields_ = (
        ("max_new_tokens", c_int64),
        ("temperature", ctypes.c_double),
        ("top_k", c_int64),
        ("top_p", ctypes.c_double),
        ("seed", ctypes.c_uint64),
        ("stop_tokens", POINTER(c_int64)),
        ("stop_count", c_int64),
    )


class SessionApi(ctypes.Structure):
    _fields_ = (
        ("abi_version", c_int64),
        ("entry", c_void_p),
        ("open", _fallible(c_void_p, c_int32, POINTER(c_void_p))),
        ("reset", _fallible(c_void_p)),
        ("call", _fallible(c_void_p, POINTER(Request))),
        ("call_into", CFUNCTYPE(c_int, c_void_p, c_char_p, c_char_p)),
        ("get_state", _fallible(c_void_p, c_int64, POINTER(Tensor))),
        ("set_state", _fallible(c_void_p, c_int64, POINTER(Tensor))),
        (
            "start_generation",
            _fallible(c_void_p, c_int32, c_void_p, c_int64, POINTER(Sampling), POINTER(c_void_p)),
        ),
        ("next_token", _fallible(c_void_p, POINTER(c_int64))),
        ("end_generation", CFUNCTYPE(None, c_void_p)),
        ("seed", _fallible(c_void_p, ctypes.c_uint64)),
    )


class Tables(NamedTuple):
    api: Api
    sessions: SessionApi | None
    """A library of docc 0.1 has none. Its model has one entry, and no state."""


def error_of(status: int, text: bytes) -> Exception:
    return _ERRORS[status - 1](text.decode(errors="replace"))


def call(function: Any, *arguments: object) -> None:
    """Call a function of either table that gives a status."""
    text = ctypes.create_string_buffer(ERROR_BYTES)
    if status := function(*arguments, text):
        raise error_of(status, text.value)


def c_text(text: str | os.PathLike[str]) -> bytes:
    encoded = os.fsencode(text)
    if b"\0" in encoded:
        raise errors.InputError(f"{text!r} holds a null character")
    return encoded


def find_tables(bundle: Bundle, device: str, only: str | None = None) -> Tables:
    """Of the first library for `device` that this machine can run, or of the one called `only`."""
    libraries = bundle.manifest["libraries"]
    refusals = []
    for library in libraries:
        if library["device"] == device.partition(":")[0] and only in (None, library["file"]):
            try:
                return _open(bundle, library)
            except TargetError as error:
                refusals.append(error)
    if refusals:
        raise refusals[-1]
    others = ", ".join(f'{library["file"]} for "{library["device"]}"' for library in libraries)
    raise TargetError(
        f'{only or bundle.label} was not exported for "{device}": the folder has {others}. '
        f'Choose one of those devices, or export again with a target for "{device}".'
    )


def _open(bundle: Bundle, listed: Mapping[str, str]) -> Tables:
    label, content = f"{bundle.label}/{listed['file']}", bundle.library(listed["file"])
    _require_whole(label, content, listed.get("crc32"))
    library = load_library(content, label)
    exported = hasattr(library, "docc_exported")
    version = c_int64.in_dll(library, "docc_exported").value if exported else 0
    if version != ABI_VERSION:
        raise FormatError(f"{label} has ABI version {version}, but expected {ABI_VERSION}")
    api = Api.in_dll(library, "docc_exported")
    found, expected = api.model_id[0].decode(), bundle.manifest["model_id"]
    if found != expected:
        raise FormatError(f"{label} belongs to model {found}, but expected {expected}")
    if missing := api.unsupported():
        raise TargetError(
            f"{label} needs {missing.decode()}, which this machine lacks. Export for its hardware."
        )
    name = "docc_exported_sessions"
    return Tables(api, SessionApi.in_dll(library, name) if hasattr(library, name) else None)


def _require_whole(label: str, content: bytes, crc: str | None) -> None:
    """dlopen crashes on a damaged file. An export of docc 0.1 has no `crc`."""
    if len(content) < 64 or not content.startswith(b"\x7fELF"):
        raise FormatError(f"{label} is truncated or no library")
    # An ELF header says where the table at the end lies.
    table, entry, entries = struct.unpack_from("<Q10xHH", content, 40)
    if (needed := table + entry * entries) > len(content):
        raise FormatError(f"{label} is truncated: expected {needed} bytes, found {len(content)}")
    if crc not in (None, crc_of(content)):
        raise FormatError(
            f"{label} is damaged or from another export: its checksum is not the manifest's. "
            "Copy it again."
        )
