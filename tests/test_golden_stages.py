"""As `test_golden.py`, for blocks, mixtures, packs, groups and amendments. A released value is never edited."""

import hashlib
import heapq
import math
from fractions import Fraction

import numpy as np
import pytest

from planned_fetch import BlockShuffle, Mixture, Packed, PlannedSampleLoader, Planner, SampleKey
from tests.datasets import Numbers, Stored, make_loader
from tests.test_golden import Draws, for_a_sample, h, index_at, step_of_h

LENGTHS = np.arange(3000) ** 2 % 97
SOURCES = {"web": Numbers(3000), "code/é": Numbers(40), "rare": Numbers(3)}
WEIGHTS = {"web": 0.7, "code/é": 0.29, "rare": 0.01}
PACKED = Packed(Numbers(3000), LENGTHS, 64, oversized="split")
SCATTERED = np.arange(0, 3000, 2)

# A dataset, the planner's settings, and its amendments.
RUNS = {
    "even blocks": (Numbers(10**12), {"shuffle": BlockShuffle(block_size=1000)}, {}),
    "listed blocks": (Stored([50, 3, 0, 200, 1, 77] * 9), {"shuffle": BlockShuffle(window_blocks=4)}, {}),
    "mixture": (Mixture(SOURCES, WEIGHTS), {}, {}),
    "one source a step": (Mixture(SOURCES, WEIGHTS, epoch_size=100, one_source_per_step=True), {}, {}),
    "packs": (PACKED, {}, {}),
    "packs in blocks": (PACKED, {"shuffle": BlockShuffle(window_blocks=3, block_size=500)}, {}),
    "mixed packs": (Mixture({"a": PACKED, "b": Packed(Numbers(9), range(9), 8)}, {"a": 3, "b": 1}), {}, {}),
    "balanced packs": (PACKED, {"costs": lambda length: length**2}, {}),
    "groups": (Numbers(3000), {"lengths": LENGTHS, "group_by_length": 10}, {15: {"global_batch_size": 7}}),
    "amended": (Numbers(100), {}, {3: {"skip_steps": 2, "exclude": [1, 5, 6]}, 9: {"dataset": Numbers(150)}}),
    "amended mixture": (Mixture(SOURCES, WEIGHTS), {"drop_last": True}, {4: {"weights": {"web": 1, "rare": 1}}}),
    "amended packs": (PACKED, {}, {4: {"exclude": SCATTERED}}),
}  # fmt: skip

# The checkpoint's `dataset` and `plan`; a digest of some steps; and one of their shares.
GOLDEN = {
    "even blocks": (
        "length=1000000000000",
        "block_size=1000;drop_last=False;global_batch_size=16;shuffle=blocks;window_blocks=16",
        "a9d96e511763d605",
        "cf43bdede362666c",
    ),
    "listed blocks": (
        "length=2979",
        "blocks=#f691ffb1746e57d3;drop_last=False;global_batch_size=16;shuffle=blocks;window_blocks=4",
        "35f8e98f06a6ec43",
        "8ff4461b6a731ca3",
    ),
    "mixture": (
        "code%2F%C3%A9/length=40;kind=mixture;length=3043;rare/length=3;web/length=3000",
        "code%2F%C3%A9/weight=0.29;drop_last=False;global_batch_size=16;rare/weight=0.01;shuffle=True;web/weight=0.7",
        "a35027d24e22596b",
        "818ff5404db44311",
    ),
    "one source a step": (
        "code%2F%C3%A9/length=40;kind=mixture;length=3043;rare/length=3;web/length=3000",
        "code%2F%C3%A9/weight=0.29;drop_last=False;epoch_size=100;global_batch_size=16;one_source_per_step=True;"
        "rare/weight=0.01;shuffle=True;web/weight=0.7",
        "66652dae04e5a523",
        "916f1d253593cd9f",
    ),
    "packs": (
        "length=3000",
        "capacity=64;drop_last=False;global_batch_size=16;lengths=#6ee67c34024721cb;oversized=split;shuffle=True",
        "d1cc0409dffcae3a",
        "79684e1d9f2efa06",
    ),
    "packs in blocks": (
        "length=3000",
        "block_size=500;capacity=64;drop_last=False;global_batch_size=16;lengths=#6ee67c34024721cb;oversized=split;"
        "shuffle=blocks;window_blocks=3",
        "18f9d9ef3ef40b42",
        "2e91cd6c6ab47b78",
    ),
    "mixed packs": (
        "a/length=3000;b/length=9;kind=mixture;length=3009",
        "a/capacity=64;a/lengths=#6ee67c34024721cb;a/oversized=split;a/weight=0.75;b/capacity=8;"
        "b/lengths=#419ce84f0e9d8926;b/oversized=error;b/weight=0.25;drop_last=False;global_batch_size=16;"
        "shuffle=True",
        "cfa581f3546b2277",
        "14b91dd8af8e63bd",
    ),
    "balanced packs": (
        "length=3000",
        "capacity=64;costs=#f105f1c9dab70b97;drop_last=False;global_batch_size=16;lengths=#6ee67c34024721cb;"
        "oversized=split;shuffle=True",
        "d1cc0409dffcae3a",
        "5b8bc2c93b14940e",
    ),
    "groups": (
        "length=3000",
        "@15:global_batch_size=7;drop_last=False;global_batch_size=16;group_by_length=10;lengths=#6ee67c34024721cb;"
        "shuffle=True",
        "88b3bc842cd4e072",
        "107b405096a7decf",
    ),
    "amended": (
        "length=150",
        "@3:exclude=1,5..6;@3:skip_steps=2;@9:was:length=100;drop_last=False;global_batch_size=16;shuffle=True",
        "381a5e37c262ee8d",
        "d28e32b568a9a35f",
    ),
    "amended mixture": (
        "code%2F%C3%A9/length=40;kind=mixture;length=3043;rare/length=3;web/length=3000",
        "@4:code%2F%C3%A9/weight=0.0;@4:rare/weight=0.5;@4:web/weight=0.5;code%2F%C3%A9/weight=0.29;drop_last=True;"
        "global_batch_size=16;rare/weight=0.01;shuffle=True;web/weight=0.7",
        "95e5802e7f44d02b",
        "dd4058b8435b39eb",
    ),
    "amended packs": (
        "length=3000",
        "@4:exclude=#ab1fd6d56daae2d4;capacity=64;drop_last=False;global_batch_size=16;lengths=#6ee67c34024721cb;"
        "oversized=split;shuffle=True",
        "e9402252031d626b",
        "f6cae6f5a32206c5",
    ),
}


