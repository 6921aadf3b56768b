"""`device=`, `pin_memory=` and `device_transform=`, on the CPU and on a stand-in. test_cuda.py needs a real device."""

import collections
import dataclasses
import gc
import io
import random
import threading
import time
import types

import numpy as np
import pytest
import torch

from planned_fetch import FetchError, rng
from tests.datasets import QUICK_EXECUTIONS, Numbers, OwnRandomness, frozen, make_loader
from tests.loader.slow_cuda import SlowCuda
from tests.workers.test_arena import Filled

Pair = collections.namedtuple("Pair", "left right")
# A batch of one is large enough for the device's own stream, and smaller than what is registered for it.
LARGE = 2**17 + 100
COPIES = ["pinned", "direct"]


@dataclasses.dataclass(frozen=True)
class Record:
    tensor: torch.Tensor


@pytest.mark.parametrize("execution", QUICK_EXECUTIONS)
def test_every_tensor_reaches_the_device_in_its_structure(execution):
    def nested(samples):
        tensor = torch.tensor(samples)
        return {"list": [tensor, "text"], "pair": Pair(tensor, (tensor,)), "record": Record(tensor)}

    with make_loader(Numbers(6), collate_fn=nested, device="meta", **execution) as loader:
        _, batch = loader
    tensors = [batch["list"][0], batch["pair"].left, batch["pair"].right[0], batch["record"].tensor]
    assert ([(t.device.type, len(t)) for t in tensors], batch["list"][1]) == ([("meta", 2)] * 4, "text")


