"""LeRobot datasets on S3."""

import pytest
from torch.utils.data import default_collate

from planned_fetch import BlockShuffle, LeRobotWindows, PlannedSampleLoader, Planner
from tests.datasets import UNFORKED
from tests.lerobot_folders import TOP, assert_equal, samples_of, seconds, video, write
from tests.s3.server import filesystem

OFFSETS = {TOP: [-1, 0], "action": [0, 1]}


def opened(url, proxy, **options):
    options |= {"filesystem": filesystem(proxy.endpoint), "delta_timestamps": seconds(OFFSETS), "return_uint8": True}
    return LeRobotWindows(url, **options)


def video_requests(proxy):
    return [request for request in proxy.requests if request.path.endswith(".mp4")]


@pytest.mark.parametrize(
    ("version", "shuffle", "num_workers"), [("v3.0", True, 1), ("v2.1", BlockShuffle(window_blocks=2), 0)]
)
def test_an_epoch_fetches_its_frames_ahead_and_together(
    tmp_path, tmp_path_factory, proxy, upload, version, shuffle, num_workers
):
    expected = samples_of(write(tmp_path, [100] * 4, version), OFFSETS)
    dataset = opened(upload(), proxy, cache_dir=tmp_path_factory.mktemp("cache"))
    planner, before = Planner(dataset, global_batch_size=4, shuffle=shuffle), len(video_requests(proxy))
    with PlannedSampleLoader(dataset, planner, num_workers=num_workers, persistent_workers=False, **UNFORKED) as loader:
        batches = list(loader)
    assert_equal(batches, [default_collate([expected[index] for index in batch["index"]]) for batch in batches])
    assert len(video_requests(proxy)) - before < len(batches) / 2


def test_a_manifest_spares_every_request_for_meta_and_videos(tmp_path, proxy, upload):
    expected, url = samples_of(write(tmp_path), OFFSETS), upload()
    identity = opened(url, proxy, manifest=tmp_path / "manifest").identity
    proxy.requests.clear()
    dataset = opened(url, proxy, manifest=tmp_path / "manifest")
    assert not [request for request in proxy.requests if "/meta" in request.path or "/videos" in request.path]
    assert dataset.identity == identity
    assert_equal(dataset[:], expected)


def test_a_video_that_is_replaced(tmp_path, proxy, upload):
    write(tmp_path, [9])
    dataset = opened(upload(), proxy)
    next(tmp_path.rglob("*.mp4")).write_bytes(video(20, seed=5)[0])
    upload()
    with pytest.raises(ValueError, match=r"file-000\.mp4 has changed"):
        dataset[3]
