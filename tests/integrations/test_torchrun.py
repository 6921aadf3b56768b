"""examples/train_torchrun.py under the real torchrun, with `torch.distributed.checkpoint`."""

import json
import shutil
from collections import defaultdict

import pytest
import torch
import torch.distributed as dist
from torch import nn

from planned_fetch import DataLoader
from tests.datasets import AllRandomness, dcp, make_loader
from tests.examples.running import EXAMPLES
from tests.integrations import torchrun_jobs
from tests.integrations.torchrun import forking_torchrun, torchrun
from tests.integrations.torchrun_jobs import EPOCHS, GLOBAL_BATCH_SIZE, LENGTH
from tests.ranks import on_ranks


def run_job(name, folder, rank_count, *flags, launch=forking_torchrun, is_killed=False, **keywords):
    """The records of this run alone."""
    job = launch(rank_count, *flags, torchrun_jobs.__file__, name, folder, json.dumps(keywords))
    assert job.returncode == is_killed, job.stdout
    assert not is_killed or "SIGKILL" in job.stdout, job.stdout
    records = [json.loads(line) for line in (folder / "records").read_text().splitlines()]
    (folder / "records").unlink()
    return sorted(records, key=lambda record: record["rank"])


def global_batches(records):
    batches = defaultdict(list)
    for record in records:
        if "points" in record:
            batches[record["step"]] += record["points"]
    return dict(batches)


def passes_ended(records):
    return [record["ended_at"] for record in records if "ended_at" in record and record["rank"] == 0]


def weights_in(folder, rank=0):
    return torch.load(folder / f"weights-{rank}.pt", weights_only=True)


def assert_same_weights(ours, theirs):
    torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-6)


@pytest.fixture(scope="module")
def uninterrupted(tmp_path_factory):
    folder = tmp_path_factory.mktemp("uninterrupted")
    return folder, global_batches(run_job("train", folder, 2, micro_batches=2))


