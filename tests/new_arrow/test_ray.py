"""examples/train_ray.py on a real, local Ray cluster. Every attempt of every run has new worker processes."""

import json
import os
import re
import runpy
import signal
import tempfile
from collections import defaultdict
from types import SimpleNamespace
from unittest import mock

import pytest
import ray.train
import torch
import torch.distributed as dist
from ray.train.torch import prepare_data_loader
from torch.utils import data

from examples import train_ray as example
from planned_fetch import DataLoader
from planned_fetch.integrations.ray import prepare_loader
from tests.datasets import Numbers, make_loader
from tests.examples.running import run_python
from tests.scripts import ROOT, python_path

pytestmark = pytest.mark.timeout(900)

# Four steps an epoch. The last has one sample, so that the second worker gets a filler.
LENGTH, GLOBAL_BATCH_SIZE, EPOCHS, SAVE_EVERY_STEPS = 19, 6, 3, 2
ATTEMPTS = [
    # Saved in mid-epoch, and killed a step later: that step is trained again.
    {"workers": 2, "killed": "after step 2", "steps": range(3), "passes_ended": []},
    # Saved at an epoch's last batch, inside the loop.
    {"workers": 2, "killed": "after step 7", "steps": range(2, 8), "passes_ended": [4]},
    # So that epoch's pass is empty, and ends. Saved between epochs.
    {"workers": 1, "killed": "before epoch 2", "steps": range(0), "passes_ended": [8]},
    {"workers": 1, "killed": None, "steps": range(8, 12), "passes_ended": [12]},
]


def record(folder, **entry):
    with (folder / "records").open("a") as file:
        file.write(json.dumps({"rank": ray.train.get_context().get_world_rank(), **entry}) + "\n")


class WatchedLoader(DataLoader):
    """Records what it delivers. It kills the last worker when the trainer comes back to it at the fatal moment."""

    folder = attempt = None

    def __iter__(self):
        self.reach(f"before epoch {self.epoch}")
        for inputs, targets in super().__iter__():
            samples = [] if any(self.last_plan.padding) else torch.cat([inputs, targets], dim=1).tolist()
            record(self.folder, attempt=self.attempt, step=self.last_plan.step, samples=samples)
            yield inputs, targets
            self.reach(f"after step {self.last_plan.step}")
        record(self.folder, attempt=self.attempt, ended_at=self.step)

    def reach(self, moment):
        if moment == ATTEMPTS[self.attempt]["killed"]:
            # Waits until Ray has taken note of the last checkpoint.
            ray.train.get_all_reported_checkpoints()
            dist.barrier()
            if dist.get_rank() == dist.get_world_size() - 1:
                os.kill(os.getpid(), signal.SIGKILL)
            dist.barrier()


def outcome_of(loader, **options):
    """Either an error, or the first batch and the step that a checkpoint would then hold."""
    try:
        batch = next(iter(prepare_data_loader(loader, **options)))
    except Exception as error:
        return {"error": str(error)}
    return {"batch": batch.tolist(), "step": loader.state_dict()["step"]}


def try_other_loaders():
    dataset = Numbers(8)
    sampler = data.DistributedSampler(dataset, shuffle=False)
    return {
        "planned": next(iter(prepare_loader(make_loader(dataset, 4, shuffle=False)))).tolist(),
        "local": next(iter(prepare_loader(DataLoader(dataset, 4, world_size=1)))).tolist(),
        "rebuilt_planned": outcome_of(make_loader(dataset, 4, shuffle=False)),
        "rebuilt_drop_in": outcome_of(DataLoader(dataset, 2)),
        "wrapped_planned": outcome_of(make_loader(dataset, 4, shuffle=False), add_dist_sampler=False),
        "wrapped_drop_in": outcome_of(DataLoader(dataset, 2, sampler=sampler)),
        "untouched": outcome_of(DataLoader(dataset, 2, sampler=sampler), move_to_device=False),
    }


