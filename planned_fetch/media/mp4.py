"""Reads frames of MP4 files by their times, from each file's own table of packets.

A demuxer finds packets by reading them, one request after another. With the table, a frame is a few byte ranges that
are known beforehand, so it can be fetched ahead and cached as any other bytes are.
"""

import contextlib
import functools
import hashlib
import itertools
import struct
from collections import OrderedDict
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from planned_fetch.io.cache import Cache
from planned_fetch.io.disk_cache import CacheItem, Entry, key_of
from planned_fetch.io.files import ByteRange, Files, Version
from planned_fetch.io.progress import mapped
from planned_fetch.io.scan import Contents, Record
from planned_fetch.media.video import MAX_IDLE_DECODERS, Pixels
from planned_fetch.util import Indices, size_text

if TYPE_CHECKING:
    from planned_fetch.media.video_decoder import Decoder

_MAX_HEADER_BYTES, _MAX_FRAMES = 2**28, 2**24
# A short video's whole header is within this much of its start, and then takes one request.
_HEADER_GUESS_BYTES = 2**16
_CONTAINERS = {b"moov", b"trak", b"edts", b"mdia", b"minf", b"stbl"}
# In a sample description, the boxes that set up the decoder come after this many bytes.
_DESCRIPTION_BYTES = 94
_REMUX = "Restore it, or write it again with `ffmpeg -i IN -c copy OUT.mp4`"


def scan(files: Files, path: str, version: Version) -> Contents:
    """Read the table of a file's first video track. Only its header is read.

    `offsets` and `sizes` have an entry for each packet, in decoding order. `times`, `packets` and `keyframes` have one
    for each frame, in order of time: its time in ticks, its own packet, and the packet that decoding starts at.
    """
    header = _read_header(files, path, version.size)
    try:
        contents = _table(header)
    except (ValueError, LookupError, ArithmeticError, struct.error) as error:
        cause = f"it has no {error.args[0].decode()} box" if isinstance(error, KeyError) else error
        raise ValueError(f"The header of the video {path} cannot be used: {cause}. {_REMUX}.") from error
    if (end := int((contents.arrays["offsets"] + contents.arrays["sizes"]).max())) > version.size:
        raise ValueError(f"The video {path} is truncated: it has {version.size} of its {end} bytes. Restore it.")
    return contents


class Moment(NamedTuple):
    """A time in one of an `Mp4Reader`'s videos."""

    video: int
    seconds: float


