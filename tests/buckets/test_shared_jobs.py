"""convert --job into a bucket."""

import json
import sys

import pytest
import torch

import optstate.torch as ost
from optstate._buckets.clouds import S3
from support.buckets import command, job
from support.paths import case_path
from support.relay import LOSE
from support.shared_jobs import CONVERSIONS, ZERO, contents, part


def convert(*words):
    sys.exit(command("convert", *words))


@pytest.mark.parametrize(("case", "name", "flags"), CONVERSIONS)
def test_the_parts_make_what_one_process_does(bucket, tmp_path, case, name, flags):
    assert command("convert", case_path(case), tmp_path / name, *flags) == 0
    for number in 1, 0:
        assert all(file.startswith(".") for file in bucket.files())
        assert command("convert", case_path(case), bucket / name, *flags, *part(number, 2)) == 0
    assert command("diff", tmp_path / name, bucket / name) == 0
    is_native = (name, flags) == ("out", [])
    assert is_native or {file: (bucket / file).read() for file in bucket.files()} == contents(tmp_path)


@pytest.mark.parametrize("target", ["native", "dcp"])
def test_parts_at_once_move_each_byte_once(bucket, relay, target):
    state = {f"t{number}": torch.randn(1 << 20) for number in range(16)}
    ost.save(state, (bucket / "in").url)
    relay.reset()
    parts = [job(convert, f"{bucket}/in", f"{bucket}/out", "--to", target, *part(each, 4)) for each in range(4)]
    for process in parts:
        process.start()
    assert [process.join() or process.exitcode for process in parts] == [0] * 4
    assert relay.moved_bytes <= 2.1 * (64 << 20)
    assert command("diff", bucket / "in", bucket / "out") == 0
    assert not any(file.startswith(".") for file in bucket.files())


@pytest.mark.parametrize("renewals", [0, 1])
def test_a_claim_may_be_renewed_or_released_while_it_is_read(bucket, relay, renewals):
    claim = bucket / ".out.unfinished-job-job-1+parts-lock/.optstate-conversion"
    fields = {"id": "other", "whole": "", "writing": "", "formats": []}
    claim.write(json.dumps(fields).encode())
    changes = [lambda: claim.write(json.dumps(fields | {"renewals": 1}).encode())] * renewals + [claim.remove]

    def change_first(request):
        if changes and request.method == "GET" and request.path.endswith("parts-lock/.optstate-conversion"):
            changes.pop(0)()

    relay.reset(change_first)
    assert command("convert", case_path(ZERO), bucket / "out", *part(0, 1)) == 0
    assert not changes and command("diff", case_path(ZERO), bucket / "out") == 0


@pytest.mark.parametrize("flags", [[], ["--to", "deepspeed", "--dp", 1]], ids=str)
def test_a_part_that_died_at_any_request_is_run_again_alone(bucket, relay, flags):
    again = []
    for number in range(0, 200, 3):
        words = [case_path(ZERO), f"{bucket}/{number}/out", *flags]
        assert command("convert", *words, *part(1, 2)) == 0
        process = job(convert, *words, *part(0, 2))
        relay.reset(lambda each, n=number, last=process: each.number == n and (last.kill() or LOSE))
        process.start()
        process.join()
        relay.reset()
        if process.exitcode == 0:
            break
        names = (bucket / str(number)).files()
        if "out/.optstate-conversion" in names or not any(name.startswith("out/") for name in names):
            again.append((words[1], job(convert, *words, *part(0, 2))))
    for _, process in again:  # together, since each may wait for two claims to expire
        process.start()
    assert [process.join() or process.exitcode for _, process in again] == [0] * len(again) != []
    assert all(command("diff", case_path(ZERO), out) == 0 for out, _ in again)


def test_a_file_too_large_for_one_copy_is_copied_in_parts(bucket, relay, tmp_path, monkeypatch):
    monkeypatch.setattr(S3, "largest_copy_bytes", 60_000_000)
    ost.save({"weight": torch.randn(16_000_000)}, tmp_path)
    assert command("convert", tmp_path, bucket / "out", *part(0, 1)) == 0
    assert relay.moved_bytes < 65_000_000
    assert command("diff", tmp_path, bucket / "out") == 0
