"""Real S3 servers on loopback. Whatever uses them runs under scripts/offline."""

import contextlib
import json
import os
import socket
import subprocess
import time

from support.paths import ROOT

PROGRAMS = ROOT / ".tools/servers/bin"
KEY, SECRET = "testkey", "test/secret+9f8e7d6c"
VARIABLES = {
    "AWS_ACCESS_KEY_ID": KEY,
    "AWS_SECRET_ACCESS_KEY": SECRET,
    "AWS_REGION": "us-east-1",
    "AWS_EC2_METADATA_DISABLED": "true",
    "AWS_CONFIG_FILE": os.devnull,
    "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
}
BUCKETS = ("test", "other")


def require_offline():
    if [name for _, name in socket.if_nameindex() if name != "lo" and _is_up(name)]:
        raise RuntimeError("this must not be able to reach another host; run it under scripts/offline")


def _is_up(interface):
    return "UP" in subprocess.run(["ip", "-o", "link", "show", interface], capture_output=True, text=True).stdout


def forget_clouds():
    """Removes the user's own settings."""
    for name in list(os.environ):
        if name.startswith(("AWS_", "AZURE_", "GOOGLE_", "STORAGE_EMULATOR_")) or name.lower().endswith("_proxy"):
            del os.environ[name]


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def client_of(endpoint):
    """AWS's own client, which judges what ours has left in a bucket."""
    from botocore.config import Config
    from botocore.session import Session

    config = Config(retries={"total_max_attempts": 1}, request_checksum_calculation="when_required")
    keys = {"aws_access_key_id": KEY, "aws_secret_access_key": SECRET}
    return Session().create_client("s3", "us-east-1", endpoint_url=endpoint, config=config, **keys)


@contextlib.contextmanager
def serving(command, folder, is_ready, **variables):
    require_offline()
    with (folder / "log").open("w") as log:
        words = [str(word) for word in command]
        server = subprocess.Popen(words, cwd=folder, env=os.environ | variables, stdout=log, stderr=log)
    try:
        deadline = time.monotonic() + 90
        while True:
            with contextlib.suppress(Exception):
                is_ready()
                break
            assert server.poll() is None and time.monotonic() < deadline, (folder / "log").read_text()[-3000:]
            time.sleep(0.1)
        yield
    finally:
        server.kill()
        server.wait()


def _make_buckets(endpoint):
    client = client_of(endpoint)
    for bucket in BUCKETS:
        with contextlib.suppress(client.exceptions.BucketAlreadyOwnedByYou, client.exceptions.BucketAlreadyExists):
            client.create_bucket(Bucket=bucket)
        client.put_object(Bucket=bucket, Key="ready", Body=b"ready")


@contextlib.contextmanager
def minio(folder):
    """Yields the endpoint."""
    address = f"127.0.0.1:{free_port()}"
    command = [PROGRAMS / "minio", "server", "--address", address, "--certs-dir", "certs", "--quiet", "data"]
    quiet = dict.fromkeys(["MINIO_UPDATE", "MINIO_BROWSER", "MINIO_CALLHOME_ENABLE"], "off")
    keys = {"MINIO_ROOT_USER": KEY, "MINIO_ROOT_PASSWORD": SECRET}
    with serving(command, folder, lambda: _make_buckets(f"http://{address}"), **quiet, **keys):
        yield f"http://{address}"


@contextlib.contextmanager
def seaweedfs(folder, first_port=9000):
    """Yields the endpoint. It takes four ports from `first_port` on, and each of them plus 10,000."""
    keys = [{"accessKey": KEY, "secretKey": SECRET}]
    identity = {"name": "test", "actions": ["Admin", "Read", "Write", "List"], "credentials": keys}
    (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
    flags = {f"{part}.port": first_port + at for at, part in enumerate(["s3", "master", "volume", "filer"])}
    flags |= {"dir": ".", "ip": "127.0.0.1", "ip.bind": "127.0.0.1", "s3.port.iceberg": 0, "s3.config": "s3.json"}
    flags |= {"master.telemetry": "false", "master.peers": "none", "master.volumeSizeLimitMB": 1024, "volume.max": 32}
    command = [PROGRAMS / "weed", "server", "-s3", *(f"-{name}={value}" for name, value in flags.items())]
    endpoint = f"http://127.0.0.1:{first_port}"
    with serving(command, folder, lambda: _make_buckets(endpoint), TMPDIR=str(folder)):
        yield endpoint


@contextlib.contextmanager
def garage(folder):
    """It ignores the conditions of a put. Yields the endpoint, and the variables that hold its keys."""
    key, secret, address = "GK" + "1" * 24, "2" * 64, f"127.0.0.1:{free_port()}"
    (folder / "garage.toml").write_text(f"""
        metadata_dir = "meta"
        data_dir = "data"
        replication_factor = 1
        rpc_bind_addr = "127.0.0.1:{(port := free_port())}"
        rpc_public_addr = "127.0.0.1:{port}"
        rpc_secret = "{"3" * 64}"
        [s3_api]
        s3_region = "us-east-1"
        api_bind_addr = "{address}"
    """)
    program = [PROGRAMS / "garage", "--config", "garage.toml"]

    def tell(words):
        return subprocess.run([*program, *words.split()], cwd=folder, check=True, capture_output=True, text=True).stdout

    with serving([*program, "server"], folder, lambda: tell("status")):
        tell(f"layout assign --zone one --capacity 1G {tell('node id --quiet')[:16]}")
        tell("layout apply --version 1")
        tell("bucket create test")
        tell(f"key import --yes {key} {secret}")
        tell(f"bucket allow --read --write --key {key} test")
        yield f"http://{address}", {"AWS_ACCESS_KEY_ID": key, "AWS_SECRET_ACCESS_KEY": secret}
