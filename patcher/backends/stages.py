"""The stages of sparse attention, which torch and the Triton kernels both implement, and the data between them."""

import math
from typing import Any, ClassVar, NamedTuple, Protocol

from torch import Tensor

# Regrouping.
KEY_BLOCK = 32  # blocks of 64 have a third more error
FEATURES = 32
FEATURE_STEP = 1 / 8  # the kernels keep features in int8, since each halving reads them all
LANDMARKS = 64
DIRECTION_TOKENS = 64  # of each set, from which its leading direction is found
WHITENING_STEPS = 16  # enough for a condition number of some ten thousand

# Tokens are sorted by a byte. For a squared distance it is DOUBLING * log2(distance) + 128.
DOUBLING, LAST_BUCKET = 8, 255  # the last one is for tokens that must be outliers
LEAST_MEDIAN = 48  # a distance of 0.001, below which all is rounding
FAR = 4 * DOUBLING  # an outlier's bucket, over the median's

# Scoring blocks.
SCORING_QUERIES = 32  # of each query block
SPREAD_POWER = 0.75  # a pooled block's error grows with this power of its keys' variance, and of its queries'
_MOST_BLOCK_PAIRS = 2**22  # of a head, whose scores have to fit the workspace

# Correcting. A row's error is taken relative to its level: its output's norm, with a little of its block's.
BLOCK_LEVEL = 0.1  # that share, of the squares
ROW_BUDGETS = 1.1  # allowed for the mean over the rows, in which quiet ones count as much as loud ones
FEATURE_LIMIT = 4.0  # so that a query unlike all sampled ones gets no wild correction
RIDGE, LEAST_VARIANCE = 2.0, 3e-4  # as a number of sampled rows; and the least that a regressor is taken to vary
SAMPLED_ROWS = 256
NORM_MARGIN = 1.05  # of an output over the largest value, for rounding

# Redoing rows exactly. Those above a cutoff in sampling weight can be; a typical row's weight is 30.
LOWEST_CUTOFF, CUTOFFS, CUTOFFS_IN_A_DOUBLING = 36.0, 32, 4.0
# So is a stretch of positions whose own estimate is above SHORT_BUDGETS budgets, or around which the NEARBY_ROWS
# sampled rows on each side are above LONG_BUDGETS. Lower limits would redo much of any picture, by chance alone.
STRETCH, NEARBY_ROWS, SHORT_BUDGETS, LONG_BUDGETS = 64, 16, 1.5, 1.35


def query_block(queries: int, keys: int, least: int = 0) -> int:
    """Larger blocks run faster and err more. In a long sequence they are still close together."""
    block = max(least, 256 if queries >= 16384 else 128)
    while queries // block * (keys // KEY_BLOCK) > _MOST_BLOCK_PAIRS:
        block *= 2
    return block


class Heads(NamedTuple):
    """Some heads of one batch item, each as [heads, tokens, size]. Scores are `scale * q @ k.mT`."""

    q: Tensor
    k: Tensor
    v: Tensor
    out: Tensor
    scale: float


class Projection(NamedTuple):
    """A token is normalised to `(token - mean) * gain`. All are contiguous float32, with the heads first."""

    mean: Tensor  # [heads, 1, size]
    gain: Tensor  # [heads, 1, 1]
    matrix: Tensor  # [heads, size, FEATURES]: turns a normalised token into its features
    landmarks: Tensor  # [heads, LANDMARKS, size]: a sample of the normalised tokens
    offsets: Tensor  # [heads, LANDMARKS]: each one's squared norm, plus some of its distance from the others


class Order(NamedTuple):
    """Each head's tokens, so that every block holds similar ones."""

    tokens: Tensor  # int32 [heads, tokens]
    inliers: Tensor  # int32 [heads, 1]: how many are regrouped, in whole blocks. The others are outliers, and dense.
    block: int


class Regrouping(NamedTuple):
    of_q: Order
    of_k: Order
    projection: Projection  # of the queries


class Blocks(NamedTuple):
    """Some heads in their new order, with each key block pooled and scored."""

    of_q: Order
    of_k: Order
    # [heads, query blocks, whole key blocks]: the logarithm of about the relative error that pooling the block adds.
    # A block is exact if that is above its head's threshold, or if its queries or keys are outliers.
    importance: Tensor
    distances: Tensor  # [heads, queries], in their new order: squared, from the block's mean. An outlier's is 0.
    norm_limit: Tensor  # [heads, 1]: no row of a right output has a larger norm
    packed: Any  # for the same implementation's `probe` and `attend`


