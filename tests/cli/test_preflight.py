import pytest

from planned_fetch import DataLoader, Packed, Planner
from tests.cli import factories
from tests.cli.commands import answer, factory, refusal, run, state_of, written


def test_it_gives_the_planners_answers_from_the_checkpoint_on(tmp_path):
    planner = factories.costly_planner()
    path = written(tmp_path / "state.json", state_of(planner, 5))
    arguments = "preflight", path, "--factory", factory("costly_planner"), "--world-size", 3, "--micro-batches", 2
    found, options = answer(*arguments), {"steps": range(5, 19), "world_size": 3, "micro_batches": 2}
    assert [tuple(row.values()) for row in found["heaviest"]] == [
        (by, heavy.size, heavy.step, heavy.rank, heavy.micro_batch, *heavy.shape)
        for by in ("padded", "tokens", "longest", "cost")
        for heavy in planner.heaviest_steps(3, by=by, **options)
    ]
    assert {(row["rows"], row["width"]): row["batches"] for row in found["shapes"]} == planner.batch_shapes(**options)
    assert "distinct shapes" in run(*arguments).stdout


def with_a_ramp():
    return Planner(100, global_batch_size=2, lengths=[7] * 100).amend(9, global_batch_size=8)


@pytest.mark.parametrize(("seed", "rows"), [(0, 8), (1, 2)], ids=["fits", "another run's"])
def test_an_amendment_since_the_checkpoint_is_followed(tmp_path, seed, rows):
    state = state_of(Planner(100, global_batch_size=2, lengths=[7] * 100, seed=seed), 5)
    found = answer("preflight", written(tmp_path / "s.json", state), "--factory", f"{__name__}:with_a_ramp")
    assert found["heaviest"][0]["rows"] == rows


def in_micro_batches():
    return factories.packed_loader(micro_batches=3)


def by_micro_batch_size():
    return factories.packed_loader(micro_batch_size=2)


def with_own_sampler():
    return DataLoader(range(9), batch_sampler=[[0, 1], [5]])


@pytest.mark.parametrize("name", ["in_micro_batches", "by_micro_batch_size"])
def test_steps_are_divided_as_the_loader_divides_them(name):
    found = answer("preflight", "--factory", f"{__name__}:{name}", "--steps", 4)
    assert found["shapes"] == [{"rows": 2, "width": 48, "batches": 12}]


def on_two_shares():
    return factories.packed_loader(rank=1, world_size=4, replication=2)


@pytest.mark.parametrize(("options", "world_size"), [([], 2), (["--world-size=1"], 1), (["--world-size=3"], 3)])
def test_the_world_size_is_the_loaders_unless_one_is_given(options, world_size):
    found = answer("preflight", "--factory", f"{__name__}:on_two_shares", "--steps", 4, *options)
    assert found["world_size"] == world_size
    assert found["shapes"] == [{"rows": 6 // world_size, "width": 48, "batches": 4 * world_size}]


def without_a_seed():
    return DataLoader(Packed([[1, 2]] * 8, [2] * 8, capacity=4), 2, shuffle=True)


def test_a_drawn_seed_needs_a_checkpoint(tmp_path):
    options = "--factory", f"{__name__}:without_a_seed"
    assert "Give it seed=, or a STATE" in refusal("preflight", *options)
    assert answer("preflight", written(tmp_path / "s.json", without_a_seed().state_dict()), *options)["steps"] == 2


def test_a_run_without_lengths_is_refused(tmp_path):
    path = written(tmp_path / "state.json", state_of(Planner(10**15, global_batch_size=8)))
    assert "Give the planner lengths= or costs=" in refusal("preflight", path)
    assert "There is no plan" in refusal("preflight")
    assert "A sampler of your own" in refusal("preflight", "--factory", f"{__name__}:with_own_sampler")