class Mp4Reader:
    """Fetches the packets of frames, and decodes them later, perhaps in another process.

    What `fetch` gives for a frame is uint32s (the video, the keyframe's packet, the number of packets, and their sizes)
    and then the packets, from the keyframe's to the frame's own. It is safe under threads and forks with no lock.
    """

    def __init__(self, files: Files, videos: Sequence[Record], tolerance_s: float, cache: Cache | None = None) -> None:
        self._files, self._videos, self._tolerance_s = files, videos, tolerance_s
        # If set, it keeps the bytes that decoders are set up from, which then come from one video for each setup.
        self.cache = cache
        self._first_by_setup = {record.values["setup"]: record for record in reversed(videos)}
        # By their setup, so one decoder serves all the files that were encoded alike. A thread takes one out to use it.
        self._idle: OrderedDict[str, list[Decoder]] = OrderedDict()

    def __reduce__(self) -> tuple[Any, ...]:
        return Mp4Reader, (self._files, self._videos, self._tolerance_s, self.cache)

    def warm(self) -> None:
        """Put into `cache` what decoders are set up from."""
        for record in self._first_by_setup.values() if self.cache else ():
            with contextlib.closing(self._new_decoder(record)) as decoder:
                decoder.read_packets(record.path, [], 0, [], False)

    def stored_bytes(self, moment: Moment) -> int:
        return sum(packet.length for packet in self._packets(moment)[1])

    def fetch(self, moments: Sequence[Moment]) -> list[bytes]:
        located = list(map(self._packets, moments))
        ranges = list({packet for _, packets in located for packet in packets})
        videos = [self._videos[number] for number in {moment.video for moment in moments}]
        try:
            data = dict(zip(ranges, self._files.read(ranges), strict=True))
        except (ValueError, FileNotFoundError):
            # A change is the true cause of any damage.
            self._require_unchanged(videos)
            raise
        self._require_unchanged(videos)
        fetched = []
        for moment, (keyframe, packets) in zip(moments, located, strict=True):
            head = np.array([moment.video, keyframe, len(packets), *(packet.length for packet in packets)], "<u4")
            fetched.append(b"".join([head.tobytes(), *(data[packet] for packet in packets)]))
        return fetched

    def decode(self, fetched: Sequence[bytes], is_depth: bool = False) -> list[Pixels]:
        """Decode frames that `fetch` gave. Those that follow the same keyframe take one sweep."""
        heads = [struct.unpack_from("<3I", each) for each in fetched]
        by_keyframe: dict[tuple[int, int], dict[int, bytes]] = {}
        for (video, keyframe, count), data in zip(heads, fetched, strict=True):
            by_keyframe.setdefault((video, keyframe), {})[keyframe + count - 1] = data
        pixels = {}
        for (video, keyframe), wanted in by_keyframe.items():
            record = self._videos[video]
            with self._decoder(record) as decoder:
                packets = _split(wanted[max(wanted)])
                pixels[video, keyframe] = decoder.read_packets(record.path, packets, keyframe, wanted, is_depth)
        return [pixels[video, keyframe][keyframe + count - 1] for video, keyframe, count in heads]

    def _packets(self, moment: Moment) -> tuple[int, list[ByteRange]]:
        """Return the number of the first packet that a frame needs, and where all of them are."""
        record = self._videos[moment.video]
        table, timescale = record.arrays, record.values["timescale"]
        times, ticks = table["times"], moment.seconds * timescale
        # With an integer, since NumPy would otherwise convert all the times.
        after = int(times.searchsorted(round(ticks) if abs(ticks) < 2**62 else 0))
        frame = min(max(after - 1, 0), min(after, len(times) - 1), key=lambda each: abs(int(times[each]) - ticks))
        if not abs((nearest := int(times[frame]) / timescale) - moment.seconds) <= self._tolerance_s:
            raise ValueError(
                f"A row needs the frame at {moment.seconds:.6f} s of {record.path}, but the nearest is at "
                f"{nearest:.6f} s, which is more than tolerance_s={self._tolerance_s} away. The timestamps do not "
                "match the video: leave that episode out, or raise tolerance_s."
            )
        needed = slice(int(table["keyframes"][frame]), int(table["packets"][frame]) + 1)
        extents = zip(table["offsets"][needed].tolist(), table["sizes"][needed].tolist(), strict=True)
        return needed.start, [ByteRange(record.path, *extent) for extent in extents]

    def _require_unchanged(self, videos: Sequence[Record]) -> None:
        mapped(Record.require_unchanged, videos, "Checking: {} videos", self._files.parallelism)

    def _new_decoder(self, record: Record) -> "Decoder":
        from planned_fetch.media.video_decoder import Decoder

        if (cache := self.cache) is None:
            return Decoder(ByteRange(record.path, 0, record.size), self._files.read, None)
        first = self._first_by_setup[record.values["setup"]]

        def load(wanted: ByteRange) -> Entry:
            with first.unchanged():
                return {"bytes": np.frombuffer(self._files.read([wanted])[0], np.uint8)}

        def read(ranges: Sequence[ByteRange]) -> list[bytes]:
            items = (CacheItem(key_of(first.cache_key, tuple(each)), functools.partial(load, each)) for each in ranges)
            return [cache.get_once(item)["bytes"].tobytes() for item in items]

        return Decoder(ByteRange(first.path, 0, first.size), read, None)

    @contextlib.contextmanager
    def _decoder(self, record: Record) -> Iterator["Decoder"]:
        setup = record.values["setup"]
        try:
            decoder = self._idle[setup].pop()
        except LookupError:
            decoder = self._new_decoder(record)
        try:
            yield decoder
        except BaseException:
            decoder.close()
            raise
        self._idle.setdefault(setup, []).append(decoder)
        # Another thread may empty it meanwhile.
        with contextlib.suppress(LookupError):
            while len(self._idle) > MAX_IDLE_DECODERS:
                evicted = self._idle.popitem(last=False)[1]
                while evicted:
                    evicted.pop().close()


