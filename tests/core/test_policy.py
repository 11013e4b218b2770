"""The policy, as a table: what is asked, what is known of the call and who wins give one fallback chain."""

import pytest
import torch
from attnswitch.patcher.backends import BACKENDS
from attnswitch.patcher.execution.strategies import KernelRoute
from attnswitch.patcher.masks.layout import NONE, Layout
from attnswitch.patcher.plan import Choice
from attnswitch.patcher.routing import policy
from attnswitch.patcher.routing.policy import Facts, Policy
from attnswitch.patcher.settings import Settings

FLASH, SPLIT, CUDNN, CHUNKED = "flash/dense", "flash/split", "cudnn/dense", "chunked/dense"
SAGE, HALF, STOCK = "sage/dense", "cudnn/dense/float16", "stock"
EXACT = [FLASH, CUDNN, CHUNKED]
WRONG = {"stock_is_wrong": True, "stock_is_unsafe": True}


def route(name):
    backend, strategy, *cast = name.split("/")
    return KernelRoute(BACKENDS[backend], strategy, *(getattr(torch, dtype) for dtype in cast))


def case(chain, races=(), *, asked=(), available=EXACT, winners=(), facts=(), **settings):
    """`races` holds each race's candidates, and `winners` its result: a name or a Choice."""
    return Settings(asked, **settings), Facts(**dict(facts)), available, list(winners), chain, list(races)


ALL = [FLASH, CUDNN, STOCK]
CASES = {
    "a winner goes first": case([CUDNN, STOCK, *EXACT], [ALL], winners=[CUDNN]),
    "the fastest fallback comes first": case(
        [STOCK, CUDNN, FLASH, CHUNKED], [ALL], winners=[Choice(STOCK, seconds={FLASH: 2, CUDNN: 1})]
    ),
    "a quantised stock by name keeps exact routes": case(
        [STOCK, *EXACT], asked=("stock",), strict=True, facts={"stock_is_exact": False}
    ),
    "stock wins": case([STOCK, *EXACT], [ALL], winners=[STOCK]),
    "the winner is not on offer": case([STOCK, *EXACT], [ALL], winners=["flash3/dense"]),
    "a rejected route is no fallback": case(
        [STOCK, CUDNN, CHUNKED], [ALL], winners=[Choice(STOCK, rejected={FLASH: "NaN"})]
    ),
    "stock's own kernel is no rival": case(
        [STOCK, *EXACT], [[CUDNN, STOCK]], winners=[STOCK], facts={"stock_kernel": "flash"}
    ),
    "small": case([STOCK, *EXACT], facts={"small": True}),
    "dropout": case([STOCK, *EXACT], facts={"dropout": True}),
    "the caller chose math": case([STOCK, CHUNKED], available=[CHUNKED], facts={"math_chosen": True}),
    "small and packed": case(EXACT, facts={"small": True, "packed": True}),
    "packed": case([CUDNN, *EXACT], [[FLASH, CUDNN]], winners=[CUDNN], facts={"packed": True}),
    "stock is unsafe": case([FLASH, *EXACT], [[FLASH, CUDNN]], winners=[FLASH], facts={"stock_is_unsafe": True}),
    "chunked races where it is alone": case([STOCK, CHUNKED], [[CHUNKED, STOCK]], available=[CHUNKED], winners=[STOCK]),
    "chunked races where sdpa is math": case(
        [CHUNKED, "sdpa/dense", CHUNKED], [["sdpa/dense", CHUNKED]], available=["sdpa/dense", CHUNKED],
        winners=[CHUNKED], facts={"stock_is_unsafe": True, "sdpa_is_math": True},
    ),
    "named, however small": case([CUDNN, CHUNKED], asked=("cudnn",), facts={"small": True}),
    "the first name that takes it": case([CUDNN, CHUNKED], asked=("flash2", "cudnn", "flash")),
    "a name's routes race": case(
        [SPLIT, CHUNKED], [[FLASH, SPLIT]], asked=("flash",), available=[FLASH, SPLIT, CHUNKED], winners=[SPLIT]
    ),
    "a refusal falls to auto": case([CUDNN, STOCK, *EXACT], [ALL], asked=("flash2",), winners=[CUDNN]),
    "strict has no fallback": case([CUDNN], asked=("cudnn",), strict=True),
    "strict and refused": case([], asked=("flash2",), strict=True),
    "stock by name": case([STOCK, CHUNKED], asked=("stock",), facts={"stock_is_unsafe": True}),
    "stock by name, where it is wrong": case([CUDNN, CHUNKED], asked=("stock", "cudnn"), facts=WRONG),
    "fast races the exact winner": case(
        [SAGE, CUDNN, STOCK, *EXACT], [ALL, [SAGE, CUDNN, STOCK]], available=[SAGE, *EXACT],
        winners=[CUDNN, SAGE], fast=True,
    ),
    "fast loses": case(
        [CUDNN, STOCK, *EXACT], [ALL, [SAGE, CUDNN, STOCK]], available=[SAGE, *EXACT], winners=[CUDNN, CUDNN], fast=True
    ),
    "strict and approximate keeps an exact route": case(
        [SAGE, STOCK, *EXACT], [ALL], asked=("sage",), available=[SAGE, *EXACT], winners=[STOCK], fast=True, strict=True
    ),
    "downcast": case(
        [HALF, STOCK, *EXACT], [ALL], asked=("downcast",), available=[HALF, *EXACT], winners=[STOCK], fast=True
    ),
}  # fmt: skip


