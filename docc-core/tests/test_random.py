"""The generator is Philox4x32-10."""

import pytest

from docc.ops.random import philox
from docc.sdfg.dtypes import uint32
from docc.sdfg.interpreter import value_of
from docc.sdfg.scalar import const

ONES = 0xFFFFFFFF


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        ([0] * 6, [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]),
        ([ONES] * 6, [0x408F276D, 0x41C83B0E, 0xA20BC7C6, 0x6D5451FD]),
        (
            [0x243F6A88, 0x85A308D3, 0x13198A2E, 0x03707344, 0xA4093822, 0x299F31D0],
            [0xD16CFE09, 0x94FDCCEB, 0x5001E420, 0x24126EA1],
        ),
    ],
)
def test_the_published_answers(words, expected):
    given = [const(word, uint32) for word in words]
    assert [value_of(x, {}) for x in philox(given[:4], given[4:])] == expected
