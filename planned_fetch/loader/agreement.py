"""The check that all ranks are about to deliver the same run."""

from collections import defaultdict
from typing import Any

from planned_fetch.checkpoint.state import Checkpoint
from planned_fetch.loader.meeting import meet
from planned_fetch.loader.ranks import Share

_MAX_LISTED = 4
_REMEDIES = {
    "seed": "Give every rank the same seed; shared_seed() draws one.",
    "step": "Load the checkpoint on every rank; rank 0's serves all.",
    "snapshot": "Open the table with **shared_snapshot(table).",
    "subset": "Seed the split the same on every rank.",
}


def agree(share: Share, start: Checkpoint, options: dict[str, int], *, seed_is_free: bool, wait_s: float | None) -> int:
    """Raise on every rank if any differs. Returns the seed, which for a rank whose own is free is the leader's."""
    assert share.peers is not None
    position = {"seed": start.seed, "step": start.step, "epoch": start.epoch}
    fields = position | dict(start.dataset.fields + start.plan.fields) | options
    offer = {"fields": fields | {"world_size": share.world_size}, "seed_is_free": seed_is_free, "rank": share.rank}
    return int(meet(share.peers, "start this loader", offer, _compare, wait_s))


def _compare(offers: dict[int, Any]) -> int:
    leaders_seed: int = next(iter(offers.values()))["fields"]["seed"]
    fields = {
        rank: offer["fields"] | ({"seed": leaders_seed} if offer["seed_is_free"] else {})
        for rank, offer in offers.items()
    }
    differences = {}
    for name in sorted(set().union(*fields.values())):
        ranks_by_value = defaultdict(list)
        for rank, own in fields.items():
            ranks_by_value[own.get(name, "not set")].append(rank)
        if len(ranks_by_value) > 1:
            values = [f"{value} on {_listing(ranks)}" for value, ranks in ranks_by_value.items()]
            differences[name] = f"  {name}: " + "; ".join(values[:_MAX_LISTED])
    if differences:
        remedies = [remedy for name, remedy in _REMEDIES.items() if name in differences]
        local = "For data that is each rank's own, pass world_size=1."
        raise ValueError("\n".join(["The ranks disagree on what to load.", *differences.values(), *remedies, local]))
    world_size = next(iter(fields.values()))["world_size"]
    if missing := sorted(set(range(world_size)) - {offer["rank"] for offer in offers.values()}):
        raise ValueError(f"No process has the share of {_listing(missing)}. Give each process its own rank=.")
    return leaders_seed


def _listing(ranks: list[int]) -> str:
    more = f" and {len(ranks) - _MAX_LISTED} more" if len(ranks) > _MAX_LISTED else ""
    return f"rank{'s' if len(ranks) > 1 else ''} {', '.join(map(str, ranks[:_MAX_LISTED]))}{more}"
