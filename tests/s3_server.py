"""A SeaweedFS server on loopback."""

import json
import socket
from contextlib import ExitStack, contextmanager, suppress

import pytest
import s3fs
from daemons import Daemons, wait_until

PORT_FLAGS = [f"-{service}.port{kind}" for service in ("s3", "master", "volume", "filer") for kind in ("", ".grpc")]


def find_free_ports(count):
    with ExitStack() as stack:
        return [stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]


def create_bucket(port):
    with suppress(OSError), socket.create_connection(("127.0.0.1", port)):
        s3fs.S3FileSystem().makedirs("data", exist_ok=True)
        return s3fs.S3FileSystem().pipe_file("data/ready", b"1") or True


@contextmanager
def serve_s3(directory):
    """Yield the URL of an empty bucket. This process and its children get the server's address and credentials."""
    ports = find_free_ports(len(PORT_FLAGS))
    identity = {"name": "test", "credentials": [{"accessKey": "test", "secretKey": "test"}], "actions": ["Admin"]}
    (config := directory / "s3.json").write_text(json.dumps({"identities": [identity]}))
    variables = {"AWS_ACCESS_KEY_ID": "test", "AWS_SECRET_ACCESS_KEY": "test", "AWS_EC2_METADATA_DISABLED": "true"}
    flags = ["-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-dir=.", "-master.volumeSizeLimitMB=64", "-volume.max=32"]
    flags += ["-volume.minFreeSpace=0", "-s3", f"-s3.config={config}", "-s3.port.iceberg=0", "-master.telemetry=false"]
    s3fs.S3FileSystem.clear_instance_cache()
    with Daemons(directory / "weed") as daemons, pytest.MonkeyPatch.context() as patch:
        for name, value in (variables | {"AWS_ENDPOINT_URL": f"http://127.0.0.1:{ports[0]}"}).items():
            patch.setenv(name, value)
        daemons.start("weed", "server", *flags, *map("{}={}".format, PORT_FLAGS, ports))
        wait_until(lambda: create_bucket(ports[0]))
        yield "s3://data"
    s3fs.S3FileSystem.clear_instance_cache()
