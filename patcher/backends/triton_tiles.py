"""Tile sizes for the Triton kernel, by card and head size. Chosen from registers and shared memory, not timed."""

from typing import NamedTuple


class Tiles(NamedTuple):
    queries: int
    keys: int
    warps: int
    stages: int


# Shared memory that one program may ask for, in bytes.
SHARED_MEMORY = {80: 163 * 1024, 86: 99 * 1024, 89: 99 * 1024, 90: 227 * 1024, 120: 99 * 1024}

# The widest head of a class -> its tiles without and with a full bias, which takes shared memory too.
_SMALL_CARDS = {
    64: (Tiles(128, 64, 4, 3), Tiles(64, 64, 4, 2)),
    128: (Tiles(128, 64, 8, 2), Tiles(64, 32, 4, 3)),
    256: (Tiles(64, 32, 8, 2), Tiles(32, 32, 4, 2)),
}
_A100 = {
    64: (Tiles(128, 64, 4, 3), Tiles(64, 64, 4, 3)),
    128: (Tiles(128, 64, 8, 3), Tiles(128, 32, 8, 3)),
    256: (Tiles(64, 32, 8, 2), Tiles(32, 32, 4, 2)),
}
_HOPPER = {
    64: (Tiles(128, 64, 8, 3), Tiles(64, 64, 4, 3)),
    128: (Tiles(128, 64, 8, 3), Tiles(128, 64, 8, 3)),
    256: (Tiles(128, 32, 8, 3), Tiles(128, 32, 8, 2)),
}
_CARDS = {80: _A100, 90: _HOPPER}


def pieces(head_size: int) -> tuple[int, int]:
    """Two powers of two that cover a head, as 32 + 16 covers 40. The second is 0 where one does as well."""
    whole = max(16, 1 << (head_size - 1).bit_length())
    rest = max(16, 1 << (head_size - whole // 2 - 1).bit_length())
    return (whole // 2, rest) if whole // 2 + rest < whole else (whole, 0)


def classes(sm: int) -> dict[int, tuple[Tiles, Tiles]]:
    """A card that is not listed gets the tiles that need the least shared memory."""
    return _CARDS.get(sm, _SMALL_CARDS)


def choose(sm: int, head_size: int, full_bias: bool) -> Tiles:
    width = sum(pieces(head_size))
    return next(pair for widest, pair in classes(sm).items() if width <= widest)[full_bias]
