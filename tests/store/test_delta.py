"""A value keeps every whole block that it shares with an earlier one, and no other."""

import random

import pytest

from rollfit.store.delta import Prefixes

VALUE = random.Random(0).randbytes(100_000)


@pytest.mark.parametrize("change_at", [0, 511, 512, 16_383, 16_384, 40_000, 99_999])
def test_a_long_value_is_kept_up_to_its_first_change(change_at):
    prefixes = Prefixes()
    for seq, value in enumerate([VALUE[:60_000], VALUE]):
        prefixes.remember("r", seq, prefixes.match("r", value))
    changed = bytearray(VALUE + b"more")
    changed[change_at] ^= 1
    assert prefixes.match("r", bytes(changed)).keep == change_at // 512 * 512
