import contextlib
import dataclasses
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import boto3
import botocore.config

from .process import free_port, serving


@dataclasses.dataclass(frozen=True)
class Minio:
    endpoint: str
    region: str = "eu-west-3"
    key_id: str = "loopback-key-id"
    secret: str = "loopback/secret+key"

    @property
    def variables(self) -> dict[str, str]:
        return {
            "AWS_ENDPOINT_URL": self.endpoint,
            "AWS_DEFAULT_REGION": self.region,
            "AWS_ACCESS_KEY_ID": self.key_id,
            "AWS_SECRET_ACCESS_KEY": self.secret,
            "AWS_EC2_METADATA_DISABLED": "true",
        }

    def client(self, service: str = "s3") -> Any:
        config = botocore.config.Config(
            signature_version="s3v4" if service == "s3" else None,
            retries={"max_attempts": 10},
            proxies={},
        )
        session = boto3.Session(self.key_id, self.secret, region_name=self.region)
        return session.client(service, endpoint_url=self.endpoint, config=config)


@contextlib.contextmanager
def run_minio(program: str, folder: Path) -> Iterator[Minio]:
    port = free_port()
    minio = Minio(f"http://127.0.0.1:{port}")
    variables = {
        "PATH": os.environ["PATH"],
        "HOME": str(folder),
        "MINIO_ROOT_USER": minio.key_id,
        "MINIO_ROOT_PASSWORD": minio.secret,
        "MINIO_SITE_REGION": minio.region,
        "MINIO_BROWSER": "off",
        "MINIO_UPDATE": "off",
    }
    command = [program, "server", "--quiet", "--address", f"127.0.0.1:{port}", str(folder / "data")]
    with serving(command, port, folder / "log", variables):
        minio.client().list_buckets()  # retried until it is ready
        yield minio
