"""Windows at anchors that the user chose."""

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from planned_fetch import PaimonRows, PaimonWindows
from tests.paimon_tables import episodes, write_multimodal, write_table
from tests.sources.comparing import assert_same, values_of

SHUFFLED = episodes([4, 1, 5, 3]).take(np.random.default_rng(0).permutation(13))
REWARDS = SHUFFLED["reward"].to_pylist()
IDS = [row_id for row_id, reward in enumerate(REWARDS) if reward >= 100]


@pytest.fixture(scope="module", params=["tracked", "untracked"])
def opened(request, tmp_path_factory):
    """A table and a filter that lose the first episode, so that a row's id is not its place."""
    warehouse = tmp_path_factory.mktemp("anchors")
    if request.param == "untracked":
        return {"table": write_table(warehouse, SHUFFLED, commits=3), "where": "episode_index > 0"}
    table = write_multimodal(warehouse, SHUFFLED, commits=3)
    table.delete("episode_index = 0")
    return {"table": table}


@settings(max_examples=20)
@given(
    ids=st.lists(st.sampled_from(IDS), max_size=6),
    offsets=st.lists(st.integers(-2, 2), min_size=1, max_size=3),
    boundary=st.sampled_from(["pad", "drop"]),
)
def test_chosen_windows_are_those_of_the_whole_dataset_in_the_order_given(opened, ids, offsets, boundary):
    keywords = opened | {"frame_offsets": {"action": offsets}, "boundary": boundary}
    whole = {int(window["reward"]): window for window in PaimonWindows(**keywords)[:]}
    chosen = PaimonWindows(**keywords, anchor_row_ids=ids)
    assert_same(chosen[:], [whole[REWARDS[row_id]] for row_id in ids if REWARDS[row_id] in whole])


def test_only_chosen_anchors_must_be_complete(opened):
    keywords = opened | {"window_size": 2, "boundary": "error"}
    inner, last = REWARDS.index(203), REWARDS.index(204)
    assert values_of(PaimonWindows(**keywords, anchor_row_ids=pa.array([inner])), "reward") == [[203, 204]]
    with pytest.raises(ValueError, match="episode_index 2, frame_index 4 is incomplete"):
        PaimonWindows(**keywords, anchor_row_ids=[inner, last])


def test_the_anchors_and_their_order_are_part_of_the_identity(opened):
    choices = [IDS[:3], np.array(IDS[:3]), IDS[2::-1], IDS[1:4]]
    identities = [PaimonWindows(**opened, anchor_row_ids=ids).identity for ids in choices]
    assert identities[0] == identities[1]
    assert len(set(identities)) == 3


def test_without_row_tracking_an_id_is_an_index_of_the_unfiltered_rows(tmp_path):
    table = write_table(tmp_path, SHUFFLED, {"bucket": "2"}, commits=2, primary_keys=["reward"])
    dataset = PaimonWindows(table, anchor_row_ids=range(13))
    assert values_of(dataset, "reward") == [[reward] for reward in values_of(PaimonRows(table), "reward")]


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"anchor_row_ids": [IDS[0], REWARDS.index(0), -1]}, "2 of anchor_row_ids, such as .* are not among the 9"),
        ({"anchor_row_ids": IDS, "stride": 2}, "each choose the anchors"),
        ({"anchor_row_ids": [True, False]}, "flat sequence of integers, not bool"),
        ({"anchor_row_ids": set(IDS)}, "not set"),
    ],
)
def test_bad_anchors(opened, keywords, message):
    with pytest.raises((TypeError, ValueError), match=message):
        PaimonWindows(**opened, **keywords)
