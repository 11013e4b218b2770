"""The stages of sparse attention, which torch and the Triton kernels both implement, and the data between them."""

from typing import Any, NamedTuple, Protocol

from torch import Tensor

KEY_BLOCK = 32  # blocks of 64 have a third more error
FEATURES = 32
FEATURE_LIMIT = 4.0  # in the correction, so that a query unlike all sampled ones gets no wild one
ANCHORS = 128
DIRECTION_TOKENS = 64  # of each set, from which its leading direction is found
RATING_QUERIES = 32  # of each query block
LEAST_SPREAD = 0.05  # of a block's scores, since single queries see some where their mean sees none
WHITENING_STEPS = 16  # enough for a condition number of some ten thousand

# Tokens are sorted by a byte. For a squared distance it is DOUBLING * log2(distance) + 128.
DOUBLING, LAST_BUCKET = 8, 255  # the last one is for tokens that must be outliers
LEAST_MEDIAN = 48  # a distance of 0.001, below which all is rounding
FAR = 2 * DOUBLING  # an outlier's bucket, over the median's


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
    anchors: Tensor  # [heads, ANCHORS, size]: a sample of the normalised tokens
    offsets: Tensor  # [heads, ANCHORS]: each one's squared norm, plus some of its distance from the others


class Order(NamedTuple):
    """Each head's tokens, so that every block holds similar ones."""

    tokens: Tensor  # int32 [heads, tokens]
    usual: Tensor  # int32 [heads, 1]: how many are regrouped, in whole blocks. The others are outliers, and dense.
    block: int


class Rated(NamedTuple):
    """Keys and values in their new order, with each block pooled and rated."""

    # [heads, query blocks, whole key blocks]: the logarithm of about the error that pooling the block adds.
    # A block is exact if that is above its head's level, or if its queries or keys are outliers.
    importance: Tensor
    packed: Any  # for the same implementation's `probe` and `attend`


class Stages(Protocol):
    def query_block(self, queries: int) -> int:
        """Larger blocks run faster and err more. In a long sequence they are still close together."""

    def head_bytes(self, heads: Heads) -> int:
        """The workspace that one head takes from `rate` on."""

    def whiten(self, gram: Tensor) -> Tensor:
        """The inverse square roots of positive definite matrices of [heads, FEATURES, FEATURES]."""

    def project(self, tokens: Tensor, projection: Projection) -> tuple[Tensor, Tensor]:
        """Each token's features, and the bucket of its distance from the nearest anchor."""

    def split(self, buckets: Tensor, block: int) -> Order:
        """Puts the outliers last, with the next furthest tokens to fill their blocks."""

    def halve(self, features: Tensor, order: Order, size: int) -> Order:
        """Cuts each set of `size` usual places after half that many, along its tokens' leading direction."""

    def stray(self, features: Tensor, order: Order) -> Tensor:
        """For each place of the order, its squared distance from its block's mean. An outlier's is 0."""

    def rate(self, heads: Heads, of_q: Order, of_k: Order, rounding: float) -> Rated:
        """`rounding` is the largest error that quantising may add to a score."""

    def probe(self, heads: Heads, of_q: Order, of_k: Order, rated: Rated, levels: Tensor, places: Tensor) -> Tensor:
        """What `attend` would give at these places of the order, as float32 [heads, places, size]."""

    def attend(
        self, heads: Heads, of_q: Order, of_k: Order, rated: Rated, levels: Tensor, active: Tensor, counts: Tensor
    ) -> None:
        """Writes the active heads' output, and to `counts` each query block's exact key blocks. It uses up `rated`."""

    def correct(self, heads: Heads, of_q: Order, projection: Projection, weights: Tensor) -> Tensor:
        """Adds the usual queries' regressors times the weights. Returns [heads, 1]: 0 if all is finite, or NaN."""
