"""Tile sizes for the Triton kernel, by card and head size. Chosen from the compiled code, and not timed."""

from typing import Any, NamedTuple

from ...device import Device

SMALLEST_TILE = 16  # that tensor cores multiply


class Tiles(NamedTuple):
    queries: int
    keys: int
    warps: int
    stages: int


# The widest head of a class -> its tiles without and with a full bias, which takes shared memory too.
# With mma, fewer queries than a part is wide send the weights through shared memory, and two stages leave
# one buffer, so that no load overlaps. With wgmma, 8 warps on a head of 40 make ptxas serialise the products.
_SMALL_CARDS = {
    64: (Tiles(128, 64, 4, 3), Tiles(64, 64, 4, 3)),
    128: (Tiles(128, 64, 8, 3), Tiles(128, 32, 8, 3)),
    192: (Tiles(128, 32, 8, 3), Tiles(128, 16, 8, 3)),
    256: (Tiles(128, 16, 8, 3), Tiles(64, 16, 4, 3)),
}
_A100 = {
    64: (Tiles(128, 64, 4, 3), Tiles(64, 64, 4, 3)),
    128: (Tiles(128, 64, 8, 3), Tiles(128, 32, 8, 3)),
    256: (Tiles(128, 32, 8, 3), Tiles(128, 32, 8, 3)),
}
_HOPPER = {
    64: (Tiles(128, 64, 4, 3), Tiles(64, 64, 4, 3)),
    128: (Tiles(128, 64, 8, 3), Tiles(128, 64, 8, 3)),
    256: (Tiles(128, 32, 8, 3), Tiles(128, 32, 8, 3)),
}
_CARDS = {80: _A100, 90: _HOPPER}


def head_parts(head_size: int) -> tuple[int, int]:
    """Two powers of two that cover a head, as 32 + 16 covers 40. The second is 0 where one does as well.

    No part is wider than 128, the most queries in a tile.
    """
    whole = max(16, 1 << (head_size - 1).bit_length())
    rest = max(16, 1 << (head_size - whole // 2 - 1).bit_length())
    return (whole // 2, rest) if rest < whole // 2 or whole > 128 else (whole, 0)


def classes(sm: int) -> dict[int, tuple[Tiles, Tiles]]:
    """A card's table of tiles. One that is not listed gets those that need the least shared memory."""
    return _CARDS.get(sm, _SMALL_CARDS)


def choose(sm: int, head_size: int, full_bias: bool) -> Tiles:
    width = sum(head_parts(head_size))
    return next(pair for widest, pair in classes(sm).items() if width <= widest)[full_bias]


def for_blocks(sm: int, head_size: int, query_block: int, key_block: int) -> Tiles:
    """The dense tiles, cut down until a query tile fits one block and a key tile touches at most two."""
    if key_block < SMALLEST_TILE:
        raise ValueError(f"A key block of {key_block} tokens is too small. Use {SMALLEST_TILE} or more.")
    tiles = choose(sm, head_size, full_bias=False)
    queries = min(tiles.queries, max(SMALLEST_TILE, 1 << (query_block - 1).bit_length()))
    keys = 2 * key_block if key_block.bit_count() == 1 else 1 << (key_block.bit_length() - 1)
    if sum(head_parts(head_size)) > 128 and classes(sm) is not _HOPPER:
        keys = SMALLEST_TILE  # more would spill registers
    return Tiles(queries, min(tiles.keys, keys), tiles.warps if queries == tiles.queries else 4, tiles.stages)


def for_sparse(card: Device) -> Tiles:
    """For packed keys, whose tile is always two blocks."""
    return Tiles(64 if card.arch else 128, 64, 8, 3)


def launch_options(card: Device, options: dict[str, Any]) -> dict[str, Any]:
    """Without a limit of its own, ptxas spills a few registers to fit one more program. AMD's cards have fewer."""
    return {"num_warps": 8, **options, "num_stages": 1} if card.arch else {**options, "maxnreg": 255}


def has_fast_int8(card: Device) -> bool:
    """RDNA3 multiplies int8 no faster than half precision."""
    return not card.arch.startswith("gfx11")
