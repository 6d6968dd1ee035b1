"""Each test has a folder of its own on MinIO, or on the server that OPTSTATE_TEST_SERVER names."""

import multiprocessing
import os
import uuid

import pytest

from support import servers
from support.buckets import Folder
from support.relay import Relay

PRELOADED = ["optstate.torch", "optstate._buckets.bucket", "botocore.session", "torch._dynamo", "pytest"]
multiprocessing.set_forkserver_preload([*PRELOADED, "torch.distributed.checkpoint", "torch.distributed.fsdp"])


@pytest.fixture(scope="session")
def endpoint(tmp_path_factory):
    servers.forget_clouds()
    folder = tmp_path_factory.mktemp("server")
    worker = int(os.environ.get("PYTEST_XDIST_WORKER", "gw0").removeprefix("gw"))
    is_second = os.environ.get("OPTSTATE_TEST_SERVER") == "seaweedfs"
    with servers.seaweedfs(folder, 9000 + 10 * worker) if is_second else servers.minio(folder) as endpoint:
        os.environ.update(servers.VARIABLES, AWS_ENDPOINT_URL=endpoint)
        yield endpoint


@pytest.fixture(scope="session")
def judge(endpoint):
    return servers.client_of(endpoint)


@pytest.fixture
def bucket(judge):
    folder = Folder(judge, "test", uuid.uuid4().hex[:8])
    yield folder
    folder.clear()


@pytest.fixture
def relay(endpoint, monkeypatch):
    with Relay(endpoint) as relay:
        monkeypatch.setenv("AWS_ENDPOINT_URL", relay.endpoint)
        yield relay
