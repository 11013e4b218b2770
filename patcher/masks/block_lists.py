"""Block-sparse attention as data: for each block of queries, the blocks of keys that it sees."""

from typing import NamedTuple

from torch import Tensor


class ExtraKeys(NamedTuple):
    """Keys outside the blocks, which every query sees with its block's bias. Sparse attention pools keys here."""

    k: Tensor  # [heads, extra keys, size], in q's dtype
    v: Tensor
    bias: Tensor  # float32 [heads, query blocks, extra keys]; -inf hides one


class BlockLists(NamedTuple):
    """The key blocks that each query block sees.

    q, k and v are [heads, tokens, size], and their tokens are whole blocks. Batch items count as more heads.
    """

    query_block: int  # tokens in a block
    key_block: int
    # int32 [heads, query blocks, the largest count or more]. Entries past a count are valid blocks that are not seen.
    blocks: Tensor
    counts: Tensor  # int32 [heads, query blocks]
    extra: ExtraKeys | None = None
