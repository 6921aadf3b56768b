"""Tables whose catalog filters rows and masks columns."""

import json
import pickle

import pytest
from pypaimon.catalog.filesystem_catalog import FileSystemCatalog
from pypaimon.catalog.table_query_auth import TableQueryAuthResult

from planned_fetch import PaimonRows, PaimonWindows, Planner
from tests.paimon_tables import EVOLVING, append, episodes, write_table
from tests.sources.comparing import values_of

EPISODE = {"index": 0, "name": "episode_index", "type": "BIGINT"}
FIRST_EPISODE_HIDDEN = json.dumps(
    {
        "kind": "LEAF",
        "transform": {"name": "FIELD_REF", "fieldRef": EPISODE},
        "function": "GREATER_THAN",
        "literals": [0],
    }
)
IN_CAPITALS = json.dumps({"name": "UPPER", "inputs": [{"index": 4, "name": "task", "type": "STRING"}]})


@pytest.fixture
def rules(monkeypatch):
    """What the catalog answers. It allows no one to read `action`."""
    rules = {"filter": [FIRST_EPISODE_HIDDEN], "column_masking": {"task": IN_CAPITALS}}

    def auth_table_query(catalog, identifier, select):
        if select is None or "action" in select:
            raise PermissionError("action is not yours")
        return TableQueryAuthResult(**rules)

    monkeypatch.setattr(FileSystemCatalog, "auth_table_query", auth_table_query, raising=False)
    return rules


@pytest.mark.parametrize(("options", "keys"), [({}, []), (EVOLVING, []), ({"bucket": "1"}, ["reward"])])
def test_filters_and_masks_apply_and_are_part_of_the_identity(tmp_path, rules, options, keys):
    rows = episodes([2, 2])
    table = write_table(tmp_path, rows, options, primary_keys=keys)
    if keys:
        append(table, rows[1:])
    table = table.copy({"query-auth.enabled": "true"})

    dataset = PaimonRows(table, columns="task")
    assert values_of(pickle.loads(pickle.dumps(dataset)), "task") == ["TASK 100", "TASK 101"]
    assert len(PaimonRows(table, columns="reward", where="task = 'task 100'")) == 0
    assert values_of(PaimonWindows(table, columns="task", window_size=2), "task") == [["TASK 100", "TASK 101"]]
    with pytest.raises(PermissionError, match="action is not yours"):
        PaimonRows(table, columns="task", where="action IS NULL")

    rules["column_masking"] = None
    unmasked = PaimonRows(table, columns="task")
    assert values_of(unmasked, "task") == ["task 100", "task 101"]
    assert list(dataset.identity.differences(unmasked.identity)) == ["masks"]


def test_costs_come_only_from_a_column_that_was_authorized(tmp_path, rules):
    table = write_table(tmp_path, episodes([2, 2])).copy({"query-auth.enabled": "true"})
    dataset = PaimonRows(table, columns="frame_index")
    assert Planner(dataset, global_batch_size=2, lengths="frame_index").plan(0).token_count == 1
    with pytest.raises(ValueError, match="Add 'reward' to columns="):
        Planner(dataset, global_batch_size=2, costs="reward")
