"""Stream servers on loopback. A frame's grey level gives its number."""

import socket
import subprocess
import time
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from io import BytesIO
from itertools import count
from pathlib import Path
from threading import Event, Thread

import av
import numpy as np
from PIL import Image

from tests.helpers import wait_for

STEP = 4


def grey(number):
    return np.full((48, 64, 3), STEP * (number % 60) + 8, np.uint8)


def number_of(image):
    return round((image.mean() - 8) / STEP)


@contextmanager
def camera(draw=grey, pause=0.01, per_connection=None, tls=None):
    """Serves Motion JPEG, as an IP camera does. Yields the server, with its `url` and `sent`."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.send_header("Content-Type", "multipart/x-mixed-replace; boundary=frame")
            self.end_headers()
            with suppress(OSError):
                for _ in range(per_connection) if per_connection else count():
                    Image.fromarray(draw(server.sent)).save(file := BytesIO(), "JPEG", quality=95)
                    head = f"--frame\r\nContent-Type: image/jpeg\r\nContent-Length: {file.tell()}"
                    self.wfile.write(f"{head}\r\n\r\n".encode() + file.getvalue() + b"\r\n")
                    server.sent += 1
                    time.sleep(pause)

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        server.url, server.sent = f"http://127.0.0.1:{server.server_port}/video", 0
        Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


@contextmanager
def rtsp_server(port, draw=grey, rate=25):
    """MediaMTX, with a stream at /cam that only viewer:hunter2 may read."""
    users = "[{user: any, permissions: [{action: publish}]}, "
    users += "{user: viewer, pass: hunter2, permissions: [{action: read}]}]"
    Path("mediamtx.yml").write_text(
        f"logLevel: error\nrtspAddress: 127.0.0.1:{port}\nrtspTransports: [tcp]\nrtmp: false\n"
        f"hls: false\nwebrtc: false\nsrt: false\nauthInternalUsers: {users}\npaths: {{cam: {{}}}}\n"
    )
    is_live, is_done = Event(), Event()

    def is_listening():
        with suppress(OSError), socket.create_connection(("127.0.0.1", port)):
            return True

    def publish():
        address = f"rtsp://127.0.0.1:{port}/cam"
        with av.open(address, "w", "rtsp", {"rtsp_transport": "tcp"}) as file:
            stream = file.add_stream("mpeg4", rate, {"g": "10", "qmax": "3"})
            stream.height, stream.width = draw(0).shape[:2]
            for number in count():
                file.mux(stream.encode(av.VideoFrame.from_ndarray(draw(number), "rgb24")))
                is_live.set()
                if is_done.wait(1 / rate):
                    return

    server = subprocess.Popen(["mediamtx", "mediamtx.yml"])
    publisher = Thread(target=publish, daemon=True)
    try:
        wait_for(is_listening)
        publisher.start()
        assert is_live.wait(30)
        yield f"rtsp://viewer:hunter2@127.0.0.1:{port}/cam"
    finally:
        is_done.set()
        publisher.join(10)
        server.kill()
        server.wait()