def attempt_on_worker(config):
    folder, context = config["folder"], ray.train.get_context()
    attempt = len(list(folder.glob("attempt-*")))
    dist.barrier()
    (folder / f"attempt-{attempt}").touch()
    if attempt == 0:
        record(folder, tried=try_other_loaders())
    # Each worker of each attempt draws another seed, so the first has to be shared, and later adopted.
    torch.manual_seed(10 * attempt + context.get_world_rank())
    batch_size = GLOBAL_BATCH_SIZE // context.get_world_size()
    with WatchedLoader(example.NoisyLine(LENGTH), batch_size, shuffle=True, num_workers=attempt % 2) as loader:
        loader.folder, loader.attempt = folder, attempt
        model = example.train(prepare_loader(loader), EPOCHS, SAVE_EVERY_STEPS)
    torch.save(model.state_dict(), folder / "weights.pt")
    changed = DataLoader(example.NoisyLine(LENGTH, slope=4), batch_size, shuffle=True)
    example.train(prepare_loader(changed), EPOCHS, SAVE_EVERY_STEPS)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """One run serves all tests, since each of Ray's many processes takes seconds to start."""
    folder, errors = tmp_path_factory.mktemp("ray"), []
    with (
        mock.patch.dict(os.environ, PYTHONPATH=python_path(), RAY_TRAIN_HEALTH_CHECK_INTERVAL_S="0.1"),
        # Not under pytest's folder, whose path is too long for Ray's sockets.
        tempfile.TemporaryDirectory() as sockets,
        example.local_cluster(2, object_store_memory=2**27, _temp_dir=sockets),
    ):
        for attempt in ATTEMPTS[::2]:
            with pytest.raises(ray.train.TrainingFailedError) as failure:
                example.fit(attempt_on_worker, {"folder": folder}, folder / "run", attempt["workers"], max_failures=1)
            errors.append(str(failure.value))
    assert (folder / "weights.pt").exists(), errors
    records = sorted(map(json.loads, (folder / "records").read_text().splitlines()), key=lambda record: record["rank"])
    return SimpleNamespace(records=records, weights=torch.load(folder / "weights.pt"), last_error=errors[-1])


@pytest.fixture(scope="module")
def uninterrupted():
    """Of one plain process, which draws its seed as the first attempt's first worker does."""
    torch.manual_seed(0)
    loader = DataLoader(example.NoisyLine(LENGTH), GLOBAL_BATCH_SIZE, shuffle=True)
    return [batch for _ in range(EPOCHS) for batch in loader]


@pytest.mark.parametrize("attempt", range(len(ATTEMPTS)))
def test_each_attempt_goes_on_with_the_uninterrupted_runs_samples(run, uninterrupted, attempt):
    records = [record for record in run.records if record.get("attempt") == attempt]
    batches = defaultdict(list)
    for record in records:
        if "samples" in record:
            batches[record["step"]] += record["samples"]
    expected = ATTEMPTS[attempt]
    assert batches == {step: torch.cat(uninterrupted[step], dim=1).tolist() for step in expected["steps"]}
    ends = [record["ended_at"] for record in records if "ended_at" in record]
    assert ends == expected["passes_ended"] * expected["workers"]


def test_the_weights_are_the_uninterrupted_runs(run, uninterrupted):
    torch.manual_seed(0)
    model = torch.nn.Linear(1, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
    for inputs, targets in uninterrupted:
        optimizer.zero_grad()
        torch.nn.functional.mse_loss(model(inputs), targets).backward()
        optimizer.step()
    torch.testing.assert_close(run.weights, model.state_dict(), rtol=0, atol=1e-6)


def test_a_changed_dataset_is_refused(run):
    assert re.search(r"(?s)CheckpointMismatch.*identity", run.last_error)


@pytest.fixture
def tried(run):
    return [record["tried"] for record in run.records if "tried" in record]


def test_a_loader_is_sharded_unless_it_was_given_ranks(tried):
    assert [record["planned"] for record in tried] == [[0, 1], [2, 3]]
    assert [record["local"] for record in tried] == [[0, 1, 2, 3]] * 2


@pytest.mark.parametrize("case", ["rebuilt_planned", "rebuilt_drop_in"])
def test_prepare_data_loader_cannot_rebuild_our_loader_as_a_stock_one(tried, case):
    assert [list(record[case]) for record in tried] == [["error"]] * 2


@pytest.mark.parametrize("case", ["wrapped_planned", "wrapped_drop_in"])
def test_prepare_data_loader_cannot_take_a_batch_ahead_of_the_trainer(tried, case):
    assert ["prepare_loader" in record[case].get("error", "") for record in tried] == [True, True], tried[0][case]


def test_prepare_data_loader_works_where_it_neither_rebuilds_nor_wraps(tried):
    assert [record["untouched"] for record in tried] == [{"batch": [0, 1], "step": 1}, {"batch": [2, 3], "step": 1}]


def test_a_stock_loader_is_refused():
    with pytest.raises(TypeError, match=r"not torch\.utils"):
        prepare_loader(data.DataLoader(Numbers(8)))


def test_a_missing_ray_names_the_extra():
    program = """
import sys
sys.modules["ray"] = None
try:
    import planned_fetch.integrations.ray
except ImportError as error:
    print(error)
"""
    assert "planned-fetch[ray]" in run_python("-c", program)


def test_an_old_ray_is_refused_at_import():
    with (
        mock.patch.object(ray, "__version__", "2.40.0"),
        pytest.raises(ImportError, match=r"ray 2\.40\.0 is installed.* ray>=.*planned-fetch\[ray\]"),
    ):
        runpy.run_path(str(ROOT / "planned_fetch/integrations/ray.py"))
