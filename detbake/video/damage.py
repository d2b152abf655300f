"""Noticing lost frames. FFmpeg skips what it cannot parse, and says so only in its process-wide log."""

from pathlib import Path

import av
from av.container import InputContainer

from detbake.core.files import open_input
from detbake.video.framing import TRANSPORT_PACKETS, matroska_fault, transport_fault

_MOST_OVERHEAD = 128
"""The most bytes of headers between two packets of Matroska or FLV, with room to spare."""


class Damage:
    """Follows every packet of a container, and keeps the first sign of loss."""

    def __init__(self, container: InputContainer, video: av.VideoStream, rate: float) -> None:
        self._container, self._video, self._interval = container, video, 1 / rate
        self._is_matroska = "matroska" in container.format.name
        self._is_dense = self._is_matroska or container.format.name == "flv"
        self._end, self._packets = 0.0, 0
        self._position: int | None = None
        self.problem: str | None = None

    def note(self, frame: int) -> None:
        """Record damage near a frame, unless some was found earlier."""
        self.problem = self.problem or f"it is damaged near frame {frame}"

    def follow(self, packet: av.Packet, frame: int) -> None:
        """`frame` is the number of the next frame to come out."""
        if packet.stream is self._video:
            self._packets += packet.size > 0
            if packet.is_corrupt:
                self.note(frame)
        if packet.pts is None or not packet.time_base:
            return
        start = float(packet.pts * packet.time_base)
        if self._is_dense and packet.pos is not None:
            # A jump in time alone may be a still scene, and a jump in bytes alone an index or padding.
            skipped = 0 if self._position is None else packet.pos - self._position
            if skipped > _MOST_OVERHEAD and start > self._end + self._interval / 2:
                self.note(frame)
            size = packet.size + sum(extra.data_size for extra in packet.iter_sidedata())  # such as an alpha plane
            is_laced = self._position is not None and packet.pos < self._position  # several packets in one block
            self._position = (self._position if is_laced and self._position else packet.pos) + size
        self._end = max(self._end, start + float((packet.duration or 0) * packet.time_base))

    def verdict(self, path: Path | None) -> str | None:
        """What is wrong with a finished video, once its last packet has been followed. A download has no `path`."""
        container, size = self._container, self._container.size or 0
        duration = (container.duration or 0) / av.time_base
        # A container that counts its frames shows any loss; for the others, durations are only roughly right.
        slack = 0 if self._packets < self._video.frames else 1
        if self._end < duration - slack:
            return f"it is truncated at {self._end:.1f} of {duration:.1f} s"
        is_transport = container.format.name == "mpegts"
        if self.problem or not (is_transport or self._is_matroska):
            return self.problem
        if path is None or not path.is_file():
            is_cut = is_transport and size > 0 and all(size % n for n in TRANSPORT_PACKETS)
            return "it is truncated in the middle of a packet" if is_cut else None
        with open_input(path) as file:
            offset = (transport_fault if is_transport else matroska_fault)(file)
        return None if offset is None else f"it is damaged or truncated at byte {offset:,} of {size:,}"