def _split(fetched: bytes) -> list[memoryview]:
    (count,) = struct.unpack_from("<I", fetched, 8)
    ends = itertools.accumulate(struct.unpack_from(f"<{count}I", fetched, 12), initial=12 + 4 * count)
    return [memoryview(fetched)[start:end] for start, end in itertools.pairwise(ends)]


def _read_header(files: Files, path: str, size: int) -> memoryview:
    """Return what the moov box holds. It may come before or after the packets."""
    held, held_at, at = b"", 0, 0
    while at + 16 <= size:
        if at + 16 > held_at + len(held):
            [held], held_at = files.read([ByteRange(path, at, min(size - at, _HEADER_GUESS_BYTES))]), at
        name, start, length = _box_at(memoryview(held)[at - held_at :])
        if length < start or at + length > size:
            break
        if name == b"moov":
            if length > _MAX_HEADER_BYTES:
                raise ValueError(f"The video {path} has a header of over {size_text(_MAX_HEADER_BYTES)}. Split it.")
            if at + length > held_at + len(held):
                [held], held_at = files.read([ByteRange(path, at, length)]), at
            return memoryview(held)[at - held_at + start : at - held_at + length]
        at += length
    if held.startswith(b"version https://git-lfs"):
        raise ValueError(f"{path} is a Git LFS pointer, not the video itself. Fetch that with `git lfs pull`.")
    raise ValueError(f"The video {path} has no whole MP4 header: it is truncated, or of another format. {_REMUX}.")


def _box_at(data: memoryview) -> tuple[bytes, int, int]:
    """Return a box's name, where its content starts, and its whole length."""
    length, name = struct.unpack_from(">I4s", data)
    return (name, 16, struct.unpack_from(">Q", data, 8)[0]) if length == 1 else (name, 8, length)


def _boxes(data: memoryview) -> Iterator[tuple[bytes, memoryview]]:
    while len(data) >= 8:
        name, start, length = _box_at(data)
        if not start <= length <= len(data):
            raise ValueError(f"the box {name!r} has a wrong length")
        yield name, data[start:length]
        data = data[length:]


def _leaves(data: memoryview, containers: set[bytes] = _CONTAINERS) -> dict[bytes, memoryview]:
    """Return the first box of each name, at any depth."""
    found: dict[bytes, memoryview] = {}
    for name, content in _boxes(data):
        found = (_leaves(content, containers - {name}) if name in containers else {name: content}) | found
    return found


def _entries(box: memoryview, dtype: str, width: int = 1, start: int = 8) -> Indices:
    """Return the columns of a box's table. Its number of rows comes just before it."""
    (count,) = struct.unpack_from(">I", box, start - 4)
    return np.frombuffer(box, dtype, count * width, start).reshape(count, width).T.astype(np.int64)


def _expanded(runs: Indices | Sequence[Indices], total: int) -> Indices:
    """Repeat each value by its count. `runs` has the counts and the values."""
    counts, values = runs[0], runs[1]
    if counts.sum() != total:
        raise ValueError("its tables differ in their numbers of frames")
    return np.repeat(values, counts)


def _timescale(box: memoryview) -> int:
    return int(struct.unpack_from(">I", box, 20 if box[0] else 12)[0])


