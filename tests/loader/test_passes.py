import itertools
import pickle
import warnings

import pytest

from planned_fetch import PlannedSampleLoader
from tests.datasets import Numbers, indices_of, make_loader


@pytest.fixture
def loader():
    return make_loader(Numbers(10))  # Three steps an epoch.


def steps_of_a_pass(loader, limit=None):
    steps = []
    for batch in itertools.islice(loader, limit):
        steps.append(loader.last_plan.step)
        assert batch.tolist() == indices_of(loader.planner, steps[-1])
    return steps


def resumed(state):
    loader = make_loader(Numbers(10))
    loader.load_state_dict(state)
    return loader


def resumed_at(step, epoch):
    return resumed(make_loader(Numbers(10)).state_dict() | {"step": step, "epoch": epoch})


def test_each_pass_is_the_next_epoch_without_set_epoch(loader):
    assert [steps_of_a_pass(loader) for _ in range(3)] == [[0, 1, 2], [3, 4, 5], [6, 7, 8]]
    assert (loader.step, loader.epoch, len(loader)) == (9, 3, 3)


def test_iter_has_no_effect_and_binds_at_the_first_next(loader):
    thrown_away, batches = iter(loader), iter(loader)
    loader.set_epoch(3)
    assert next(batches).tolist() == indices_of(loader.planner, 9)
    iter(loader)
    del thrown_away
    assert len(list(batches)) == 2


def test_a_finished_pass_stays_finished(loader):
    batches = iter(loader)
    assert (len(list(batches)), list(batches), loader.step) == (3, [], 3)


def test_after_a_break_the_next_pass_goes_on(loader):
    assert [steps_of_a_pass(loader, 1), steps_of_a_pass(loader)] == [[0], [1, 2]]


def test_counting_batches_instead_of_reaching_the_end_loses_no_epoch(loader):
    kept_alive = iter(loader)
    for _ in range(len(loader)):
        next(kept_alive)
    assert [steps_of_a_pass(loader, 3), steps_of_a_pass(loader, 3)] == [[3, 4, 5], [6, 7, 8]]


def test_a_state_from_inside_the_last_batch_restores_to_an_empty_remainder(loader):
    inside = [loader.state_dict() for _ in loader][-1]
    assert (inside["step"], inside["epoch"]) == (3, 0)
    again = resumed(inside)
    again.set_epoch(0)
    assert [(again.epoch, steps_of_a_pass(again)) for _ in range(2)] == [(0, []), (1, [3, 4, 5])]


@pytest.mark.parametrize("limit", [None, 3])
def test_a_state_from_after_the_loop_restores_to_the_next_epoch(loader, limit):
    steps_of_a_pass(loader, limit)
    again = resumed(loader.state_dict())
    assert (again.epoch, steps_of_a_pass(again)) == (1, [3, 4, 5])


def test_set_epoch_past_an_empty_remainder_serves_the_next_epoch():
    loader = resumed_at(3, 0)
    batches = iter(loader)
    loader.set_epoch(1)
    assert len(list(batches)) == 3


def test_set_epoch_goes_to_the_start_of_an_epoch(loader):
    steps_of_a_pass(loader, 2)
    loader.set_epoch(0)
    assert steps_of_a_pass(loader) == [0, 1, 2]
    loader.set_epoch(5)
    loader.set_epoch(2)
    assert steps_of_a_pass(loader) == [6, 7, 8]


def test_set_epoch_keeps_a_restored_or_sought_position(loader):
    loader.seek(4)
    for placed in (loader, resumed_at(4, 1)):
        placed.set_epoch(1)
        placed.set_epoch(1)
        assert steps_of_a_pass(placed) == [4, 5]


def test_a_loop_that_begins_at_zero_again_is_stopped():
    loader = resumed_at(4, 1)
    with pytest.raises(ValueError, match=r"range\(loader.epoch"):
        loader.set_epoch(0)
    assert steps_of_a_pass(loader) == [4, 5]


