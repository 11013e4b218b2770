"""The log-sum-exp of each query's scores, which ring attention needs in order to merge partial results.

Few kernels give it, so it takes a pass of its own over the scores, a block of queries at a time.
"""

from itertools import pairwise

import torch
from torch import Tensor

_SCORES_AT_ONCE = 2**24


@torch.no_grad()
def dense_log_sum_exp(
    q: Tensor, k: Tensor, scale: float | None, causal: bool, window: tuple[int, int], softcap: float
) -> Tensor:
    """Returns float32 [batch, heads, queries] for [batch, tokens, heads, size]. No visible key gives +inf."""
    batch, queries, heads, size = q.shape
    keys, group = k.shape[1], heads // k.shape[2]
    left, right = window[0], 0 if causal else window[1]
    sums = q.new_full((batch, heads, queries), -torch.inf, dtype=torch.float32)
    step, columns = max(_SCORES_AT_ONCE // max(batch * keys, 1), 1), torch.arange(keys, device=q.device)
    with torch.autocast(q.device.type, enabled=False):
        for head in range(heads if keys else 0):
            scaled = k[:, :, head // group].float().mT * (size**-0.5 if scale is None else scale)
            for start in range(0, queries, step):
                scores = q[:, start : start + step, head].float() @ scaled
                if softcap:
                    scores.div_(softcap).tanh_().mul_(softcap)
                own = torch.arange(scores.shape[1], device=q.device)[:, None] + (start + keys - queries)
                if left >= 0:
                    scores.masked_fill_(columns < own - left, -torch.inf)
                if right >= 0:
                    scores.masked_fill_(columns > own + right, -torch.inf)
                sums[:, head, start : start + step] = scores.logsumexp(2)
    return sums.masked_fill_(sums == -torch.inf, torch.inf)  # as flash-attn marks them


def packed_log_sum_exp(
    q: Tensor,
    k: Tensor,
    cu_q: Tensor,
    cu_k: Tensor,
    scale: float | None,
    causal: bool,
    window: tuple[int, int],
    softcap: float,
) -> Tensor:
    """Returns float32 [heads, tokens] for packed [tokens, heads, size]."""
    sums = q.new_empty((q.shape[1], len(q)), dtype=torch.float32)
    ranges_q, ranges_k = ([slice(*ends) for ends in pairwise(torch.as_tensor(cu).tolist())] for cu in (cu_q, cu_k))
    for queries, keys in zip(ranges_q, ranges_k, strict=True):
        sums[:, queries] = dense_log_sum_exp(
            q[None, queries], k[None, keys], scale, causal, window=window, softcap=softcap
        )[0]
    return sums
