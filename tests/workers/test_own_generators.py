"""Generators that the user's objects own: the warning, and `own_generators="seed"`."""

import copy
import functools
import itertools
import os
import random
import threading
import types
import warnings

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from torch.utils.data import ConcatDataset, StackDataset, Subset

from planned_fetch import FetchError, Map, Mixture, ParquetRows
from planned_fetch.workers.generator_search import walk
from planned_fetch.workers.seeding import seed_generator
from tests.datasets import FORKSERVER, Numbers, frozen, make_loader, user_warnings

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def draw(generator):
    """One normal, since some generators make a pair and keep the second for the next call."""
    if isinstance(generator, torch.Generator):
        return torch.randn((), generator=generator, dtype=torch.float64).item()
    if isinstance(generator, np.random.BitGenerator):
        return float(generator.random_raw())
    return generator.gauss(0, 1) if isinstance(generator, random.Random) else generator.normal()


def unseeded_torch():
    (generator := torch.Generator()).seed()
    return generator


KINDS = [
    random.Random,
    np.random.default_rng,
    np.random.RandomState,
    np.random.Philox,
    lambda: np.random.RandomState(np.random.PCG64()),
    lambda: np.random.Generator(np.random.MT19937()),
    unseeded_torch,
]


class Noise:
    def __init__(self, make=random.Random):
        self.generator = make()

    def __call__(self, _):
        return draw(self.generator)


class Calling(Numbers):
    def __init__(self, function, length=12):
        super().__init__(length)
        self.function = function

    def __getitem__(self, index):
        return self.function(index)


class Bulk(Calling):
    def __getitems__(self, indices):
        return list(map(self.function, indices))


class Lazy:
    """Makes its generator at the first use."""

    def __call__(self, _):
        if not hasattr(self, "noise"):
            self.noise = Noise()
        return self.noise(None)


class Late(Lazy):
    def __call__(self, index):
        return super().__call__(index) if index > 8 else float(index)


class ForEachProcess:
    def __init__(self):
        self.by_process = {}

    def __call__(self, _):
        return draw(self.by_process.setdefault(os.getpid(), np.random.default_rng()))


class Replaced(Noise):
    owner = None

    def __call__(self, _):
        if self.owner != os.getpid():
            self.owner, self.generator = os.getpid(), random.Random()
        return draw(self.generator)


class ForEachThread:
    def __init__(self):
        self.local = threading.local()

    def __call__(self, _):
        if not hasattr(self.local, "generator"):
            self.local.generator = random.Random()
        return draw(self.local.generator)


class Slotted:
    __slots__ = ("generator",)

    def __call__(self, _):
        if not hasattr(self, "generator"):
            self.generator = random.Random()
        return draw(self.generator)


class Shared:
    """As MONAI's transforms, which share a class attribute until they are seeded."""

    R = np.random.RandomState()


class Inheriting(Shared):
    def __call__(self, _):
        return draw(self.R)