def test_rewinding_a_resumed_epoch_warns_and_seek_does_not():
    loader = resumed_at(4, 1)
    steps_of_a_pass(loader, 1)
    with pytest.warns(UserWarning, match="rewinds a resumed epoch"):
        loader.set_epoch(1)
    assert loader.step == 3
    loader = resumed_at(4, 1)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        loader.seek(1)
    assert (loader.epoch, steps_of_a_pass(loader)) == (0, [1, 2])


def test_passing_over_the_rest_of_a_restored_epoch_is_logged(caplog):
    resumed_at(4, 1).set_epoch(2)
    assert "passes over steps 4 to 5" in caplog.text


def test_seeking_into_another_epoch_ends_the_pass(loader):
    batches = iter(loader)
    next(batches)
    loader.seek(7)
    assert (list(batches), steps_of_a_pass(loader)) == ([], [7, 8])


def test_a_pass_that_another_has_overtaken_raises_rather_than_skips(loader):
    outer = iter(loader)
    next(outer)
    next(iter(loader))
    with pytest.raises(RuntimeError, match="Another pass"):
        next(outer)


def test_every_rank_has_the_same_number_of_batches():
    loaders = [make_loader(Numbers(5), rank=rank, world_size=2) for rank in range(2)]
    assert [[loader.last_plan.padding for _ in loader] for loader in loaders] == [
        [(False, False), (False,)],
        [(False, False), (True,)],
    ]


def test_a_dataset_that_has_changed_length_is_refused(loader):
    loader.dataset.length = 11
    with pytest.raises(ValueError, match=r"had 10 samples.*now has 11"):
        next(iter(loader))


def test_a_running_loader_can_be_pickled_and_a_closed_one_used_again():
    with make_loader(Numbers(10), num_workers=1) as loader:
        steps_of_a_pass(loader, 1)
        with pickle.loads(pickle.dumps(loader)) as copy:
            assert steps_of_a_pass(copy) == [1, 2]
    with loader:
        assert steps_of_a_pass(loader) == [1, 2]


@pytest.mark.parametrize("use", [iter, len])
def test_a_loader_without_a_planner_has_no_passes(use):
    with pytest.raises(TypeError, match="without a planner"):
        use(PlannedSampleLoader(Numbers(3)))


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"num_workers": -1}, ValueError, "num_workers"),
        ({"num_workers": 10**6}, ValueError, "num_workers must be at most"),
        ({"threads_per_worker": 0}, ValueError, "threads_per_worker"),
        ({"prefetch_factor": 0}, ValueError, "prefetch_factor"),
        ({"prefetch_bytes": 1e9}, TypeError, "prefetch_bytes"),
        ({"timeout": -1, "num_workers": 1}, ValueError, "timeout"),
        ({"timeout": 5}, ValueError, "timeout needs num_workers"),
        ({"on_error": "skip"}, ValueError, "on_error"),
        ({"max_replaced_rate": 2}, ValueError, "max_replaced_rate"),
        ({"transform": 3}, TypeError, "transform must be callable"),
        ({"worker_reset_fn": [print, 3]}, TypeError, "worker_reset_fn"),
        ({"multiprocessing_context": "threads"}, ValueError, "multiprocessing_context"),
        ({"device": "gpu"}, ValueError, "device"),
        ({"rank": 2, "world_size": 2}, ValueError, "rank"),
    ],
)
def test_bad_options_are_refused_at_once(options, error, message):
    with pytest.raises(error, match=message):
        make_loader(Numbers(10), **options)


def test_a_second_seed_is_refused(loader):
    with pytest.raises(ValueError, match="the planner's is 7"):
        PlannedSampleLoader(loader.dataset, loader.planner, seed=8)


@pytest.mark.parametrize(("value", "error"), [(-1, ValueError), (1.5, TypeError)])
def test_bad_positions_are_refused(loader, value, error):
    with pytest.raises(error, match="step"):
        loader.seek(value)
    with pytest.raises(error, match="epoch"):
        loader.set_epoch(value)
