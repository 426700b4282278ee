import contextlib
import os
import shutil
import socket
import subprocess
import sysconfig
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path


def find_program(name: str) -> str | None:
    return shutil.which(name, path=f"{sysconfig.get_path('scripts')}:{os.environ['PATH']}")


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return int(listener.getsockname()[1])


@contextlib.contextmanager
def serving(
    command: Sequence[str], port: int, log: Path, variables: Mapping[str, str] | None = None
) -> Iterator[None]:
    """Runs a server, from when it listens on the port."""
    with log.open("wb") as output:
        server = subprocess.Popen(command, stdout=output, stderr=output, env=variables)
    try:
        for _ in range(1200):
            with socket.socket() as probe:
                if probe.connect_ex(("127.0.0.1", port)) == 0 or server.poll() is not None:
                    break
            time.sleep(0.05)
        if server.poll() is not None:
            raise OSError(f"{command[0]} did not start: {log.read_text()}")
        yield
    finally:
        server.kill()
        server.wait()
