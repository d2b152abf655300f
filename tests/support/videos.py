"""Small videos, and a camera that serves one over RTSP on loopback."""

import base64
import re
import socket
import struct
import threading
import time
from contextlib import suppress
from fractions import Fraction

import av
import numpy as np

from detbake.images.scenes import make_scene

MILLISECOND = Fraction(1, 1000)


def scene(number, size=(192, 256)):
    return make_scene(size, number // 3).pixels


def write_video(path, times, size=(192, 256), turn=0, codec="libx264", **options):
    """Frames at `times` in milliseconds. With `turn`, they are stored on their side, as a phone stores them."""
    with av.open(path, "w", options=options) as container:
        stream = container.add_stream(codec, 25, {"crf": "12", "g": "10"})
        stream.codec_context.height, stream.codec_context.width = size[::-1] if turn % 180 else size
        stream.codec_context.pix_fmt = "yuv444p" if size[1] % 2 else "yuv420p"
        stream.time_base = stream.codec_context.time_base = MILLISECOND
        if turn:
            stream.set_display_rotation(turn)
        for number, milliseconds in enumerate(times):
            frame = av.VideoFrame.from_ndarray(np.rot90(scene(number, size), -turn // 90).copy(), "rgb24")
            frame.pts, frame.time_base = milliseconds, MILLISECOND
            container.mux(stream.encode(frame))
        container.mux(stream.encode(None))
    return path


class Camera:
    """Sends 50 frames a second, wants a password, and hangs up after `frames` of them."""

    PASSWORD = "s3cr3t"

    def __init__(self, frames=10**6):
        self._listener, self._frames, self.connections = socket.create_server(("127.0.0.1", 0)), frames, 0
        self.host = f"127.0.0.1:{self._listener.getsockname()[1]}"
        self.address = f"rtsp://admin:{self.PASSWORD}@{self.host}/live?token={self.PASSWORD}"
        threading.Thread(target=self._accept, daemon=True).start()

    def close(self):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _accept(self):
        with suppress(OSError):
            while True:
                with self._listener.accept()[0] as connection, suppress(OSError):
                    if self._negotiate(connection):
                        self.connections += 1
                        self._play(connection)

    def _negotiate(self, connection):
        session = "v=0\r\ns=camera\r\nm=video 0 RTP/AVP 96\r\na=rtpmap:96 H264/90000\r\na=control:track\r\n"
        while request := connection.recv(4096).decode():
            is_known = base64.b64encode(f"admin:{self.PASSWORD}".encode()).decode() in request
            body = session * (is_known and request.startswith("DESCRIBE"))
            headers = [
                "RTSP/1.0 200 OK"
                if is_known
                else 'RTSP/1.0 401 Unauthorized\r\nWWW-Authenticate: Basic realm="camera"',
                re.search(r"CSeq: \d+", request)[0],
                "Session: 1\r\nTransport: RTP/AVP/TCP;unicast;interleaved=0-1",
                f"Content-Length: {len(body)}\r\n\r\n{body}",
            ]
            connection.sendall("\r\n".join(headers).encode())
            if is_known and request.startswith("PLAY"):
                return True
        return False

    def _play(self, connection):
        encoder, sequence = av.CodecContext.create("libx264", "w"), 0
        encoder.height, encoder.width, encoder.pix_fmt, encoder.framerate = 192, 256, "yuv420p", 50
        encoder.options, encoder.thread_count = {"tune": "zerolatency", "preset": "ultrafast", "g": "10"}, 1
        for number in range(self._frames):
            (packet,) = encoder.encode(av.VideoFrame.from_ndarray(scene(number), "rgb24"))
            units = re.split(b"\0?\0\0\1", bytes(packet))[1:]
            for unit in units:
                header = struct.pack(
                    ">BBHII", 0x80, 96 | 0x80 * (unit is units[-1]), sequence % 65536, number * 1800, 1
                )
                connection.sendall(struct.pack(">cBH", b"$", 0, len(header + unit)) + header + unit)
                sequence += 1
            time.sleep(0.02)
