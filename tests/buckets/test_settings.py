"""Credentials, regions and endpoints, and what a message may say of them."""

import json
import logging
import os
import pathlib
import subprocess
import sys
import traceback

import pytest
import torch

import optstate
import optstate.torch as ost
from support import servers
from support.buckets import command
from support.relay import Answer
from support.servers import KEY, SECRET

STATE = {"weight": torch.arange(5.0)}


def round_trip(url):
    ost.save(STATE, url)
    assert torch.equal(ost.read(url)["weight"], STATE["weight"])


@pytest.fixture
def no_variables(bucket, monkeypatch):
    for name in "AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_REGION", "AWS_ENDPOINT_URL":
        monkeypatch.delenv(name)


@pytest.mark.parametrize("by_process", [False, True])
def test_a_profile_gives_keys_region_and_endpoint(bucket, relay, no_variables, monkeypatch, tmp_path, by_process):
    (tmp_path / "keys").write_text(json.dumps({"Version": 1, "AccessKeyId": KEY, "SecretAccessKey": SECRET}))
    keys = f"aws_access_key_id = {KEY}\naws_secret_access_key = {SECRET}"
    source = f"credential_process = cat {tmp_path}/keys" if by_process else keys
    (tmp_path / "config").write_text(f"[profile run]\nregion = eu-north-1\nendpoint_url = {relay.endpoint}\n{source}\n")
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    monkeypatch.setenv("AWS_PROFILE", "run")
    round_trip(bucket.url)
    assert all("/eu-north-1/s3/" in request.headers["Authorization"] for request in relay.requests)


def test_expired_keys_are_fetched_again(bucket, relay, no_variables, monkeypatch, tmp_path):
    def write_keys(key):
        (tmp_path / "keys").write_text(f"[default]\naws_access_key_id = {key}\naws_secret_access_key = {SECRET}\n")

    write_keys("outdated")
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "keys"))
    monkeypatch.setenv("AWS_ENDPOINT_URL", relay.endpoint)
    expired = Answer(400, "ExpiredToken")
    relay.reset(lambda each: write_keys(KEY) or expired if "outdated" in each.headers["Authorization"] else None)
    round_trip(bucket.url)


def test_no_credentials_are_named(bucket, no_variables):
    with pytest.raises(optstate.StorageError, match="no AWS credentials were found; set AWS_ACCESS_KEY_ID"):
        optstate.open(bucket.url)


def test_a_missing_bucket_is_no_new_run(endpoint):
    with pytest.raises(optstate.StorageError, match=r"s3://absent/run: .*NoSuchBucket"):
        ost.CheckpointManager("s3://absent/run", sigterm=False).resume({})


def test_a_missing_checkpoint_is_named(bucket):
    with pytest.raises(optstate.Error, match=f"{bucket}/absent.* (not exist|no such)"):
        optstate.open(f"{bucket}/absent")


def test_a_dead_endpoint_is_named(bucket, monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{servers.free_port()}")
    monkeypatch.setenv("OPTSTATE_RETRIES", "0")
    with pytest.raises(optstate.StorageError, match="it refuses connections; check the endpoint"):
        optstate.open(bucket.url)


@pytest.mark.parametrize("quotes", [False, True], ids=["wrong-secret", "server-quotes-them"])
def test_no_message_or_log_has_a_credential(bucket, relay, monkeypatch, caplog, capfd, quotes):
    secrets = {"AWS_SECRET_ACCESS_KEY": "wrong-s3cr3t", "AWS_SESSION_TOKEN": "t0k3n", "AWS_ACCESS_KEY_ID": "AKIAK3Y"}
    for name, secret in secrets.items():
        monkeypatch.setenv(name, secret)
    relay.reset(lambda _: quotes and Answer(403, "SignatureDoesNotMatch", " ".join(secrets.values())))
    caplog.set_level(logging.DEBUG)
    with pytest.raises(optstate.StorageError, match=r"40[03]") as caught:
        ost.save(STATE, bucket.url)
    assert command("inspect", bucket) == 2
    said = "".join([*traceback.format_exception(caught.value), caplog.text, *capfd.readouterr()])
    assert [secret for secret in secrets.values() if secret in said] == []


def test_no_file_has_a_credential(bucket, endpoint):
    with ost.CheckpointManager(bucket.url, sigterm=False) as manager:
        manager.save(STATE, 1)
    stored = b"".join((bucket / name).read() for name in bucket.files())
    assert not any(each.encode() in stored for each in (KEY, SECRET, endpoint))


@pytest.mark.parametrize("url", ["s3://key:s3cr3t@test/a", "s3://key:s3/cr3t@test/a", "az://test/a?sig=s3cr3t"])
def test_a_url_with_credentials_is_refused_and_not_quoted(endpoint, capfd, url):
    for call in optstate.open, ost.read, ost.CheckpointManager, lambda url: ost.save(STATE, url):
        with pytest.raises(optstate.ArgumentError, match="environment variables") as caught:
            call(url)
        assert "cr3t" not in str(caught.value)
    assert command("inspect", url) == 2
    assert "cr3t" not in "".join(capfd.readouterr())


def test_a_url_that_pathlib_has_mangled_makes_no_local_folder(bucket, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(optstate.ArgumentError, match="pass a URL as a string"):
        ost.save(STATE, pathlib.Path(bucket.url))
    assert os.listdir() == []


@pytest.mark.parametrize("absent", ["obstore", "botocore"])
def test_without_the_extra_the_error_names_it(bucket, absent):
    program = f"import runpy, sys; sys.modules[{absent!r}] = None; runpy.run_module('optstate', run_name='__main__')"
    done = subprocess.run([sys.executable, "-c", program, "inspect", bucket.url], capture_output=True, text=True)
    assert done.returncode == 2 and "pip install 'optstate[cloud]'" in done.stderr


def test_a_store_that_ignores_conditions_says_which_guarantee_holds(endpoint, tmp_path, monkeypatch, recwarn):
    with servers.garage(tmp_path) as (other, keys):
        for name, value in {"AWS_ENDPOINT_URL": other, **keys}.items():
            monkeypatch.setenv(name, value)
        for _ in range(2):
            round_trip("s3://test/run")
    (warning,) = recwarn
    assert "ignores conditional writes. A kill still leaves the old checkpoint or the new one" in str(warning.message)


def test_a_store_that_keeps_conditions_gives_no_warning(bucket, relay, recwarn):
    round_trip(bucket.url)
    assert not recwarn
