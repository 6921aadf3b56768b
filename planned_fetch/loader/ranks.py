"""Which share of each step is this process's, and who its peers are."""

import os
from typing import Any

import attrs
import torch.distributed as dist

from planned_fetch.arguments import integer_in


@attrs.frozen
class Peers:
    """Processes that can meet, by their ranks in the whole job. The first one leads."""

    ranks: tuple[int, ...] | range
    own_rank: int


@attrs.frozen
class Share:
    """`rank` and `world_size` count distinct shares, so replicas have the same. Without `peers` it is unchecked."""

    rank: int
    world_size: int
    peers: Peers | None = None


def has_process_group() -> bool:
    return dist.is_available() and dist.is_initialized()


def whole_job() -> Peers | None:
    """From `torch.distributed`, else from torchrun's environment. None in a job of one process."""
    if has_process_group():
        rank, world_size = dist.get_rank(), dist.get_world_size()
    elif "RANK" in os.environ and "WORLD_SIZE" in os.environ:
        rank_text, size_text = os.environ["RANK"], os.environ["WORLD_SIZE"]
        if not (rank_text.isdigit() and size_text.isdigit() and int(rank_text) < int(size_text)):
            raise ValueError(
                f"The environment has RANK={rank_text!r} and WORLD_SIZE={size_text!r}, which is no rank of a job. "
                "Correct them, or pass rank= and world_size=."
            )
        rank, world_size = int(rank_text), int(size_text)
    else:
        return None
    return Peers(range(world_size), rank) if world_size > 1 else None


def as_process_group(group: Any) -> Any:
    """A process group, from itself or from one dimension of a `DeviceMesh`."""
    if group is None or (dist.is_available() and isinstance(group, dist.ProcessGroup)):
        return group
    if not hasattr(group, "mesh_dim_names"):
        raise TypeError(
            f"process_group must be a process group that this rank is in, or a dimension of a DeviceMesh, "
            f"not {group!r:.60}."
        )
    if group.ndim != 1:
        raise ValueError(
            f"The DeviceMesh has the dimensions {group.mesh_dim_names or group.ndim}. "
            'Pass the data-parallel one, as in mesh["dp"].'
        )
    return group.get_group()


def peers_in(group: Any) -> Peers | None:
    """The peers of a process group, or of the whole job for None."""
    if group is None:
        return whole_job()
    ranks = tuple(dist.get_process_group_ranks(group))
    return Peers(ranks, dist.get_rank()) if len(ranks) > 1 else None


@attrs.frozen(kw_only=True)
class Ranks:
    """The user's word on ranks. It is resolved late, since a loader is often built before the process group."""

    rank: int | None = None
    world_size: int | None = None
    group: Any = None
    replication: int = 1

    @classmethod
    def checked(cls, rank: int | None, world_size: int | None, group: Any, replication: int) -> "Ranks":
        if group is not None and (rank, world_size) != (None, None):
            raise ValueError("Give process_group, or rank and world_size, but not both.")
        if world_size is not None:
            world_size = integer_in(world_size, "world_size", 1)
            if rank is None and world_size > 1:
                raise ValueError(f"world_size={world_size} needs a rank. Or leave both out, to have them found.")
            rank = integer_in(0 if rank is None else rank, "rank", 0, world_size - 1)
        elif rank is not None:
            raise ValueError(f"rank={rank} needs a world_size. Or leave both out, to have them found.")
        replication = integer_in(replication, "replication", 1)
        ranks = cls(rank=rank, world_size=world_size, group=as_process_group(group), replication=replication)
        if ranks.are_given:
            ranks.resolve()
        return ranks

    @property
    def are_given(self) -> bool:
        return self.world_size is not None or self.group is not None

    def resolve(self) -> Share:
        if self.world_size == 1:
            return Share(0, 1)
        peers = peers_in(self.group)
        rank, size = (peers.ranks.index(peers.own_rank), len(peers.ranks)) if peers else (0, 1)
        if self.rank is not None and self.world_size is not None:
            # Of numbers that are not the job's own, nothing tells which processes they count.
            peers = peers if self.world_size == size else None
            rank, size = self.rank, self.world_size
        if size % self.replication:
            raise ValueError(f"replication={self.replication} does not divide the world size, which is {size}.")
        return Share(rank // self.replication, size // self.replication, peers)