@pytest.mark.parametrize("settings,facts,available,winners,chain,races", CASES.values(), ids=CASES)
def test_the_fallback_chain(settings, facts, available, winners, chain, races):
    held, results = [], iter(winners)

    def routes(names):
        return [found for found in map(route, available) if names is None or found.backend.name in names]

    def race(ending, candidates, with_stock, others):
        held.append([entrant.name for entrant in candidates] + [STOCK] * with_stock)
        return Choice(winner) if isinstance(winner := next(results), str) else winner

    candidates = Policy(settings, facts, routes, race).chain()
    assert [candidate.route.name if candidate.route else STOCK for candidate in candidates] == chain
    assert held == races


@pytest.mark.parametrize(
    "asked,facts,reason",
    [
        ((), {}, ""),
        ((), {"small": True}, "too small"),
        ((), {"dropout": True}, "same dropout"),
        ((), {"math_chosen": True}, "math kernel"),
        ((), {"small": True, "packed": True}, ""),
        ((), {"small": True, **WRONG}, ""),
        (("cudnn",), {"small": True}, ""),
        (("stock",), {"stock_is_unsafe": True}, "asked for"),
        (("stock",), WRONG, ""),
    ],
)
def test_which_calls_need_no_look_at_their_mask(asked, facts, reason):
    found = policy.stays_on_stock(Settings(asked), Facts(**facts))
    assert reason in found if reason else found is None


@pytest.mark.parametrize(
    "seconds,on_cpu,winner",
    [
        ({FLASH: 1.2}, True, STOCK),
        ({FLASH: 0.97}, True, STOCK),
        ({FLASH: 0.97}, False, FLASH),
        ({FLASH: 0.99}, False, STOCK),
        ({FLASH: 0.9, CUDNN: 0.8}, True, CUDNN),
        ({FLASH: 0.8, SAGE: 0.75}, False, FLASH),
        ({FLASH: 0.8, SAGE: 0.7}, False, SAGE),
    ],
)
def test_stock_and_exactness_are_left_only_for_a_clear_gain(seconds, on_cpu, winner):
    assert policy.decide(list(map(route, seconds)), {STOCK: 1.0, **seconds}, {}, NONE, on_cpu).route == winner


def test_one_timing_settles_how_much_a_mask_must_hide():
    def up_to(seconds, live):
        layout = Layout("padding", (None,), live=live)
        return policy.decide([route(SPLIT)], {STOCK: 1.0, SPLIT: seconds}, {}, layout, on_cpu=True).up_to

    assert 0.6 < up_to(0.3, 0.03) < 0.95  # a long prompt still gains, and a full one does not
    assert 0.7 < up_to(1.1, 0.99) < 0.99  # it lost now, and would win with a shorter prompt
    assert up_to(0.5, 0.99) == 1  # a faster kernel wins whatever is hidden


@pytest.mark.parametrize(
    "seconds,density,winner,up_to",
    [(0.4, 0.1, "a/sparse", 0.5), (0.95, 0.08, STOCK, 1), (0.97, 0.25, "a/sparse", 0.18), (1.2, 0.25, STOCK, 1)],
)
def test_sparse_attention_needs_a_clear_gain_at_a_usual_density(seconds, density, winner, up_to):
    times = {STOCK: 1.0, "a/sparse": seconds, "b/sparse": 2 * seconds}
    choice = policy.decide_sparse(STOCK, times, {"a/sparse": density, "b/sparse": density}, {})
    assert (choice.route, choice.up_to) == (winner, pytest.approx(up_to))
