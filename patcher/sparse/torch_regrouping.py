"""The stages that order tokens, in plain torch."""

from collections.abc import Iterator
from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor

from ..backends import stages
from ..backends.stages import FEATURES, LAST_BUCKET, Order, Projection

_ELEMENTS_AT_ONCE = {"cpu": 2**19}  # within the cache; a GPU wants few, large launches


def spans(total: int, elements_each: int, device: torch.device) -> Iterator[slice]:
    step = max(1, _ELEMENTS_AT_ONCE.get(device.type, 2**22) // elements_each)
    return (slice(start, min(total, start + step)) for start in range(0, total, step))


def take_rows(tokens: Tensor, indices: Tensor) -> Tensor:
    return tokens.index_select(0, indices.flatten()).view(*indices.shape, -1)


def normalised(tokens: Tensor, projection: Projection) -> Tensor:
    return (tokens - projection.mean).mul_(projection.gain)


def _unit(matrices: Tensor) -> Tensor:
    return matrices / matrices.norm(dim=(-2, -1), keepdim=True).clamp_(min=1e-30)


class TorchRegrouping:
    regrouping_bytes: ClassVar[int] = 8 * FEATURES + 64

    def whiten(self, gram: Tensor) -> Tensor:
        """By Newton-Schulz iteration. torch.linalg fails on many users' cards."""
        identity = torch.eye(FEATURES, dtype=gram.dtype, device=gram.device)
        norm = gram.norm(dim=(1, 2), keepdim=True).clamp_(min=1e-20)
        root, inverse = gram / norm, identity.expand_as(gram)
        for _ in range(stages.WHITENING_STEPS):
            step = torch.baddbmm(identity, inverse, root, beta=1.5, alpha=-0.5)
            root, inverse = root @ step, step @ inverse
        return inverse * norm.rsqrt_()

    def project(self, tokens: Tensor, projection: Projection) -> tuple[Tensor, Tensor]:
        count, length, size = tokens.shape
        features = projection.mean.new_empty(count, length, FEATURES)
        distances = projection.mean.new_empty(count, length)
        for span in spans(length, count * max(size, stages.LANDMARKS), tokens.device):
            points = normalised(tokens[:, span], projection)
            features[:, span] = points @ projection.matrix
            nearest = torch.baddbmm(projection.offsets[:, None], points, projection.landmarks.mT, alpha=-2).amin(2)
            distances[:, span] = nearest.add_(points.norm(dim=2).square_())
        buckets = distances.clamp_(min=1e-9).log2_().mul_(stages.DOUBLING).add_(128).nan_to_num_(LAST_BUCKET)
        return features, buckets.clamp_(0, LAST_BUCKET - 1).to(torch.uint8)

    def split_off_outliers(self, buckets: Tensor, block: int) -> Order:
        rising, tokens = buckets.short().sort(stable=True)
        median = rising[:, (buckets.shape[1] - 1) // 2, None].clamp(stages.LEAST_MEDIAN, LAST_BUCKET - 1 - stages.FAR)
        inliers = (buckets <= median + stages.FAR).sum(1, keepdim=True, dtype=torch.int32) // block * block
        return Order(tokens.int(), inliers, block)

    def split_in_two(self, features: Tensor, order: Order, size: int) -> Order:
        (count, length, _), device = features.shape, features.device
        indices = torch.arange(length + -length % size, device=device)
        tokens = F.pad(order.tokens, (0, -length % size))
        starts, steps = indices[::size], torch.arange(stages.DIRECTION_TOKENS, device=device)
        for some in spans(count, len(indices) * FEATURES // 2, device):
            heads = torch.arange(some.stop - some.start, device=device)[:, None]
            points = take_rows(features[some].flatten(0, 1), tokens[some] + heads * length)
            sampled = starts[:, None] + steps * (order.inliers[some] - starts).clamp_(1, size)[..., None] // len(steps)
            sample = take_rows(points.flatten(0, 1), sampled + heads[..., None] * len(indices)).flatten(0, 1)
            mean = sample.mean(1, keepdim=True)
            power = _unit(sample.sub_(mean).mT @ sample)
            power = power @ power
            power = power @ power
            direction = _unit(power.sum(1, keepdim=True) @ power)
            # 64 buckets for each standard deviation.
            direction *= 64 * len(steps) ** 0.5 / (direction @ sample.mT).norm(dim=2, keepdim=True).clamp_(min=1e-20)
            along = torch.baddbmm(128 - direction @ mean.mT, direction, points.view(-1, size, FEATURES).mT)
            buckets = along.nan_to_num_().clamp_(0, LAST_BUCKET - 1).int().view(len(heads), -1)
            buckets.masked_fill_(indices >= order.inliers[some], LAST_BUCKET)
            # One sort for all sets, since only a long row of integers gets a CPU's radix sort.
            sets = torch.arange(buckets.numel() // size, dtype=torch.int32, device=device)[:, None] * (LAST_BUCKET + 1)
            rising = buckets.view(-1, size).add_(sets).flatten().argsort(stable=True)
            tokens[some] = tokens[some].flatten().index_select(0, rising).view(len(heads), -1)
        return order._replace(tokens=tokens[:, :length])
