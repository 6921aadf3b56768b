"""Which of a step's units go to which rank. The counts differ by at most one. Every rank computes the same."""

import numpy as np

from planned_fetch.planning.keys import Indices
from planned_fetch.planning.units import Units

_NOBODY = -1
_MAX_ROUNDS = 16
# The pairs of units that one round of swaps may weigh, over all shares.
_SWAPS_PER_ROUND = 2**15


def contiguous(count: int, number: int, part_count: int) -> slice:
    each, extra = divmod(count, part_count)
    start = number * each + min(number, extra)
    return slice(start, start + each + (number < extra))


def assigned(units: Units, part_count: int) -> Indices:
    """For each unit, its share: by cost, else by block, else in order."""
    bounds = units.bounds()
    count = len(bounds) - 1
    part_count = min(part_count, count)
    if units.costs is not None:
        # Whole numbers, whose sums do not depend on the order of adding.
        scaled = np.rint(units.costs / (units.costs.max() or 1) * 2**32).astype(np.int64)
        return _balanced(np.add.reduceat(scaled, bounds[:-1]), part_count)
    each, extra = divmod(count, part_count)
    shares = np.arange(part_count).repeat(each + (np.arange(part_count) < extra))
    if units.lanes is None:
        return shares
    return shares[_by_block(units, count).ravel().argsort()]


def share_of_each(units: Units, step_size: int, number: int, part_count: int) -> Indices:
    """The units of one share, in each of many full steps without costs."""
    firsts = np.arange(0, units.unit_count, step_size)[:, None]
    order = np.arange(step_size)[None] if units.lanes is None or part_count == 1 else _by_block(units, step_size)
    own: Indices = firsts + np.sort(order[:, contiguous(step_size, number, part_count)])
    return own.ravel()


def _by_block(units: Units, step_size: int) -> Indices:
    """A row for each step. A block keeps its lane, so it stays with a rank or two while it is in the window."""
    assert units.lanes is not None
    firsts = units.bounds()[:-1]
    sources = [] if units.sources is None else [np.unique(units.sources[firsts], return_inverse=True)[1]]
    order: Indices = np.lexsort([column.reshape(-1, step_size) for column in (*sources, units.lanes[firsts])])
    return order


def _balanced(costs: Indices, part_count: int) -> Indices:
    members = _dealt(costs, part_count)
    held = np.where(members == _NOBODY, 0, costs[members])
    loads, floor = held.sum(1), max(-(-int(costs.sum()) // part_count), int(costs.max()))
    for round_number in range(_MAX_ROUNDS):
        if loads.max() <= floor + floor // 1000:
            break
        _swap(members, held, loads, round_number)
    shares, is_unit = np.empty_like(costs), members != _NOBODY
    shares[members[is_unit]] = is_unit.nonzero()[0]
    return shares


def _dealt(costs: Indices, part_count: int) -> Indices:
    """A row of units for each share. In each round the heaviest that are left go to the lightest shares."""
    heaviest_first = np.append((-costs).argsort(kind="stable"), np.full(-len(costs) % part_count, _NOBODY))
    rounds = heaviest_first.reshape(-1, part_count)
    members, loads = np.empty_like(rounds), np.zeros(part_count, np.int64)
    for row, units, amounts in zip(members, rounds, np.append(costs, 0)[rounds], strict=True):
        lightest_first = loads.argsort(kind="stable")
        row[lightest_first] = units
        loads[lightest_first] += amounts
    return members.T.copy()


def _swap(members: Indices, held: Indices, loads: Indices, round_number: int) -> None:
    """Pair heavy shares with light ones, and in each pair make the one exchange that evens them best."""
    part_count, width = members.shape
    by_load = loads.argsort(kind="stable")
    pairs = min(part_count // 2, max(_SWAPS_PER_ROUND // min(width, 32) ** 2, 1))
    heavy, light = by_load[::-1][:pairs], np.roll(by_load[:pairs], -(round_number // 2) * (round_number % 2))
    columns = np.arange(width)[round_number % -(-width // 32) :: -(-width // 32)]
    given, taken = held[heavy][:, columns], held[light][:, columns]
    gaps = loads[heavy] - loads[light]
    # An exchange with nobody would change the counts.
    given = np.where(members[heavy][:, columns] == _NOBODY, -(2**60), given)
    taken = np.where(members[light][:, columns] == _NOBODY, 2**60, taken)
    gaps_after = np.abs((gaps[:, None] - 2 * given)[:, :, None] + 2 * taken[:, None, :]).reshape(pairs, -1)
    best = gaps_after.argmin(1)
    helps = gaps_after[np.arange(pairs), best] < gaps
    ours, theirs = np.divmod(best[helps], len(columns))
    here, there = (heavy[helps], columns[ours]), (light[helps], columns[theirs])
    moved = held[here] - held[there]
    loads[here[0]] -= moved
    loads[there[0]] += moved
    held[here], held[there], members[here], members[there] = held[there], held[here], members[there], members[here]