def _table(header: memoryview) -> Contents:
    movie = dict(_boxes(header))
    tracks = (_leaves(content) for name, content in _boxes(header) if name == b"trak")
    if (track := next((each for each in tracks if bytes(each[b"hdlr"][8:12]) == b"vide"), None)) is None:
        raise ValueError("it has no video track")
    if b"mvex" in movie:
        raise ValueError("the file is fragmented")
    offsets, sizes = _packet_extents(track)
    count, timescale = len(sizes), _timescale(track[b"mdhd"])
    durations = _expanded(_entries(track[b"stts"], ">u4", 2), count)
    times = durations.cumsum() - durations
    if b"ctts" in track:
        times += _expanded(_entries(track[b"ctts"], ">i4", 2), count)
    start, delay = _edit(track, timescale / _timescale(movie[b"mvhd"]))
    keyframes = _entries(track[b"stss"], ">u4")[0] - 1 if b"stss" in track else np.arange(count)
    keyframes = keyframes[times[keyframes].argsort()]
    # What is shown before the first keyframe cannot be decoded.
    packets = times.argsort()
    packets = packets[times[packets] >= max(start, times[keyframes[0]])]
    keyframes = keyframes[times[keyframes].searchsorted(times[packets], "right") - 1]
    if (keyframes > packets).any() or (keyframes < 0).any():
        raise ValueError("its keyframes are out of order")
    times = times[packets] + (delay - start)
    return Contents(
        {"timescale": timescale, "last_s": int(times[-1]) / timescale, "setup": _setup(track[b"stsd"])},
        {"offsets": offsets, "times": times}
        | {"sizes": sizes.astype("<u4"), "packets": packets.astype("<u4"), "keyframes": keyframes.astype("<u4")},
    )


def _packet_extents(track: Mapping[bytes, memoryview]) -> tuple[Indices, Indices]:
    """Return each packet's offset and size. Packets lie one after another in chunks, whose offsets are listed."""
    common_size, count = struct.unpack_from(">II", track[b"stsz"], 4)
    if not 0 < count <= _MAX_FRAMES:
        raise ValueError(f"it has {count:,} frames, and from 1 to {_MAX_FRAMES:,} can be read")
    sizes = np.full(count, common_size) if common_size else _entries(track[b"stsz"], ">u4", start=12)[0]
    [chunks] = _entries(track[b"co64"], ">u8") if b"co64" in track else _entries(track[b"stco"], ">u4")
    first_chunks, lengths, _ = _entries(track[b"stsc"], ">u4", 3)
    lengths = _expanded([np.diff(first_chunks, append=len(chunks) + 1).clip(0), lengths], len(chunks))
    before = sizes.cumsum() - sizes
    offsets = before + _expanded([lengths, chunks - before[lengths.cumsum() - lengths]], count)
    if offsets.min() < 0:
        raise ValueError("a packet lies outside the file")
    return offsets, sizes


def _edit(track: Mapping[bytes, memoryview], ticks_per_movie_tick: float) -> tuple[int, int]:
    """Return the track's time that is shown first, and after what delay."""
    if b"elst" not in track:
        return 0, 0
    box = track[b"elst"]
    edits = list(struct.iter_unpack(">Qqi" if box[0] else ">Iii", box[8:]))
    delay = edits.pop(0)[0] if edits and edits[0][1] == -1 else 0
    if len(edits) > 1:
        raise ValueError("its edit list joins several parts")
    return edits[0][1] if edits else 0, round(delay * ticks_per_movie_tick)


def _setup(description: memoryview) -> str:
    """Hash what a decoder is set up by, which is all of the sample description but the bit rate."""
    if struct.unpack_from(">I", description, 4) != (1,):
        raise ValueError("its parts are encoded in different ways")
    boxes = [name + content for name, content in _boxes(description[_DESCRIPTION_BYTES:]) if name != b"btrt"]
    return hashlib.sha256(b"".join([description[:_DESCRIPTION_BYTES], *boxes])).hexdigest()[:32]
