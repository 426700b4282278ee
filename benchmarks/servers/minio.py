import base64
import contextlib
import dataclasses
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import boto3
import botocore.config

from .process import free_port, serving

KMS_KEY = "loopback-key"


@dataclasses.dataclass(frozen=True)
class Minio:
    endpoint: str
    ca_bundle: str | None = None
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
        } | ({"AWS_CA_BUNDLE": self.ca_bundle} if self.ca_bundle else {})

    def client(self, service: str = "s3") -> Any:
        config = botocore.config.Config(
            signature_version="s3v4" if service == "s3" else None,
            retries={"max_attempts": 10},
            proxies={},
        )
        session = boto3.Session(self.key_id, self.secret, region_name=self.region)
        return session.client(
            service, endpoint_url=self.endpoint, config=config, verify=self.ca_bundle
        )

    def session(self) -> Any:
        """Temporary credentials, as STS gives them."""
        role = "arn:aws:iam::0:role/any"
        return self.client("sts").assume_role(RoleArn=role, RoleSessionName="any")["Credentials"]


@contextlib.contextmanager
def run_minio(program: str, folder: Path, certificates: Path | None = None) -> Iterator[Minio]:
    """With a folder that holds public.crt and private.key, the server speaks TLS."""
    port = free_port()
    minio = Minio(f"http://127.0.0.1:{port}")
    if certificates:
        minio = Minio(f"https://127.0.0.1:{port}", str(certificates / "public.crt"))
    variables = {
        "PATH": os.environ["PATH"],
        "HOME": str(folder),
        "MINIO_ROOT_USER": minio.key_id,
        "MINIO_ROOT_PASSWORD": minio.secret,
        "MINIO_SITE_REGION": minio.region,
        "MINIO_BROWSER": "off",
        "MINIO_UPDATE": "off",
        "MINIO_KMS_SECRET_KEY": f"{KMS_KEY}:{base64.b64encode(os.urandom(32)).decode()}",
    }
    command = [program, "server", "--quiet", "--address", f"127.0.0.1:{port}", str(folder / "data")]
    command += ["--certs-dir", str(certificates)] if certificates else []
    with serving(command, port, folder / "log", variables):
        minio.client().list_buckets()  # retried until it is ready
        yield minio
