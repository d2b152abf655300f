"""Whether a file's own framing is whole. These formats count no frames, so nothing else shows every loss."""

import io
from typing import BinaryIO

TRANSPORT_PACKETS = (188, 192, 204)
"""Plain, with a camcorder's timestamps, and with error correction."""
_SYNC = b"\x47"
_PACKETS_A_READ = 4096
_SEGMENT, _CLUSTER, _CUES, _TAGS = 0x18538067, 0x1F43B675, 0x1C53BB6B, 0x1254C367


def matroska_fault(file: BinaryIO) -> int | None:
    """The offset of the first element that is malformed or overruns its parent or the file."""
    size, position = file.seek(0, io.SEEK_END), 0
    ends: list[int] = []
    segment_end = None
    while position < size and position != segment_end:  # padding may follow the segment
        file.seek(position)
        header = file.read(12)
        name_bytes = 9 - header[0].bit_length()  # leading zeros give the length of each of the two numbers
        length_bytes = 9 - header[name_bytes].bit_length() if name_bytes < min(5, len(header)) else 9
        if length_bytes > 8:
            return position
        name, start = int.from_bytes(header[:name_bytes], "big"), position + name_bytes + length_bytes
        unknown = (1 << 7 * length_bytes) - 1  # the length that a live recording gives its segment and clusters
        length = int.from_bytes(header[name_bytes : name_bytes + length_bytes], "big") & unknown
        is_entered = name in (_SEGMENT, _CLUSTER)
        end = start if is_entered and length == unknown else start + length
        if name in (_CUES, _TAGS) and end > size:
            return None  # they follow the last frame
        if (ends and end > ends[-1]) or (end > size and not is_entered):
            return position
        if is_entered and length != unknown:
            ends.append(end)
            segment_end = end if name == _SEGMENT else segment_end
        position = start if is_entered else end
        while ends and position == ends[-1]:
            ends.pop()
    return size if ends else None


def transport_fault(file: BinaryIO) -> int | None:
    """The offset of the first packet of an MPEG transport stream that lacks its sync byte or is cut short."""
    head = file.read(16 * max(TRANSPORT_PACKETS))
    layouts = ((size, first) for size in TRANSPORT_PACKETS for first in range(size))
    size, first = next(((size, first) for size, first in layouts if not head[first::size].strip(_SYNC)), (0, 0))
    if not size:
        return 0
    position = file.seek(first)
    while block := file.read(size * _PACKETS_A_READ):
        if missing := len(block[::size].lstrip(_SYNC)):
            return position + (len(block[::size]) - missing) * size
        if 0 < len(block) % size < TRANSPORT_PACKETS[0]:
            return position + len(block)
        position += len(block)
    return None
