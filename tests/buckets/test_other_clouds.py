"""gs:// and az://, on mocks of their services."""

import base64

import pytest
import torch

import optstate
import optstate.torch as ost
from support.buckets import command
from support.cloud_mocks import Mock
from support.runs import marked, resumed, saved
from support.servers import free_port

KEY = base64.b64encode(b"the account's key").decode()


@pytest.fixture(params=["gs", "az"])
def cloud(request, endpoint, monkeypatch):
    with Mock(request.param) as mock:
        monkeypatch.setenv("STORAGE_EMULATOR_HOST", mock.endpoint)
        text = f"AccountName=account;AccountKey={KEY};BlobEndpoint={mock.endpoint}/account;"
        monkeypatch.setenv("AZURE_STORAGE_CONNECTION_STRING", text)
        mock.url = f"{request.param}://test"
        yield mock


def test_a_state_goes_there_and_on_to_another_cloud(cloud, bucket, recwarn):
    for _ in range(2):
        state = {"weight": torch.randn(7_000_000)}
        ost.save(state, f"{cloud.url}/native")
        assert command("convert", f"{cloud.url}/native", f"{cloud.url}/dcp", "--to", "dcp", "--force") == 0
        assert command("convert", f"{cloud.url}/dcp", bucket / "state.pt", "--force") == 0
        assert torch.equal(ost.read((bucket / "state.pt").url)["weight"], state["weight"])
        assert len(cloud.blobs) == 4
    assert not recwarn


def test_a_run_is_kept_and_resumed(cloud):
    assert resumed(f"{cloud.url}/run") == (0, None)
    saved(f"{cloud.url}/run", 1, 2, 3, keep=2)
    assert resumed(f"{cloud.url}/run") == (3, 3)
    assert {key.split("/")[1] for key in cloud.blobs} == {".optstate-run.turn", "step-00000002", "step-00000003"}


@pytest.mark.parametrize("overwrites", [False, True])
def test_the_service_is_given_the_commits_condition(cloud, overwrites):
    def let_another_job_commit(request):
        if request.command == "PUT" and request.key == "run/optstate.manifest":
            cloud.blobs.update({name.replace("other", "run"): blob for name, blob in others.items()})

    ost.save(marked(2), f"{cloud.url}/other")
    others = dict(cloud.blobs)
    if overwrites:
        ost.save(marked(0), f"{cloud.url}/run")
    cloud.before_answer = let_another_job_commit
    with pytest.raises(optstate.StorageError, match="another job saved there"):
        ost.save(marked(1), f"{cloud.url}/run")
    assert ost.read(f"{cloud.url}/run")["mark"] == 2


def test_azure_takes_a_signature_from_the_connection_string(endpoint, monkeypatch):
    with Mock("az") as mock:
        text = f"BlobEndpoint={mock.endpoint}/account;SharedAccessSignature=sv=2024-11-04&sig=s3cr3t"
        monkeypatch.setenv("AZURE_STORAGE_CONNECTION_STRING", text)
        paths = []
        mock.before_answer = lambda request: paths.append(request.path)
        ost.save(marked(1), "az://test/run")
    assert paths and all("sig=s3cr3t" in path for path in paths)


@pytest.mark.parametrize("scheme", ["gs", "az"])
def test_missing_credentials_are_named(endpoint, monkeypatch, tmp_path, scheme):
    closed = f"127.0.0.1:{free_port()}"  # in place of the metadata server
    variables = {"GCE_METADATA_HOST": closed, "GCE_METADATA_IP": closed, "AZURE_MSI_ENDPOINT": f"http://{closed}"}
    for name, value in {**variables, "HOME": str(tmp_path), "AZURE_STORAGE_ACCOUNT": "account"}.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(optstate.StorageError, match="no credentials could be had"):
        optstate.open(f"{scheme}://test/run")
