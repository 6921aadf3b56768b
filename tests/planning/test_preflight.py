"""The heaviest steps and the shapes of batches, against a search through every plan."""

from collections import Counter

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from planned_fetch import PlannedSampleLoader, Planner
from planned_fetch.planning import preflight
from planned_fetch.planning.planner import timeline_of
from planned_fetch.planning.timeline import Segment
from tests.planning.runs import CAPACITY, runs
from tests.planning.test_amendments import draw_amendment


def measures_of(run, batch):
    lengths = [[run.length_of(key) for key in pack] for pack in batch.packs]
    shape = len(lengths), max(*map(sum, lengths), CAPACITY if run.oversized else 0)
    flat = [length for pack in lengths for length in pack]
    sizes = {"tokens": sum(flat), "longest": max(flat), "padded": shape[0] * shape[1]}
    return sizes | {"cost": sum(length**2 for length in flat)}, shape


@given(run=runs(), world_size=st.integers(1, 3), micro_batches=st.integers(1, 2), data=st.data())
@settings(max_examples=25)
def test_it_equals_a_search_through_every_batch(run, world_size, micro_batches, data):
    planner = run.planner().amend(0, global_batch_size=data.draw(st.integers(1, 8)))
    if planner.plan(0).token_count is None:
        with pytest.raises(ValueError, match="Give the planner lengths= or costs="):
            planner.heaviest_steps(1)
        return
    run, arguments = draw_amendment(data.draw, run)
    planner, steps = planner.amend(14, **arguments), range(3, 25)
    batches = {
        (step, rank, n): measures_of(
            run, planner.plan(step).for_rank(rank, world_size).for_micro_batch(n, micro_batches)
        )
        for step in steps
        for rank in range(world_size)
        for n in range(micro_batches)
    }
    options = {"steps": steps, "world_size": world_size, "micro_batches": micro_batches}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(preflight, "_KEYS_AT_ONCE", data.draw(st.sampled_from([20, 2**16])))
        assert planner.batch_shapes(**options) == Counter(shape for _, shape in batches.values())
        for by in ["tokens", "longest", "padded"] + ["cost"] * run.has_costs:
            worst = {}
            for where, (sizes, shape) in sorted(batches.items(), key=lambda item, by=by: -item[1][0][by]):
                worst.setdefault(where[0], preflight.HeavyStep(*where, sizes[by], shape))
            assert planner.heaviest_steps(4, by=by, **options) == list(worst.values())[:4]


def test_by_default_it_is_the_padded_size_in_the_first_epoch_and_no_full_step_is_planned(monkeypatch):
    planner, planned = Planner(1000, global_batch_size=8, lengths=np.arange(1000)), []
    plan = Segment.plan
    monkeypatch.setattr(Segment, "plan", lambda segment, step: planned.append(step) or plan(segment, step))
    found = planner.heaviest_steps(200, world_size=2)
    assert planned == [0]
    assert len(found) == 125
    assert (found[0].step, found[0].size, found[0].shape) == (planner.locate(999), 4 * 999, (4, 999))


@pytest.mark.parametrize("by", ["padded", "longest", "cost"])
def test_few_steps_are_balanced_to_find_the_heaviest(monkeypatch, by):
    lengths = np.random.default_rng(0).lognormal(5, 1, 8000).astype(int)
    planner = Planner(8000, global_batch_size=16, lengths=lengths, costs=lengths)
    (measured,) = preflight.measure(timeline_of(planner), None, preflight.Division(2, 1, None))
    planned, plan = set(), Segment.plan
    monkeypatch.setattr(Segment, "plan", lambda segment, step: planned.add(step) or plan(segment, step))
    assert planner.heaviest_steps(2, by=by, world_size=2) == measured.heaviest(2, by, [])
    assert len(planned) < 100


def test_micro_batch_size_follows_each_steps_size():
    planner = Planner(22, global_batch_size=8, lengths=[5] * 22).amend(1, global_batch_size=12)
    assert planner.batch_shapes(world_size=2, micro_batch_size=2) == {(1, 5): 2, (2, 5): 4 + 6}
    options = {"world_size": 3, "micro_batch_size": 3}
    loaders = (PlannedSampleLoader(range(22), planner, rank=rank, **options) for rank in range(3))
    assert planner.batch_shapes(**options) == Counter((len(batch), 5) for loader in loaders for batch in loader)


def test_costs_alone_give_the_heaviest_steps_but_no_shapes():
    planner = Planner(100, global_batch_size=1, costs=np.arange(100) / 2)
    assert planner.heaviest_steps(1) == [preflight.HeavyStep(planner.locate(99), 0, 0, 49.5, None)]
    with pytest.raises(ValueError, match="Give the planner lengths="):
        planner.batch_shapes()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"by": "cost"}, "needs costs="),
        ({"by": ["tokens"]}, "is none of"),
        ({"by": "bytes"}, "is none of"),
        ({"count": 0}, "count must be at least 1"),
        ({"world_size": 0}, "world_size must be at least 1"),
        ({"world_size": 2**20, "micro_batches": 2**20}, "micro_batches must be at most"),
        ({"steps": range(0, 9, 2)}, "steps must be consecutive"),
    ],
)
def test_bad_arguments_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        Planner(4, global_batch_size=2, lengths=[1, 2, 3, 4]).heaviest_steps(**{"count": 1} | options)


def test_a_number_of_steps_is_not_taken_for_one_step():
    planner = Planner(4, global_batch_size=2, lengths=[1, 2, 3, 4])
    with pytest.raises(TypeError, match="steps must be a range"):
        planner.heaviest_steps(1, steps=2)
    with pytest.raises(TypeError, match="steps must be a range"):
        planner.batch_shapes(steps=2)