def test_ranks_and_micro_batches_train_as_one_plain_process_does(uninterrupted):
    from examples.train_torchrun import NoisyWaves

    folder, batches = uninterrupted
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(2, 32), nn.Tanh(), nn.Linear(32, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
    loader = make_loader(NoisyWaves(LENGTH), GLOBAL_BATCH_SIZE)
    whole = [batch for _ in range(EPOCHS) for batch in loader]
    for batch in whole:
        optimizer.zero_grad()
        nn.functional.mse_loss(model(batch["point"]), batch["height"]).backward()
        optimizer.step()
    assert batches == {step: batch["point"].tolist() for step, batch in enumerate(whole)}
    assert_same_weights(weights_in(folder), model.state_dict())


def test_a_killed_run_goes_on_with_three_ranks_and_then_one(uninterrupted, tmp_path):
    reference, expected = uninterrupted
    legs = [
        # Saved in mid-epoch, and killed a step later: that step is trained again.
        (2, {"fatal_moment": "after step 2", "micro_batches": 2}, range(3), []),
        # Saved at an epoch's last batch, inside the loop.
        (3, {"fatal_moment": "after step 7", "num_workers": 1}, range(2, 8), [4]),
        # So that epoch's pass is empty, and ends. Saved between epochs.
        (1, {"fatal_moment": "before epoch 2"}, range(0), [8]),
        (1, {"micro_batches": 3}, range(8, 12), [12]),
    ]
    for rank_count, options, steps, ends in legs:
        records = run_job("train", tmp_path, rank_count, is_killed="fatal_moment" in options, **options)
        assert global_batches(records) == {step: expected[step] for step in steps}
        assert passes_ended(records) == ends
    assert_same_weights(weights_in(tmp_path), weights_in(reference))


def test_max_restarts_recovers_by_itself(uninterrupted, tmp_path):
    reference, expected = uninterrupted
    records = run_job("train", tmp_path, 2, "--max-restarts=1", fatal_moment="after step 6", micro_batches=2)
    for attempt, steps in enumerate([range(7), range(6, 12)]):
        own = [record for record in records if record["attempt"] == attempt]
        assert global_batches(own) == {step: expected[step] for step in steps}
    for rank in range(2):
        torch.testing.assert_close(weights_in(tmp_path, rank), weights_in(reference), rtol=0, atol=0)


def test_a_changed_dataset_is_refused_on_every_rank(uninterrupted, tmp_path):
    folder = shutil.copytree(uninterrupted[0], tmp_path / "copy")
    records = run_job("train", folder, 2, frequency=3)
    assert [(record["rank"], record["position"]) for record in records] == [(0, 0), (1, 0)]
    assert all("identity" in record["refusal"] for record in records)


def test_the_example_runs_from_the_command_line(tmp_path):
    (tmp_path / "unfinished").mkdir()
    (tmp_path / "unfinished" / "__0_0.distcp").write_text("left by a kill in the middle of a save")
    job = torchrun(1, EXAMPLES / "train_torchrun.py", tmp_path, "--epochs=1")
    assert job.returncode == 0, job.stdout
    assert "Finished at step 63." in job.stdout
    assert [path.name for path in tmp_path.iterdir()] == ["epoch-000001-step-000000000063"]


@pytest.fixture(scope="module")
def without_a_process_group(tmp_path_factory):
    return run_job("load_without_a_process_group", tmp_path_factory.mktemp("groupless"), 2)


def test_ranks_are_found_without_a_process_group(without_a_process_group):
    assert [record["batches"] for record in without_a_process_group] == [[[0, 1], [4, 5]], [[2, 3], [6, 7]]]


def test_seeds_are_shared_without_a_process_group(without_a_process_group):
    first, second = without_a_process_group
    assert sorted(first["shuffled"] + second["shuffled"]) == list(range(40))
    assert first["seed"] == second["seed"]


def test_disagreement_is_reported_without_a_process_group(without_a_process_group):
    for record in without_a_process_group:
        assert "seed: 10 on rank 0; 11 on rank 1" in record["disagreement"]


def unseeded_drop_in(torch_seed):
    torch.manual_seed(torch_seed)
    batch_size = 6 // dist.get_world_size()
    return DataLoader(AllRandomness(30), batch_size, shuffle=True, process_group=dist.group.WORLD)


def draws_of(batches):
    return [list(zip(batch["index"].tolist(), batch["own"].tolist(), strict=True)) for batch in batches]


def save_drop_in_and_go_on(rank, folder):
    loader = unseeded_drop_in(rank)
    next(iter(loader))
    dcp().save({"loader": loader}, checkpoint_id=folder)
    return draws_of([*loader, *loader])


def load_drop_in_and_go_on(rank, folder):
    loader = unseeded_drop_in(100 + rank)
    dcp().load({"loader": loader}, checkpoint_id=folder)
    return draws_of([*loader, *loader])


def joined(shares):
    return [[draw for share in step for draw in share] for step in zip(*shares, strict=True)]


def test_the_drop_in_adopts_the_seed_of_a_distributed_checkpoint(tmp_path):
    expected = joined(on_ranks(2, save_drop_in_and_go_on, tmp_path))
    assert len(expected) == 9
    assert joined(on_ranks(3, load_drop_in_and_go_on, tmp_path)) == expected


def save_unstarted_drop_in_and_go_on(rank, folder):
    loader = unseeded_drop_in(rank)
    dcp().save({"loader": loader}, checkpoint_id=folder)
    return loader.state_dict(), draws_of([*loader, *loader])


def test_a_drop_in_saved_before_its_first_batch_has_the_seed_that_it_then_uses(tmp_path):
    states, shares = zip(*on_ranks(2, save_unstarted_drop_in_and_go_on, tmp_path), strict=True)
    assert joined(on_ranks(2, load_drop_in_and_go_on, tmp_path)) == joined(shares)
    assert states[0] == states[1]
