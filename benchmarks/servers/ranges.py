"""A web server for a folder, with ranges and ETags, whose connections can be made slow."""

import contextlib
import http.server
import os
import re
import sys
import time
import urllib.parse
from pathlib import Path
from typing import Any


class Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    server: "Server"

    def do_GET(self) -> None:
        self.serve()

    def serve(self, status: int | None = None, most: int | None = None, **changed: str) -> None:
        """Answers rightly, but for any status, length of body and headers that are given."""
        path = self.server.folder / urllib.parse.unquote(self.path.partition("?")[0][1:])
        if not path.is_file():
            return self.answer(404)
        with path.open("rb") as file:
            facts = os.fstat(file.fileno())
            headers = {"ETag": f'"{facts.st_ino}-{facts.st_mtime_ns}"'}
            if self.headers.get("If-Match", headers["ETag"]) != headers["ETag"]:
                return self.answer(412)
            begin, end = 0, facts.st_size
            if asked := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", "")):
                begin, end = int(asked[1]), min(int(asked[2]) + 1, end)
                headers["Content_Range"] = f"bytes {begin}-{end - 1}/{facts.st_size}"
                if begin >= end:
                    return self.answer(416)
            time.sleep(self.server.latency)
            headers["Content_Length"] = str(end - begin)
            self.answer(status or (206 if asked else 200), b"", **headers | changed)
            self.close_connection |= most is not None
            return self._send(file.fileno(), begin, end if most is None else min(end, begin + most))

    def answer(self, status: int, body: bytes = b"", **headers: str) -> None:
        """An empty header is left out."""
        self.send_response(status)
        for name, value in ({"Content_Length": str(len(body))} | headers).items():
            if value:
                self.send_header(name.replace("_", "-"), value)
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else body)

    def _send(self, file: int, begin: int, end: int) -> None:
        start, at = time.perf_counter(), begin
        while at < end and self.command != "HEAD":
            count = min(end - at, 1 << 19)
            # Before the bytes, so that none comes sooner than the rate allows.
            due = start + (at + count - begin) / self.server.rate
            time.sleep(max(0, due - time.perf_counter()))
            self.server.counts.append(count)
            at += os.sendfile(self.connection.fileno(), file, at, count) or count

    def log_message(self, *arguments: Any, **keywords: Any) -> None:
        pass

    def handle(self) -> None:
        with contextlib.suppress(ConnectionError):
            super().handle()


class Server(http.server.ThreadingHTTPServer):
    request_queue_size = 1024
    rate = float("inf")  #: Of each connection, in bytes a second.
    latency = 0.0  #: Before the first byte of each reply.

    def __init__(self, folder: Path, port: int = 0, handler: type[Handler] = Handler) -> None:
        super().__init__(("127.0.0.1", port), handler)
        self.folder = folder
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.counts: list[int] = []  #: Of the bytes of files that it has sent.


if __name__ == "__main__":
    slow = Server(Path(sys.argv[1]), int(sys.argv[2]))
    slow.rate, slow.latency = map(float, sys.argv[3:])
    slow.serve_forever()