def stored(name):
    dataset, settings, amendments = RUNS[name]
    planner = Planner(dataset, global_batch_size=16, seed=7, **settings)
    for step, changes in amendments.items():
        planner, dataset = planner.amend(step, **changes), changes.get("dataset", dataset)
    state = PlannedSampleLoader(dataset, planner).state_dict()
    return state["dataset"], state["plan"], *digests(planner)


def digests(planner):
    def digest(plans):
        packs = [
            [(key.source, key.dataset_index, key.draw, key.piece) for key in pack]
            for plan in plans
            for pack in plan.packs
        ]
        return hashlib.sha256(repr((packs, [plan.epoch for plan in plans])).encode()).hexdigest()[:16]

    plans = [planner.plan(step) for step in [*range(200), 10**9, 10**15]]
    return digest(plans), digest([plan.for_rank(1, 3) for plan in plans[::20]])


@pytest.mark.parametrize("name", RUNS)
def test_checkpoints_and_the_orders_that_they_stand_for(name):
    assert stored(name) == GOLDEN[name]
    dataset, settings, _ = RUNS[name]
    state = {"version": 1, "step": 0, "epoch": 0, "seed": 7, "dataset": GOLDEN[name][0], "plan": GOLDEN[name][1]}
    bulky = {"lengths": settings.get("lengths"), "costs": settings.get("costs"), "exclude": [SCATTERED]}
    assert digests(Planner.from_state(state, dataset=dataset, **bulky)) == GOLDEN[name][2:]


def name_hash(name):
    return int(hashlib.sha256(name.encode()).hexdigest()[:16], 16)


def network(position, size, key):
    side = (math.isqrt(size - 1) + 2) // 2 * 2
    while True:
        height, width = side, -(-size // side)
        row, column = divmod(position, width)
        for number in range(8):
            row, column, height, width = column, (row + h(key, number, column) // 2) % height, width, height
        if (position := row * width + column) < size:
            return position


def test_the_documented_block_order():
    sizes, width, key = [9, 1, 30, 4, 17, 8], 3, h(1, 7, 2)
    stops = [[] for _ in range(len(sizes) - width + 1)]
    for place in range(len(sizes)):
        block = index_at(place, len(sizes), key)
        size, first = sizes[block], sum(sizes[:block])
        for part in range(width):
            ranks = range(size * part // width, size * (part + 1) // width)
            stop = min(max(place - width + 1 + part, 0), len(stops) - 1)
            stops[stop] += [first + network(rank, size, h(7, key, block)) for rank in ranks]
    order = [own[network(at, len(own), h(8, key, stop))] for stop, own in enumerate(stops) for at in range(len(own))]
    planner = Planner(Stored(sizes), global_batch_size=99, seed=7, shuffle=BlockShuffle(window_blocks=width))
    assert planner.plan(2).keys.indices().tolist() == order


def test_the_documented_mixture():
    weights = {name: Fraction(repr(WEIGHTS[name])) for name in sorted(WEIGHTS)}
    heap = sorted((own * 2**128 // max(weights.values()), at, name) for at, (name, own) in enumerate(weights.items()))
    for number in range(len(heap), 2 * len(heap) - 1):
        (light, _, lighter), (heavy, _, heavier) = heapq.heappop(heap), heapq.heappop(heap)
        heapq.heappush(heap, (light + heavy, number, (light * 2**64 // (light + heavy), lighter, heavier)))

    def key_at(turn, node):
        if isinstance(node, str):
            draw, position = divmod(turn, size := len(SOURCES[node]))
            return SampleKey(index_at(position, size, h(1, 7, draw, name_hash(node))), draw, node)
        before, after = ((own * node[0] + 2**63) // 2**64 for own in (turn, turn + 1))
        return key_at(before, node[1]) if after > before else key_at(turn - before, node[2])

    planner = Planner(Mixture(SOURCES, WEIGHTS, epoch_size=10**15), global_batch_size=200, seed=7)
    assert planner.plan(10**9).keys == [key_at(200 * 10**9 + turn, heap[0][2]) for turn in range(200)]


def test_the_documented_seeds_of_a_source_and_of_pieces():
    loader = make_loader(Mixture({"web": Draws(9)}, {"web": 1}))
    expected = for_a_sample(step_of_h(h(2, 7, 0, 3, 8), name_hash("web")), 0)
    assert list(loader.fetch_samples([SampleKey(8, 3, "web")]).values()) == [expected]
    pieces = make_loader(Packed(Draws(1), [4], 3, oversized="split")).fetch_samples(
        [SampleKey(0), SampleKey(0, piece=1)]
    )
    assert sum(pieces.values(), ()) == for_a_sample(h(2, 7, 0, 0, 0), 0)