@pytest.mark.skipif(torch.accelerator.is_available(), reason="There is an accelerator.")
@pytest.mark.parametrize("option", [{"pin_memory": True}, {"device": "cuda"}, {"device": "cuda:1", "pin_memory": True}])
def test_without_an_accelerator_batches_stay_on_the_cpu_with_one_warning(option):
    with pytest.warns(UserWarning, match=r"not available|no effect") as caught:
        batches = list(make_loader(OwnRandomness(6), **option))
    assert (len(caught), frozen(batches)) == (1, frozen(list(make_loader(OwnRandomness(6), device="cpu"))))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"device_copy": "direct"}, "needs device="),
        ({"device_copy": "fast", "device": "meta"}, 'must be "pinned" or "direct"'),
        ({"device_prefetch": 9}, "device_prefetch"),
        ({"device_transform": 3}, "device_transform must be callable"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make_loader(Numbers(4), **options)


# device_transform


def draws(batch, generator):
    own = torch.rand((), generator=generator).item()
    return own, torch.rand(()).item(), random.random(), np.random.rand(), rng().random()


@pytest.mark.parametrize("execution", QUICK_EXECUTIONS)
def test_a_transform_draws_the_same_after_a_resume_and_never_twice(execution):
    whole = make_loader(Numbers(12), 4, device_transform=draws, micro_batches=2)
    expected = [*whole, *whole]
    assert len(set(np.ravel(expected))) == 5 * 12
    with make_loader(Numbers(12), 4, device_transform=draws, micro_batches=2, **execution) as resumed:
        resumed.load_state_dict(whole.state_dict(step=2))
        assert [*resumed, *resumed] == expected[4:]


def test_ranks_draw_differently_unless_they_have_the_same_batch():
    ranks = [{"rank": rank, "world_size": 4, "replication": 2} for rank in range(4)]
    found = [next(iter(make_loader(Numbers(8), 4, device_transform=draws, **rank))) for rank in ranks]
    assert found[0] == found[1] != found[2] == found[3]


def test_a_transform_leaves_the_trainers_generators_alone():
    def states():
        return torch.get_rng_state().tolist(), random.getstate(), np.random.get_state()[1].tolist()

    loader, before = make_loader(Numbers(8), device_transform=draws), states()
    assert len(list(loader)) == 2
    assert states() == before


def test_fetched_samples_are_moved_but_not_transformed():
    loader = make_loader(Filled(12, 3), transform=torch.from_numpy, device="meta", device_transform=draws)
    for step in range(3):
        samples = loader.fetch_samples(loader.planner.plan(step).keys)
        assert [sample.device.type for sample in samples.values()] == ["meta"] * 4


# On the stand-in


@pytest.fixture
def cuda(monkeypatch):
    yield SlowCuda(monkeypatch)
    gc.collect()


def values_seen(cuda, batches):
    """Each batch's distinct values, as a kernel of the trainer's finds them."""
    seen = []
    for batch in batches:
        cuda.launch(lambda tensor: seen.append(np.unique(tensor.numpy()).tolist()), batch)
        time.sleep(0.002)  # So that workers get ahead.
    cuda.default.synchronize()
    return seen


def on_cuda(dataset, **options):
    return make_loader(dataset, 1, shuffle=False, device="cuda", **options)


@pytest.mark.parametrize("copy", COPIES)
@pytest.mark.parametrize("floats", [10, 20_000, LARGE])
@pytest.mark.parametrize("execution", [{}, {"device_prefetch": 3}, {"num_workers": 2}, {"threads_per_worker": 2}])
def test_batches_arrive_intact_and_only_the_trainers_thread_calls_the_device(cuda, copy, floats, execution):
    with on_cuda(Filled(40, floats), device_copy=copy, **execution) as loader:
        assert values_seen(cuda, loader) == [[index] for index in range(40)]
    assert cuda.threads == {threading.main_thread()}
    assert (cuda.calls["record_event"] > 0) == (floats == LARGE)


def test_direct_copies_start_from_slots_that_are_registered_once_and_released_at_the_end(cuda):
    with on_cuda(Filled(80, LARGE), device_copy="direct", num_workers=1, prefetch_factor=2) as loader:
        assert values_seen(cuda, loader) == [[index] for index in range(80)]
        assert cuda.calls["pin"] == 0
        assert 0 < cuda.calls["register"] == len(cuda.registered) <= 14
    assert not cuda.registered


class Sized(Numbers):
    def __init__(self, sizes):
        super().__init__(len(sizes))
        self.sizes = sizes

    def __getitem__(self, index):
        return np.full(self.sizes[index], index, np.float32)


def test_a_slot_is_registered_again_once_it_has_other_pages_or_more_bytes(cuda):
    # The worker frees the pages of the large slots while the small batches pass.
    sizes = [LARGE] * 12 + [LARGE + 70_000] * 12 + [10] * 160 + [LARGE] * 12
    with on_cuda(Sized(sizes), device_copy="direct", num_workers=1, prefetch_factor=2) as loader:
        seen = [value for batch in loader for value in values_seen(cuda, [batch])]
    assert seen == [[index] for index in range(len(sizes))]


@pytest.mark.parametrize("copy", COPIES)
def test_pinned_memory_stays_bounded_when_sizes_vary_and_the_device_lags(cuda, copy):
    sizes = (np.random.default_rng(0).integers(2**17, 2**19, 200) | 1).tolist()
    with on_cuda(Sized(sizes), device_copy=copy, num_workers=1, prefetch_factor=2) as loader:
        peak_bytes = max(sum(cuda.registered.values()) for _ in loader)
    assert 0 < peak_bytes + cuda.peak_pinned_bytes < 40 * 2**20 < sum(sizes)


def test_an_array_that_stays_on_the_cpu_is_never_in_registered_memory(cuda):
    def by_turns(samples):
        return torch.from_numpy(samples[0]) if samples[0][0] < 10 else samples[0]

    with on_cuda(Filled(30, LARGE), device_copy="direct", num_workers=1, collate_fn=by_turns) as loader:
        addresses = {batch.ctypes.data for batch in loader if isinstance(batch, np.ndarray)}
        assert addresses
        assert cuda.registered
        assert addresses.isdisjoint(cuda.registered)


def test_a_refused_registration_names_the_option(cuda):
    cuda.registration_error = 2
    with on_cuda(Filled(4, LARGE), device_copy="direct", num_workers=1) as loader:
        with pytest.raises(RuntimeError, match='Leave device_copy="direct" out'):
            next(iter(loader))
        assert loader.step == 0


def columns(samples):
    grid = torch.arange(24.0, device="cpu").reshape(1, 2, 3, 4)
    found = {f"{count} numbers": torch.tensor(samples * count) + count for count in range(1, 6)}
    floats = {"scalar": grid.sum(), "channels": grid.contiguous(memory_format=torch.channels_last), "grid": grid}
    return found | floats | {"negated": -grid, "flags": grid > 3}


def test_many_small_tensors_take_one_copy_for_each_dtype_and_stay_apart(cuda):
    batch, expected = next(iter(on_cuda(Numbers(4), device_copy="direct", collate_fn=columns))), columns([0])
    cuda.default.synchronize()
    assert cuda.calls["copy"] == 3
    torch.testing.assert_close(batch, expected, rtol=0, atol=0, check_stride=True)
    torch.save(batch, io.BytesIO())
    batch["scalar"].add_(1)
    assert batch["channels"]._version == 1


class NewAtEachLook(collections.UserDict):
    def __getitem__(self, name):
        return self.data[name][:]


class KeysAsAttributes(dict):
    __getattr__ = dict.__getitem__

    def __getstate__(self):
        """Before Python 3.11, copying would ask for this as a key."""


@pytest.mark.parametrize("copy", COPIES)
@pytest.mark.parametrize("kind", [NewAtEachLook, KeysAsAttributes])
def test_each_column_of_an_unusual_mapping_keeps_its_values(cuda, kind, copy):
    def collate(_):
        return kind({number: torch.tensor([number]) for number in range(12)})

    batches = list(on_cuda(Numbers(4), device_copy=copy, collate_fn=collate))
    cuda.default.synchronize()
    assert [[tensor.item() for tensor in batch.values()] for batch in batches] == [list(range(12))] * 4


@pytest.mark.parametrize("copy", COPIES)
@pytest.mark.parametrize("floats", [10, 20_000, 2**20])
@pytest.mark.parametrize("is_pinned", [False, True])
@pytest.mark.parametrize("transform", [None, lambda batch, _: batch])
def test_a_buffer_that_is_filled_again_is_copied_before_the_next_batch_is_read(
    cuda, copy, floats, is_pinned, transform
):
    buffer = torch.empty(floats).pin_memory() if is_pinned else torch.empty(floats)
    options = {"collate_fn": lambda samples: buffer.fill_(samples[0]), "device_transform": transform}
    loader = on_cuda(Numbers(6), device_copy=copy, device_prefetch=2, **options)
    assert values_seen(cuda, loader) == [[index] for index in range(6)]


def test_every_pass_uses_the_device_and_the_stream_of_the_first(cuda):
    loader = on_cuda(Numbers(2), persistent_workers=False, device_transform=lambda *_: [cuda.current])
    streams = set()
    for device_index in (1, 0, 0):
        cuda.device_index = device_index
        streams.update(stream for (stream,) in loader)
        loader.close()
    assert len(streams) == 1


@pytest.mark.parametrize("copy", COPIES)
def test_a_tensor_that_is_twice_in_a_batch_arrives_as_two(cuda, copy):
    def collate(_):
        tokens = torch.ones(3)
        return {"input_ids": tokens, "labels": tokens, "mask": torch.ones(3), "weights": torch.ones(3)}

    (batch,) = on_cuda(Numbers(1), device_copy=copy, collate_fn=collate)
    cuda.default.synchronize()
    batch["labels"][0] = -100
    assert batch["input_ids"].tolist() == [1, 1, 1]


@pytest.mark.parametrize(
    "options", [{"device": "cuda"}, {"device": "cuda", "device_copy": "direct"}, {"pin_memory": True}]
)
@pytest.mark.parametrize("rows", [2, 200, 2000])
def test_views_that_repeat_or_skip_elements_arrive(cuda, options, rows):
    positions = torch.arange(100)
    views = [positions.expand(rows, 100), positions.repeat(rows, 1)[:, ::2], positions.repeat(rows, 1).T]
    (batch,) = make_loader(Numbers(1), 1, collate_fn=lambda _: views, **options)
    cuda.default.synchronize()
    torch.testing.assert_close(batch, views, rtol=0, atol=0)


class OwnPinning(collections.UserDict):
    def pin_memory(self):
        return OwnPinning({name: tensor.pin_memory() for name, tensor in self.items()}, pinned=True)


@dataclasses.dataclass
class OwnMoving:
    tensor: torch.Tensor

    def to(self, device):
        return OwnMoving(self.tensor.to(device) + 1)


@pytest.mark.parametrize("copy", COPIES)
def test_objects_pin_and_move_themselves_and_a_tensor_on_a_device_is_not_pinned(cuda, copy):
    def mixed(samples):
        tensor = torch.tensor(samples)
        return OwnPinning(x=tensor), OwnMoving(tensor), tensor.to("meta")

    _, (mapping, record, elsewhere) = on_cuda(Numbers(2), collate_fn=mixed, device_copy=copy)
    cuda.default.synchronize()
    assert (mapping["pinned"], mapping["x"].item(), record.tensor.item(), elsewhere.is_meta) == (True, 1, 2, True)
    assert cuda.calls["pin"] == 4


class Boxes:
    def __init__(self, corners):
        self.corners = corners

    def to(self, device):
        return Boxes(self.corners.to(device))

    def __array__(self):
        """Other searches of a batch stop at an object that has this."""
        return self.corners.numpy()


@pytest.mark.parametrize("copy", COPIES)
def test_each_tensor_is_kept_for_the_stream_that_asked_for_its_batch(cuda, copy):
    def collate(_):
        return [torch.ones(LARGE), *torch.ones(4, 3)], Record(torch.ones(3)), Boxes(torch.ones(3))

    def transform(batch, _):
        return types.SimpleNamespace(tensors=batch[0], pair=Pair({"record": batch[1]}, batch[2]), cpu=torch.ones(3))

    cuda.show_devices()
    options = {"collate_fn": collate, "device_transform": transform, "device_prefetch": 2}
    for batch in on_cuda(Numbers(4), device_copy=copy, **options):
        tensors = [*batch.tensors, batch.pair.left["record"].tensor, batch.pair.right.corners]
        assert [cuda.streams_of(tensor) for tensor in tensors] == [{cuda.current}] * 7
        cuda.current = torch.Stream("cuda")


def test_what_a_batch_only_refers_to_is_not_searched_for_tensors(cuda):
    looks = []

    class Watched(list):
        def __iter__(self):
            looks.append(self.name)
            return super().__iter__()

    paths, siblings = Watched(), Watched()
    paths.name, siblings.name = "paths", "siblings"
    dataset = types.SimpleNamespace(paths=paths)
    siblings += [types.SimpleNamespace(dataset=dataset, siblings=siblings) for _ in range(2)]

    def transform(batch, _):
        looks.clear()  # The loader has searched the user's functions for generators.
        return batch, siblings[0], siblings[1]

    list(on_cuda(Numbers(1), device_transform=transform))
    assert looks == ["siblings"]


@pytest.mark.parametrize("floats", [10, LARGE])
def test_pinning_alone_follows_the_transform(cuda, floats):
    options = {"pin_memory": True, "num_workers": 1, "device_transform": lambda batch, _: -batch}
    with make_loader(Filled(9, floats), 1, shuffle=False, **options) as loader:
        found = [(batch.data_ptr() in cuda.pinned, batch.unique().item()) for batch in loader]
    assert found == [(True, -index) for index in range(9)]


def test_the_depth_says_how_far_ahead_a_transform_runs_but_not_what_it_draws(cuda):
    def run(depth):
        calls = []

        def transform(batch, generator):
            calls.append(cuda.current is cuda.default)
            return torch.rand((), generator=generator).item(), torch.rand((), generator=cuda.generator).item()

        found = [
            (len(calls), *batch) for batch in on_cuda(Numbers(5), device_transform=transform, device_prefetch=depth)
        ]
        assert not any(calls)
        return np.array(found).T.tolist()

    before = cuda.generator.get_state()
    (counts, *drawn), (deeper_counts, *deeper_drawn) = run(None), run(2)
    assert (counts, deeper_counts) == ([1, 2, 3, 4, 5], [3, 4, 5, 5, 5])
    assert drawn == deeper_drawn
    assert len(set(np.ravel(drawn))) == 10
    assert torch.equal(cuda.generator.get_state(), before)


@pytest.mark.parametrize("option", ["transform", "device_transform"])
def test_an_error_ahead_is_raised_at_its_own_step_which_can_be_tried_again(cuda, option):
    calls = []

    def fail_once(value, *_):
        calls.append(None)
        if len(calls) == 4:
            raise ZeroDivisionError
        return value

    loader = on_cuda(Filled(6, LARGE), device_prefetch=2, **{option: fail_once})
    batches = iter(loader)
    assert values_seen(cuda, [next(batches) for _ in range(3)]) == [[0], [1], [2]]
    with pytest.raises(FetchError, match="ZeroDivisionError") as caught:
        next(batches)
    assert caught.value.step == loader.step == 3
    assert values_seen(cuda, batches) == [[3], [4], [5]]


@pytest.mark.parametrize("execution", [{"device_prefetch": 2}, {"num_workers": 1, "device_copy": "direct"}])
def test_batches_ahead_do_not_move_the_position_and_a_seek_or_close_drops_them(cuda, execution):
    with on_cuda(Filled(12, LARGE), **execution) as loader:
        batches = iter(loader)
        assert values_seen(cuda, (next(batches) for _ in range(3))) == [[0], [1], [2]]
        assert loader.state_dict()["step"] == 3
        kept = next(batches)
        loader.close()
        assert values_seen(cuda, [kept, next(batches)]) == [[3], [4]]
        loader.seek(9)
        assert values_seen(cuda, loader) == [[9], [10], [11]]
