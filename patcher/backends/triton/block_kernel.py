"""Flash attention's forward pass over block lists. One program is one query tile of one query block.

The keys of a list's blocks are read as if they lay end to end. A key tile may hold keys of two blocks, so a
step needs two scalar loads from the list and no index for each key.
"""

from typing import Any

import triton
import triton.language as tl

from .kernel import fold_tile, load_part, store_part, unspecialised


@triton.jit
def _blocks_at(blocks: tl.tensor, start: tl.tensor, count: tl.tensor, KEY_BLOCK: tl.constexpr) -> Any:
    """The block that holds the list's key number `start`, and the next one. Past the list's end they are 0."""
    entry = start // KEY_BLOCK
    return tl.load(blocks + entry, entry < count, 0), tl.load(blocks + entry + 1, entry + 1 < count, 0)


@triton.jit
def _key_offsets(
    first: tl.tensor,
    second: tl.tensor,
    start: tl.tensor,
    KEY_BLOCK: tl.constexpr,
    TILE_K: tl.constexpr,
    HEAD: tl.constexpr,
) -> tl.tensor:
    """Where each key of the tile at `start` lies in its head."""
    indices = tl.arange(0, TILE_K)
    if TILE_K % KEY_BLOCK:
        indices += start % KEY_BLOCK
    if KEY_BLOCK % TILE_K:
        tokens = tl.where(indices < KEY_BLOCK, first, second - 1) * KEY_BLOCK + indices
    else:
        tokens = first * KEY_BLOCK + indices
    return tokens.to(tl.int64) * HEAD


@unspecialised
def attention(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    out: tl.tensor,
    blocks: tl.tensor,
    counts: tl.tensor,
    list_length: tl.int64,
    extra_k: tl.tensor,
    extra_v: tl.tensor,
    extra_bias: tl.tensor,
    extra_keys: tl.int32,  # None and 0 without
    query_blocks: tl.int32,
    query_block: tl.int32,
    keys: tl.int64,
    scale: tl.float32,
    KEY_BLOCK: tl.constexpr,
    HEAD: tl.constexpr,
    WIDE: tl.constexpr,
    NARROW: tl.constexpr,
    TILE_Q: tl.constexpr,
    TILE_K: tl.constexpr,
    EDGE_K: tl.constexpr,
) -> None:
    # Neighbouring programs share a head, so its keys and values stay in L2.
    tiles = (query_block + TILE_Q - 1) // TILE_Q
    row = (tl.program_id(0) // tiles).to(tl.int64)  # counts the query blocks of all heads
    head = row // query_blocks
    k += head * keys * HEAD
    v += head * keys * HEAD
    blocks += row * list_length
    count = tl.load(counts + row)
    first, second = _blocks_at(blocks, 0, count, KEY_BLOCK)

    # Places past the block's end repeat its last query, and are not stored.
    indices = tl.program_id(0) % tiles * TILE_Q + tl.arange(0, TILE_Q)
    query_offsets = (row * query_block + tl.minimum(indices, query_block - 1)) * HEAD
    q_wide = load_part(q + query_offsets, None, 0, WIDE, HEAD)
    out_wide = tl.zeros((TILE_Q, WIDE), tl.float32)
    q_narrow = 0.0
    out_narrow = 0.0
    if NARROW:
        q_narrow = load_part(q + query_offsets, None, WIDE, NARROW, HEAD)
        out_narrow = tl.zeros((TILE_Q, NARROW), tl.float32)
    peak = tl.full((TILE_Q,), -float("inf"), tl.float32)
    total = tl.zeros((TILE_Q,), tl.float32)

    listed = count * KEY_BLOCK
    whole_tiles = listed // TILE_K
    for step in range(whole_tiles):
        offsets = _key_offsets(first, second, step * TILE_K, KEY_BLOCK, TILE_K, HEAD)
        # Read a step ahead, so that the tile's loads do not wait for the list.
        first, second = _blocks_at(blocks, (step + 1) * TILE_K, count, KEY_BLOCK)
        peak, total, out_wide, out_narrow = fold_tile(
            peak,
            total,
            out_wide,
            out_narrow,
            q_wide,
            q_narrow,
            k + offsets,
            v + offsets,
            None,
            None,
            None,
            scale,
            HEAD,
            WIDE,
            NARROW,
            False,
        )

    # The rest goes in narrower tiles, whose masks and bias then fit in the registers.
    lanes = tl.arange(0, EDGE_K)
    if KEY_BLOCK % TILE_K:
        for start in tl.range(whole_tiles * TILE_K, listed, EDGE_K, num_stages=1):
            first, second = _blocks_at(blocks, start, count, KEY_BLOCK)
            edge = _key_offsets(first, second, start, KEY_BLOCK, EDGE_K, HEAD)
            real = start + lanes < listed
            peak, total, out_wide, out_narrow = fold_tile(
                peak,
                total,
                out_wide,
                out_narrow,
                q_wide,
                q_narrow,
                k + edge,
                v + edge,
                real,
                real[None, :],
                None,
                scale,
                HEAD,
                WIDE,
                NARROW,
                False,
            )

    if extra_k is not None:
        peak *= scale  # with a bias, the peak is of scaled scores
        extra_k += head * extra_keys * HEAD
        extra_v += head * extra_keys * HEAD
        extra_bias += row * extra_keys
        for start in range(0, extra_keys, EDGE_K):
            columns = start + lanes
            exists = columns < extra_keys
            terms = tl.load(extra_bias + columns, exists, 0.0)[None, :]
            edge = columns.to(tl.int64) * HEAD
            peak, total, out_wide, out_narrow = fold_tile(
                peak,
                total,
                out_wide,
                out_narrow,
                q_wide,
                q_narrow,
                extra_k + edge,
                extra_v + edge,
                exists,
                exists[None, :],
                terms,
                scale,
                HEAD,
                WIDE,
                NARROW,
                True,
            )

    share = 1.0 / tl.where(total == 0, 1.0, total)[:, None]  # a row that saw no key gives zeros
    store_part(out + query_offsets, indices < query_block, out_wide * share, 0, HEAD)
    if NARROW:
        store_part(out + query_offsets, indices < query_block, out_narrow * share, WIDE, HEAD)
