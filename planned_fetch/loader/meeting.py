"""Ranks meeting once, through torch's key-value store. Unlike a collective, it can time out and say who is missing."""

import datetime
import json
import logging
import os
import time
from collections.abc import Callable
from typing import Any

import torch.distributed

from planned_fetch.identity.description import digest
from planned_fetch.loader.ranks import Peers, has_process_group

# Some builds of torch lack the stores, and its type stubs do not export them.
dist: Any = torch.distributed
logger = logging.getLogger("planned_fetch")

_MAX_DEFAULT_WAIT_S = 300.0
_QUIET_WAIT_S = 20.0
_FAREWELL_WAIT_S = 5.0
_ALONE = "A loader that only some ranks use needs world_size=1, which is local and unchecked."


def can_meet(peers: Peers | None) -> bool:
    return peers is not None and (has_process_group() or os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True")


def meet(peers: Peers, purpose: str, offer: Any, decide: Callable[[dict[int, Any]], Any], wait_s: float | None) -> Any:
    """Every peer gives an offer, and gets what `decide` makes of them all on the leader. Both must suit JSON.

    If `decide` raises, every peer raises a `ValueError` with its message.
    """
    is_leader = peers.own_rank == peers.ranks[0]
    room = _gather(peers, purpose, offer, [str(rank) for rank in peers.ranks] if is_leader else ["verdict"], wait_s)
    if is_leader:
        _lead(room, peers, decide)
    verdict = json.loads(room.get("verdict"))
    room.add("informed", 1)
    if is_leader:
        # The store may live in this process, which an error is about to end.
        _wait(lambda: room.add("informed", 0) == len(peers.ranks), _FAREWELL_WAIT_S, "")
    if "error" in verdict:
        raise ValueError(verdict["error"])
    return verdict["result"]


def hear_leader(peers: Peers, purpose: str, offer: Any, wait_s: float | None) -> Any:
    """The leader's offer. The leader waits for nobody, so it may go first while the others are held at a barrier."""
    leader = str(peers.ranks[0])
    return json.loads(_gather(peers, purpose, offer, [leader], wait_s).get(leader))


def _gather(peers: Peers, purpose: str, offer: Any, awaited: list[str], wait_s: float | None) -> Any:
    """This meeting's part of the store, once it holds this rank's offer and the `awaited` keys."""
    store = _store()
    if wait_s is None:
        wait_s = min(_MAX_DEFAULT_WAIT_S, store.timeout.total_seconds())
    attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
    store = dist.PrefixStore(f"planned_fetch/{attempt}/{digest(str(list(peers.ranks)))}/{purpose}", store)
    # Peers meet in the same order, so each one's count of its meetings names the same one.
    room = dist.PrefixStore(str(store.add(f"turns/{peers.own_rank}", 1)), store)
    room.set(str(peers.own_rank), json.dumps(offer))
    if _wait(lambda: room.check(awaited), wait_s, f"Still waiting for the other ranks to {purpose}. {_ALONE}"):
        return room
    missing = [rank for rank in peers.ranks if not room.check([str(rank)])]
    # As if this had not happened, so that the peers' next meeting is also this rank's next.
    room.delete_key(str(peers.own_rank))
    store.add(f"turns/{peers.own_rank}", -1)
    raise TimeoutError(
        f"Rank {peers.own_rank} waited {wait_s:g} s for the ranks {missing or 'that gave up first'!s:.200} to "
        f"{purpose}. {_ALONE} If they are only slow, raise agreement_timeout."
    )


def _lead(room: Any, peers: Peers, decide: Callable[[dict[int, Any]], Any]) -> None:
    offers = map(json.loads, room.multi_get([str(rank) for rank in peers.ranks]))
    try:
        verdict = {"result": decide(dict(zip(peers.ranks, offers, strict=True)))}
    except Exception as error:
        verdict = {"error": str(error)}
    room.set("verdict", json.dumps(verdict))


def _store() -> Any:
    if has_process_group():
        return dist.distributed_c10d._get_default_store()
    # torchrun's agent has one, even for workers that never make a process group.
    address, port = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
    return dist.TCPStore(address, port, is_master=False, timeout=datetime.timedelta(seconds=_MAX_DEFAULT_WAIT_S))


def _wait(is_over: Callable[[], bool], wait_s: float, notice: str) -> bool:
    """By polling: the store's own wait cannot be interrupted, and logs a page of errors when it times out."""
    started = time.monotonic()
    while not is_over():
        waited_s = time.monotonic() - started
        if waited_s >= wait_s:
            return False
        if notice and waited_s >= _QUIET_WAIT_S:
            logger.warning(notice)
            notice = ""
        time.sleep(min(0.5, 0.002 + waited_s / 10))
    return True
