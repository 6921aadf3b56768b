"""Which timestamp each frame of a video has, and where decoding can start."""

from collections.abc import Callable
from typing import Any

import attrs
import numpy as np

from planned_fetch.planning.keys import Indices

# In these, a packet is one frame and has its true timestamp. Anything else is decoded to find out.
_PLAIN_CONTAINERS = {"mp4", "matroska"}
_PLAIN_CODECS = {"h264", "hevc", "av1", "vp9", "mjpeg"}


@attrs.frozen(kw_only=True, eq=False)
class Timeline:
    length: int
    # Each frame's timestamp, rising. None if they do not tell frames apart, which can then only be counted.
    times: Indices | None
    # The numbers of the frames that a seek can go to, rising.
    keyframes: Indices


def timeline_of(rewound: Callable[[], Any]) -> Timeline:
    """`rewound` gives the video's stream, at its start."""
    stream = rewound()
    formats = stream.container.format.name.split(",")
    if stream.codec_context.codec.canonical_name in _PLAIN_CODECS and _PLAIN_CONTAINERS.intersection(formats):
        timeline = _from_packets(stream)
        if timeline is not None:
            return timeline
        stream = rewound()
    frames = [(frame.pts, frame.key_frame) for frame in stream.container.decode(stream)]
    # Timestamps that a container had to guess may come out otherwise after a seek.
    return _timeline(frames if _PLAIN_CONTAINERS.intersection(formats) else [(None, False)] * len(frames))


def _from_packets(stream: Any) -> Timeline | None:
    """None unless the packets are shown to stand for the frames."""
    packets: list[tuple[int, bool]] = []
    first_decoded: list[Any] = []
    for packet in stream.container.demux(stream):
        if packet.size and packet.pts is None:
            return None
        # An edit list hides some packets, which are there only for others to refer to.
        if packet.size and not packet.is_discard:
            packets.append((packet.pts, packet.is_keyframe))
        first_decoded = first_decoded or packet.decode()
    timeline = _timeline(sorted(packets))
    # A video that was cut may begin with packets that cannot be decoded.
    if timeline.times is None or not first_decoded or not packets or first_decoded[0].pts != timeline.times[0]:
        return None
    return timeline


def _timeline(frames: list[Any]) -> Timeline:
    """From the timestamp of each frame and whether it is a keyframe."""
    times = [time for time, _ in frames]
    if None in times or (np.diff(times) <= 0).any():
        return Timeline(length=len(frames), times=None, keyframes=np.empty(0, np.int64))
    keyframes = np.flatnonzero([is_keyframe for _, is_keyframe in frames])
    return Timeline(length=len(frames), times=np.array(times, np.int64), keyframes=keyframes)