class Layer(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.generator = unseeded_torch()

    def forward(self, _):
        return draw(self.generator)


GLOBAL, LAZY_GLOBAL = random.Random(), None


def from_global(_):
    return sum(draw(GLOBAL) for _ in range(2))


def from_lazy_global(_):
    global LAZY_GLOBAL
    LAZY_GLOBAL = LAZY_GLOBAL or random.Random()
    return draw(LAZY_GLOBAL)


def enclosing():
    generator = random.Random()
    return lambda _: draw(generator)


def enclosing_lazily():
    generator = None

    def noise(_):
        nonlocal generator
        generator = generator or random.Random()
        return draw(generator)

    return noise


def in_containers():
    held = {object(): {Noise()}, frozenset("abc"): None}
    return lambda _: next(iter(next(iter(held.values()))))(None)


def cached(decorator):
    generator = decorator(lambda: random.Random())
    return lambda _: draw(generator())


def in_an_array():
    steps = np.array([Noise(), Noise()])
    return lambda index: steps[index % 2](index)


HOLDERS = {
    "cache": lambda: cached(functools.cache),
    "lru_cache": lambda: cached(functools.lru_cache(1)),
    "array": in_an_array,
    "lazy": Lazy,
    "late": Late,
    "by process": ForEachProcess,
    "replaced": Replaced,
    "thread-local": ForEachThread,
    "slots": Slotted,
    "class": Inheriting,
    "module": lambda: torch.nn.Sequential(Layer()),
    "global": lambda: lambda index: from_global(index),
    "lazy global": lambda: from_lazy_global,
    "closure": enclosing,
    "lazy closure": enclosing_lazily,
    "default": lambda: lambda _, generator=random.Random(): draw(generator),  # noqa: B008
    "partial": lambda: functools.partial(lambda generator, _: draw(generator), random.Random()),
    "method": lambda: Noise().__call__,
    "bound draw": lambda: functools.partial(lambda uniform, _: uniform(), random.Random().random),
    "unordered": in_containers,
}


def samples_of(dataset, steps=range(6), **options):
    """The samples of two epochs by key, or of their later steps, as after a resume."""
    with make_loader(dataset, own_generators="seed", **{"collate_fn": list} | options) as loader:
        loader.seek(steps.start)
        batches = itertools.islice(loader.endless(), len(steps))
        return {key: frozen(s) for batch in batches for key, s in zip(loader.last_plan.keys, batch, strict=True)}


def require_exact(make, ranks=2, **options):
    """`make` gives a new dataset and options, with generators that nothing has seeded."""

    def run(steps, **more):
        dataset, own = make()
        return samples_of(dataset, steps, **own, **more)

    resumed = {}
    for rank in range(ranks):
        resumed |= run(range(2, 6), rank=rank, world_size=ranks, **{"num_workers": 2 - rank} | options)
    whole = run(range(6))
    assert len(resumed) == 16
    assert resumed.items() <= whole.items()
    assert len(set(map(repr, whole.values()))) >= 15


@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_is_named_once_or_seeded(kind):
    assert samples_of(Calling(Noise(kind)), range(2, 6)).items() <= samples_of(Calling(Noise(kind))).items()
    loader = make_loader(Calling(Noise(kind)))
    with pytest.warns(UserWarning, match=r'\(Calling\).*dataset.function.generator\..*own_generators="seed"') as caught:
        list(loader), list(loader)
    assert len(user_warnings(caught)) == 1


@pytest.mark.parametrize("name", HOLDERS)
def test_a_generator_is_found_wherever_it_is_held(name, monkeypatch):
    monkeypatch.setitem(globals(), "LAZY_GLOBAL", None)
    require_exact(lambda: (Calling(HOLDERS[name]()), {}), ranks=1)
    monkeypatch.setitem(globals(), "LAZY_GLOBAL", None)
    with pytest.warns(UserWarning, match="generator of its own"):
        list(itertools.islice(make_loader(Calling(HOLDERS[name]())).endless(), 9))


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    pq.write_table(pa.table({"x": range(12)}), path := tmp_path_factory.mktemp("table") / "a.parquet")
    return path


@pytest.mark.parametrize(
    "make",
    [
        lambda _: (Numbers(12), {"transform": Lazy()}),
        lambda _: (Map(Map(Numbers(12), Noise()), Lazy()), {}),
        lambda _: (Subset(ConcatDataset([Calling(Noise(), 1) for _ in range(300)]), range(288, 300)), {}),
        lambda _: (StackDataset(Calling(Noise()), Map(Numbers(12), Noise())), {}),
        lambda _: (Mixture({"a": Calling(Noise(), 6), "b": Map(Numbers(6), Noise())}, {"a": 1, "b": 1}), {}),
        lambda table: (ParquetRows(table, column_transforms={"x": Noise()}), {}),
        lambda table: (ParquetRows(table, adapter=Lazy()), {}),
    ],
)
def test_each_place_for_the_users_code_is_exact_on_other_workers_and_ranks(make, table):
    require_exact(lambda: make(table))


@pytest.mark.parametrize(
    "make",
    [
        lambda _: (Bulk(Lazy()), {}),
        lambda _: (
            Numbers(12),
            {"collate_fn": functools.partial(lambda noise, batch: list(map(noise, batch)), Lazy())},
        ),
    ],
)
def test_calls_for_a_whole_batch_are_exact_on_other_workers(make, table):
    require_exact(lambda: make(table), ranks=1)


def test_a_table_that_collates_its_own_columns_is_seeded(table):
    def batches(**options):
        dataset = ParquetRows(table, column_transforms={"x": Lazy()})
        return frozen(list(make_loader(dataset, own_generators="seed", **options)))

    assert batches() == batches(num_workers=2)


def make_generator(_):
    torch.utils.data.get_worker_info().dataset.function.generator = random.Random()


def test_a_generator_from_worker_init_fn_is_seeded_as_any_other():
    in_workers = samples_of(Calling(Noise(type(None))), num_workers=2, worker_init_fn=make_generator)
    assert in_workers == samples_of(Calling(Noise()))


@pytest.mark.parametrize("execution", [FORKSERVER])
def test_another_interpreter_gives_the_same_names(execution):
    def make():
        return StackDataset(Calling(from_global), Calling(Inheriting()), Calling(Noise(np.random.default_rng)))

    assert samples_of(make(), **execution) == samples_of(make())


class Changing(Numbers):
    def __init__(self):
        super().__init__(12)
        self.stages, self.generator = [Noise(), Noise()], random.Random()

    def set_epoch(self, epoch):
        self.noise, self.shift = self.stages[epoch % 2], self.generator.random()

    def __getitem__(self, index):
        return self.noise(index) + self.shift


def test_hooks_may_draw_and_may_swap_transforms():
    require_exact(lambda: (Changing(), {}))


def test_two_generators_never_share_their_draws():
    dataset = Calling(functools.partial(lambda steps, _: [step(None) for step in steps], [enclosing(), enclosing()]))
    both = list(make_loader(dataset, 12, own_generators="seed", transform=lambda own, noise=Noise(): [*own, noise(0)]))  # noqa: B008
    assert len(torch.cat(both[0]).unique()) == 36


class SeedingItself(Numbers):
    reads = 0

    def __getitem__(self, index):
        self.reads += 1
        self.generator = random.Random(index)
        return self.generator.random()


def test_a_generator_that_is_made_for_each_sample_is_left_alone():
    dataset, expected = SeedingItself(40), [random.Random(index).random() for index in range(40)]
    assert torch.cat(list(make_loader(dataset, shuffle=False, own_generators="seed"))).tolist() == expected
    assert dataset.reads == 40 + 4
    assert torch.cat(list(make_loader(dataset, shuffle=False))).tolist() == expected


@pytest.mark.parametrize("kind", KINDS)
def test_a_generator_that_the_trainer_shares_is_not_disturbed(kind):
    noise = Noise(kind)
    twin = copy.deepcopy(noise)
    for _ in make_loader(Calling(noise), transform=noise, own_generators="seed"):
        assert noise(None) == twin(None)


@pytest.mark.parametrize("execution", [{"threads_per_worker": 2}, {"num_workers": 2, "persistent_workers": False}])
def test_workers_that_draw_from_different_generators_give_one_warning(execution):
    noises = [Noise() for _ in range(12)]
    loader = make_loader(Numbers(12), transform=lambda index: noises[index](None), **execution)
    with loader, pytest.warns(UserWarning, match="The transform") as caught:
        list(loader), list(loader)
    assert len(user_warnings(caught)) == 1


@pytest.mark.parametrize("num_workers", [0, 1])
def test_no_warning_without_a_draw(num_workers):
    idle = types.SimpleNamespace(own=[kind() for kind in KINDS], system=random.SystemRandom())
    shared = random.random, np.random.mtrand._rand, np.random.Generator(np.random.get_bit_generator())
    dataset = Calling(lambda _: idle.system.random() + shared[0]() + shared[1].random() + shared[2].random())
    with make_loader(dataset, num_workers=num_workers) as loader:
        assert len([list(map(draw, idle.own)) for _ in loader]) == 3


@pytest.mark.parametrize("mode", ["warn", "ignore"])
def test_only_seed_changes_the_draws(mode):
    twin, loader = random.Random(1), make_loader(Calling(Noise(lambda: random.Random(1))), own_generators=mode)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert torch.cat(list(loader)).tolist() == [draw(twin) for _ in range(12)]
    assert len(user_warnings(caught)) == (mode == "warn")


def test_what_cannot_be_seeded_is_refused():
    with pytest.raises(ValueError, match='"warn", "seed" or "ignore", not True'):
        make_loader(Numbers(4), own_generators=True)
    with pytest.raises(ValueError, match="needs threads_per_worker=1"):
        make_loader(Numbers(4), own_generators="seed", threads_per_worker=2)
    noises = [Noise() for _ in range(1000)]
    with pytest.raises(FetchError, match="more than 255 random generators"):
        next(iter(make_loader(Calling(lambda index: noises[index](None), 1000), own_generators="seed")))


class Asserting(Numbers):
    def __getitem__(self, index):
        assert index < self.length
        return index


def test_the_search_does_not_follow_an_assert_into_pytest():
    names = [name for name, _ in walk([("dataset", Asserting(8))], [])]
    assert "Asserting.__getitem__" in names
    assert len(names) < 100


def test_a_search_that_is_cut_short_says_so():
    held = [[types.SimpleNamespace() for _ in range(200)] for _ in range(101)]
    with pytest.warns(UserWarning, match="more than 20000 objects"):
        next(iter(make_loader(Calling(lambda _: len(held)), own_generators="seed")))


def seeded_torch(seed):
    return torch.Generator().manual_seed(seed)


class Pair(Numbers):
    """An image and its mask, each with a generator of its own, and a third that has another seed."""

    def __init__(self, make, seeds=(1, 1, 2)):
        super().__init__(12)
        self.image, self.mask, self.other = map(make, seeds)

    def __getitem__(self, index):
        return [draw(self.image), draw(self.mask), draw(self.other)]


class ReseededPair(Pair):
    def __init__(self, make):
        super().__init__(make, (1, 2, 3))

    def set_epoch(self, epoch):
        for generator in (self.image, self.mask):
            seed_generator(generator, epoch)


@pytest.mark.parametrize("num_workers", [0, 1])
@pytest.mark.parametrize("kind", [Pair, ReseededPair])
@pytest.mark.parametrize("make", [random.Random, np.random.default_rng, np.random.RandomState, seeded_torch])
def test_generators_that_were_seeded_alike_stay_in_step(make, kind, num_workers):
    with make_loader(kind(make), own_generators="seed", collate_fn=list, num_workers=num_workers) as loader:
        samples = [sample for batch in [*loader, *loader] for sample in batch]
    assert all(image == mask != other for image, mask, other in samples)
    assert len({image for image, _, _ in samples}) == 24


def test_equal_generators_that_drift_apart_are_exact_in_parts_that_share_them():
    def make():
        first, second = random.Random(1), random.Random(1)

        def noise(index):
            return sum(first.random() for _ in range(index % 2 * 3)) + second.random()

        return ConcatDataset([Calling(noise, 2) for _ in range(6)]), {}

    require_exact(make)


def test_the_steps_of_a_seeded_albumentations_pipeline_are_independent():
    base = type("BasicTransform", (Noise,), {"__module__": "albumentations.core"})
    kinds = [type(name, (base,), {}) for name in ("Crop", "Flip")]
    image, mask = ([kind(lambda: random.Random(1)) for kind in order] for order in (kinds, kinds[::-1]))
    dataset = Calling(lambda index: [step(index) for step in (*image, *mask)])
    for crop, flip, mask_flip, mask_crop in next(iter(make_loader(dataset, own_generators="seed", collate_fn=list))):
        assert crop == mask_crop != flip == mask_flip


def test_a_dataset_may_be_named_as_a_trainer_is():
    require_exact(lambda: (type("DataLoader", (Calling,), {})(Noise()), {}), ranks=1)


@pytest.mark.parametrize("mode", ["warn", "seed"])
def test_spawning_generators_gives_a_warning(mode):
    parent = np.random.default_rng()
    with pytest.warns(UserWarning, match=r"calls spawn\(\)"):
        list(make_loader(Calling(lambda _: draw(parent.spawn(1)[0])), own_generators=mode))
