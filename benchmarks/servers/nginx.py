"""nginx on loopback."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

from .process import serving

CONFIG = """
daemon off; master_process off; pid nginx.pid; error_log stderr; events {{}}
http {{
  access_log off; client_body_temp_path t; proxy_temp_path t; fastcgi_temp_path t;
  uwsgi_temp_path t; scgi_temp_path t;
  server {{ listen 127.0.0.1:{port}; root {root}; {directives} }}
}}
"""


@contextlib.contextmanager
def run_nginx(
    program: str, port: int, folder: Path, root: Path, directives: str = "sendfile on;"
) -> Iterator[str]:
    """Serves `root`, and gives its URL. The server's own files go into the new `folder`."""
    folder.mkdir()
    (folder / "nginx.conf").write_text(CONFIG.format(port=port, root=root, directives=directives))
    with serving([program, "-p", str(folder), "-c", "nginx.conf"], port, folder / "log"):
        yield f"http://127.0.0.1:{port}"
