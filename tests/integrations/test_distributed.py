"""Real ranks in a process group."""

import numpy as np
import pyarrow as pa
import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.utils.data import DistributedSampler

import planned_fetch
from planned_fetch import DataLoader, Planner, gather_results, shared_seed, shared_snapshot
from tests.datasets import AllRandomness, Numbers, indices_of, make_loader
from tests.ranks import on_ranks


def outcome(attempt):
    try:
        return attempt()
    except (ValueError, TimeoutError) as error:
        return f"{type(error).__name__}: {error}"


def epoch_of(loader):
    return [batch.tolist() for batch in loader]


def shares(rank):
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    pairs = [dist.new_group([0, 3]), dist.new_group([1, 2])]
    options = {
        "found": {},
        "replicated": {"replication": 2},
        "mesh": {"process_group": mesh["dp"]},
        "group": {"process_group": pairs[rank in (1, 2)]},
        "numbers": {"rank": rank // 2, "world_size": 2},
    }
    found = {name: epoch_of(make_loader(Numbers(8), 8, **given))[0] for name, given in options.items()}
    return found | {"whole mesh": outcome(lambda: make_loader(Numbers(8), process_group=mesh))}


def test_ranks_come_from_the_job_a_group_or_a_mesh():
    order = indices_of(Planner(8, global_batch_size=8, seed=7), 0)
    halves = order[:4], order[4:]
    for rank, found in enumerate(on_ranks(4, shares)):
        assert found["found"] == order[2 * rank : 2 * rank + 2]
        assert found["replicated"] == found["mesh"] == found["numbers"] == found["group"] == halves[rank // 2]
        assert 'mesh["dp"]' in found["whole mesh"]


def disagreements(rank):
    odd = rank == 2

    def resumed_on_one_rank():
        loader = make_loader(Numbers(12))
        loader.seek(int(odd))
        return loader

    def by_hand():
        loader = make_loader(Numbers(12), seed=7 + odd)
        return loader.fetch_samples(loader.planner.plan(0).for_rank(rank, 3).keys)

    loaders = {
        "seed": lambda: make_loader(Numbers(12), seed=7 + odd),
        "length": lambda: make_loader(Numbers(12 + odd)),
        "identity": lambda: make_loader(Numbers(12), identity="b" if odd else "a"),
        "global_batch_size": lambda: make_loader(Numbers(12), 4 + odd),
        "step": resumed_on_one_rank,
        "same rank": lambda: make_loader(Numbers(12), rank=0, world_size=3),
        "none": lambda: make_loader(Numbers(12), 12, shuffle=False),
    }
    return {name: outcome(lambda make=make: epoch_of(make())) for name, make in loaders.items()} | {
        "fetch": outcome(by_hand)
    }


def test_every_rank_raises_and_says_what_differs():
    for rank, found in enumerate(on_ranks(3, disagreements)):
        assert "seed: 7 on ranks 0, 1; 8 on rank 2" in found["seed"] == found["fetch"]
        assert "length: 12 on ranks 0, 1; 13 on rank 2" in found["length"]
        assert "identity: a on ranks 0, 1; b on rank 2" in found["identity"]
        assert "global_batch_size: 4 on ranks 0, 1; 5 on rank 2" in found["global_batch_size"]
        assert "Load the checkpoint on every rank" in found["step"]
        assert "No process has the share of ranks 1, 2" in found["same rank"]
        assert found["none"] == [list(range(4 * rank, 4 * rank + 4))]


def absences(rank):
    found = {}
    for lonely in (0, 1):
        if rank == lonely:
            found["alone"] = outcome(lambda: epoch_of(make_loader(Numbers(4), agreement_timeout=0.2)))
            found["local"] = epoch_of(make_loader(Numbers(4), shuffle=False, world_size=1))
            found["peek"] = list(make_loader(Numbers(4)).fetch_samples([planned_fetch.SampleKey(3)]).values())
        dist.barrier()
    loader = make_loader(Numbers(4), shuffle=False, agreement_timeout=60)
    found["together"] = epoch_of(loader)
    # After the one check, a rank needs nobody.
    found["later"] = [epoch_of(loader) for _ in range(3 * rank)]
    return found


def test_peers_that_never_arrive_give_a_timed_error_and_spoil_nothing():
    for rank, found in enumerate(on_ranks(2, absences)):
        assert found["alone"].startswith(f"TimeoutError: Rank {rank} waited 0.2 s for the ranks [{1 - rank}]")
        assert "world_size=1" in found["alone"]
        assert (found["local"], found["peek"]) == ([[0, 1, 2, 3]], [3])
        assert [found["together"], *found["later"]] == [[[2 * rank, 2 * rank + 1]]] * (1 + 3 * rank)


def evaluations(rank):
    found = []
    for options in ({}, {"micro_batches": 3}, {"replication": 3}, {"world_size": 1}):
        loader = make_loader(Numbers(10), **options)
        results = [
            (loader.last_plan, {"square": batch**2, "both": (batch.numpy(), [f"#{i}" for i in batch.tolist()])})
            for batch in loader
        ]
        gathered = gather_results(loader, results)
        found.append((gathered["square"].tolist(), gathered["both"][0].tolist(), gathered["both"][1]))
    loader = make_loader(Numbers(2))
    return found, gather_results(loader, [(loader.last_plan, batch) for batch in loader]).tolist()


def test_evaluation_counts_each_sample_once_in_dataset_order():
    expected = ([index**2 for index in range(10)], list(range(10)), [f"#{index}" for index in range(10)])
    assert on_ranks(3, evaluations) == [([expected] * 4, [0, 1])] * 3


def test_results_of_unequal_shape_are_listed_and_a_mean_is_refused():
    loader = make_loader(Numbers(3), 2, shuffle=False)
    results = [(loader.last_plan, np.zeros((len(batch), len(batch)))) for batch in loader]
    assert [entry.shape for entry in gather_results(loader, results)] == [(2,), (2,), (1,)]
    with pytest.raises(ValueError, match="one entry for each of the 1 keys"):
        gather_results(loader, [(loader.last_plan, torch.tensor(0.5))])


def seeds(rank):
    torch.manual_seed(rank)
    found = {"shared": shared_seed()}
    loader = DataLoader(AllRandomness(12), 3, shuffle=True, process_group=dist.group.WORLD, num_workers=1)
    batch = next(iter(loader))
    found |= {"state": loader.state_dict(), "batch": (batch["index"].tolist(), batch["python"].tolist())}
    found["sampler"] = epoch_of(DataLoader(Numbers(5), 2, sampler=DistributedSampler(Numbers(5), shuffle=False)))
    with pytest.warns(UserWarning, match="shuffles but is not sharded"):
        found["unsharded"] = sorted(epoch_of(DataLoader(Numbers(4), 4, shuffle=True))[0])
    return found


def test_ranks_share_rank_0s_seed():
    first, second = on_ranks(2, seeds)
    torch.manual_seed(0)
    assert first["shared"] == second["shared"] == shared_seed()
    assert first["state"] == second["state"]
    alone = make_loader(AllRandomness(12), 6, seed=first["state"]["seed"])
    batch = next(iter(alone))
    assert [a + b for a, b in zip(first["batch"], second["batch"], strict=True)] == [
        batch["index"].tolist(),
        batch["python"].tolist(),
    ]
    assert (first["sampler"], second["sampler"]) == ([[0, 1], [4]], [[2, 3], [4]])
    assert first["unsharded"] == second["unsharded"] == [0, 1, 2, 3]


def rows(*numbers):
    return pa.table({"number": list(numbers)})


def open_while_a_writer_commits(rank, table):
    from tests.paimon_tables import append

    found = {}
    for name, pin in [("latest", {}), ("shared", shared_snapshot(table))]:
        for opener in (0, 1):
            if rank == opener:
                dataset = planned_fetch.PaimonRows(table, **pin)
                append(table, rows(9))
            dist.barrier()
        found[name] = outcome(
            lambda dataset=dataset: [b["number"].tolist() for b in make_loader(dataset, shuffle=False)]
        )
    return found


def test_all_ranks_open_one_snapshot_while_a_writer_commits(tmp_path):
    from tests.paimon_tables import write_table

    for rank, found in enumerate(on_ranks(2, open_while_a_writer_commits, write_table(tmp_path, rows(5, 6)))):
        assert "snapshot: 1 on rank 0; 2 on rank 1" in found["latest"]
        assert "shared_snapshot" in found["latest"]
        assert found["shared"] == [[5 + rank]]


def test_sharing_before_there_is_a_process_group_is_explained(monkeypatch):
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(RuntimeError, match="init_process_group"):
        shared_seed()


def drifting_apart(rank):
    def after(change):
        loader = make_loader(Numbers(16), agreement_timeout=60)
        next(iter(loader))
        change(loader)
        return outcome(lambda: len(epoch_of(loader)))

    def by_hand():
        torch.manual_seed(rank)
        loader = DataLoader(Numbers(16), 2, shuffle=True, process_group=dist.group.WORLD)
        loader.fetch_samples(loader.planner.plan(0).for_rank(rank, 2).keys)
        return loader.state_dict()

    return [
        after(lambda loader: None),
        after(lambda loader: rank and loader.seek(2)),
        after(lambda loader: loader.load_state_dict(loader.state_dict() | {"step": 4, "epoch": rank})),
        outcome(by_hand),
    ]


def test_ranks_agree_again_after_a_break_or_a_load():
    first, second = on_ranks(2, drifting_apart)
    for alike, sought, loaded, by_hand in (first, second):
        assert alike == 3
        assert "step: 1 on rank 0; 2 on rank 1" in sought
        assert "epoch: 0 on rank 0; 1 on rank 1" in loaded
        assert by_hand == first[-1] | {"step": 1}


def test_results_that_do_not_cover_the_epoch_get_a_warning():
    loader = make_loader([(index, str(index)) for index in range(6)], 2, shuffle=False)
    next(iter(loader))
    with pytest.warns(UserWarning, match="only 4 of an epoch's 6"):
        assert gather_results(loader, [(loader.last_plan, names) for _, names in loader]) == list("2345")