class RowStats(NamedTuple):
    """What attending showed of each query. Each is float32 [heads, queries], with zeros up to whole stretches."""

    pooled: Tensor  # about the share of its weight that went to pooled keys
    risks: Tensor  # grows with the relative error to expect
    levels: Tensor


class Sample(NamedTuple):
    """A few rows of each head, computed exactly."""

    rows: Tensor  # int64 [heads, rows]
    stands_for: Tensor  # [heads, rows]: one over the row's chance of being drawn
    exact: Tensor  # float32 [heads, rows, size]
    highest_cutoff: float = math.inf  # a row with more sampling weight is redone, whatever the sample shows


class Fit(NamedTuple):
    """The correction that a sample teaches, and the error that it leaves. Errors are relative."""

    weights: Tensor  # [heads, FEATURES, size]
    # [heads, rows]: the squared error of the other rows that a sampled one stands for, after a fit without that row
    errors: Tensor
    # [heads, 3]: the error; the error once the rows above the cutoff are redone; and that cutoff in risk. It is the
    # highest that keeps the budget, up to the sample's limit. Errors include one standard error.
    estimate: Tensor


class Correction(NamedTuple):
    """All that `Stages.correct` needs to know of a result."""

    projection: Projection
    stats: RowStats  # with the sampling weights as the risks
    sample: Sample
    fit: Fit
    norm_limit: Tensor


class Stages(Protocol):
    regrouping_bytes: ClassVar[int]  # the workspace that ordering takes for each token

    def query_block(self, queries: int, keys: int) -> int:
        """The number of queries in a block."""

    def head_bytes(self, heads: Heads) -> int:
        """The workspace that one head takes from `score_blocks` on."""

    def whiten(self, gram: Tensor) -> Tensor:
        """The inverse square roots of positive definite matrices of [heads, FEATURES, FEATURES]."""

    def project(self, tokens: Tensor, projection: Projection) -> tuple[Tensor, Tensor]:
        """Each token's features, and the bucket of its distance from the nearest landmark."""

    def split_off_outliers(self, buckets: Tensor, block: int) -> Order:
        """Puts the outliers last, with the next furthest tokens to fill their blocks."""

    def split_in_two(self, features: Tensor, order: Order, size: int) -> Order:
        """Cuts each set of `size` inliers after half that many, along its tokens' leading direction."""

    def centre(self, heads: Heads, of_q: Order) -> tuple[Tensor, Tensor]:
        """Each query block's mean, times the scale, and `Blocks.distances`."""

    def score_blocks(self, heads: Heads, of_q: Order, of_k: Order, rounding: float) -> Blocks:
        """`rounding` is the largest error that int8 scores may add to a head's output."""

    def probe(self, heads: Heads, blocks: Blocks, thresholds: Tensor, indices: Tensor, stats: RowStats) -> None:
        """Writes the output and the pooled share that `attend` would, for these indices of the order alone."""

    def attend(self, heads: Heads, blocks: Blocks, thresholds: Tensor, active: Tensor, stats: RowStats) -> Tensor:
        """Writes the active heads' output and stats, and returns each query block's count of exact key blocks.

        The other heads get levels of NaN, so that their error is NaN too. It uses up `blocks`.
        """

    def attend_rows(self, heads: Heads, rows: Tensor, counts: Tensor | None = None) -> Tensor:
        """Exact attention for [heads, rows], in float32. Results past a head's count mean nothing."""

    def fit(self, heads: Heads, regrouping: Regrouping, stats: RowStats, sample: Sample, budget: float) -> Fit:
        """A ridge regression of the sampled rows' errors on their features, times their pooled share.

        A head's error is the larger of two: that of its whole output, and the mean of its rows' over ROW_BUDGETS. So
        loud rows hide nothing.
        """

    def correct(self, heads: Heads, correction: Correction, budget: float, target: Tensor, redo: Tensor) -> None:
        """Writes the corrected output to `target`, which may be q, for the heads that keep the budget.

        Rows that have to be redone are left unwritten and flagged in `redo`: those above the cutoff, those of a
        stretch that misses the budget, and those whose norm is above the limit. So are loud rows in a quiet stretch,
        which would hold most of its error: for the highest cutoff, a row's weight counts times its squared loudness.
        """
