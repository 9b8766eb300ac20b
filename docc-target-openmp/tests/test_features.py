"""A library's check of the CPU, for extensions that are newer than this machine."""

import ctypes
import platform
from pathlib import Path
from types import SimpleNamespace

import pytest

import docc_target_openmp
from docc.compiler.toolchain import Toolchain, Unit
from docc_target_openmp.isa.cpu import probe

APX, AVX10, SAVES_APX = 1 << 21, 1 << 19, 1 << 19
PRETENCE = """
#include <cpuid.h>
__attribute__((visibility("default"))) unsigned told[3];
#define __get_cpuid_count(leaf, subleaf, a, b, c, d) \\
  (*(a) = *(c) = 0, *(d) = leaf == 7 && subleaf == 1 ? told[0] : 0, \\
   *(b) = leaf == 0x24 ? told[1] : 0, 1)
#define docc_saved_state() told[2]
"""


@pytest.mark.skipif(platform.machine() != "x86_64", reason="needs an x86 processor")
def test_apx_and_avx10(tmp_path):
    macros = dict.fromkeys(["__x86_64__", "__APX_F__", "__AVX10_1__", "__AVX10_2__"], "1")
    cpu = probe(SimpleNamespace(macros=lambda *_: macros), None)
    features = "".join(f'{{"{name}", {str(at)[1:-1]}}}, ' for name, at in cpu.features)
    file = Path(docc_target_openmp.__file__).with_name("include") / "docc_features.c"
    text = f'{PRETENCE}#define DOCC_FEATURES {features}\n#include "{file}"\n'
    Toolchain.find().build([Unit(text, ())], tmp_path / "check.so")
    library = ctypes.CDLL(str(tmp_path / "check.so"))
    library.docc_unsupported.restype = ctypes.c_char_p

    def lacking(extensions, version, saved):
        (ctypes.c_uint * 3).in_dll(library, "told")[:] = extensions, version, saved
        return library.docc_unsupported()

    assert lacking(APX | AVX10, 2, SAVES_APX) is None
    assert lacking(AVX10, 2, SAVES_APX) == lacking(APX | AVX10, 2, 0) == b"APX_F"
    assert lacking(APX, 2, SAVES_APX) == lacking(APX | AVX10, 1, SAVES_APX) == b"AVX10_2"
