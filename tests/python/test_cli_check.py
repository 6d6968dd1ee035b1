"""`optstate diff`, `verify` and `latest`."""

import shutil

import pytest
import torch

from support.cli import optstate
from support.paths import case_names, case_path

ZERO2 = case_path("deepspeed-zero2-bf16-dp3")
MARK = torch.full([64], 1234.5)


@pytest.fixture
def diff(tmp_path):
    def run(a, b, *flags, status):
        torch.save(a, tmp_path / "a.pt")
        torch.save(b, tmp_path / "b.pt")
        return optstate("diff", "a.pt", "b.pt", *flags, status=status, cwd=tmp_path).stdout.splitlines()

    return run


def flip_bit(path, tensor):
    data = bytearray(path.read_bytes())
    data[data.index(tensor.numpy().tobytes()) + 9] ^= 1
    path.write_bytes(data)


def test_diff_says_how_each_name_differs(diff):
    large = torch.zeros(3, 2_000_000)
    changed = large.clone()
    changed[1, 5], changed[2, 1_999_999] = 0.25, -2
    a = {"large": large, "dtype": MARK, "shape": MARK, "kind": 1, "lr": 0.1, "left": 1, "same": MARK}
    b = {"large": changed, "dtype": MARK.half(), "shape": MARK[None], "kind": MARK, "lr": 0.2, "right": 1, "same": MARK}
    assert diff(a, b, status=1) == [
        "large: 2 of 6000000 elements differ, by at most 2, first at [1, 5]",
        "dtype: F32 [64] against F16 [64]",
        "shape: F32 [64] against F32 [1, 64]",
        "kind: 1 against F32 [64]",
        "lr: 0.1 against 0.2",
        "left: only in a.pt",
        "right: only in b.pt",
        "7 differences",
    ]
    assert diff(a, b, "--include", "same", status=0) == ["identical: 1 tensor and 0 values"]
    diff(a, b, "--include", "left", status=1)
    diff(a, b, "--include", "neither", status=2)


def test_diff_ignores_storage_order_and_framework_values(diff):
    matrix = torch.arange(12.0).reshape(3, 4)
    a = {"m": matrix, "nan": matrix * torch.nan, "v": torch.nan, "trainer": {"framework": {"version": 1}}}
    diff(a, {**a, "m": matrix.t().contiguous().t(), "trainer": {"framework": {"other": MARK}}}, status=0)


@pytest.mark.parametrize(
    ("a", "b", "flags", "status"),
    [
        (0.0, -0.0, [], 1),
        (0.0, -0.0, ["--atol=1e-30"], 0),
        (100.0, 101.0, ["--atol=0.99"], 1),
        (100.0, 101.0, ["--atol=1"], 0),
        (100.0, 101.0, ["--rtol=0.00995"], 0),
        (101.0, 100.0, ["--rtol=0.00995"], 1),
        (torch.nan, 1.0, ["--atol=1e30"], 1),
        (1.0, torch.inf, ["--rtol=1"], 1),
        (2**60, 2**60 + 1, ["--atol=2"], 1),
    ],
)
def test_diff_tolerance_holds_for_tensors_and_values(diff, a, b, flags, status):
    diff({"x": torch.tensor([a])}, {"x": torch.tensor([b])}, *flags, status=status)
    diff({"x": (a, "text")}, {"x": (b, "text")}, *flags, status=status)


@pytest.mark.parametrize("case", case_names())
def test_every_case_verifies(case):
    assert optstate("verify", case_path(case)).stdout.startswith("ok: ")


def test_verify_says_when_the_files_have_no_checksums():
    assert "no checksums" in optstate("verify", case_path("hf-sharded")).stdout
    assert "no checksums" in optstate("verify", case_path("deepspeed-v0.2.0-zero2-dp2")).stdout
    assert "all match" in optstate("verify", ZERO2).stdout


@pytest.mark.parametrize("target", ["dcp", "native"])
def test_verify_reports_all_damage(tmp_path, target):
    torch.save({"first": MARK, "sound": MARK + 1, "last": MARK + 2}, tmp_path / "source.pt")
    out = tmp_path / "out"
    optstate("convert", tmp_path / "source.pt", out, "--to", target)
    optstate("verify", out)
    victims = []
    for tensor in (MARK, MARK + 2):
        files = out.iterdir() if out.is_dir() else [out]
        victims.append(next(file for file in files if tensor.numpy().tobytes() in file.read_bytes()))
        flip_bit(victims[-1], tensor)
    run = optstate("verify", out, status=1)
    assert len(run.stdout.splitlines()) == 2, run.stdout
    assert all(victim.name in run.stdout for victim in victims)
    assert "Restore" in run.stderr


@pytest.mark.parametrize("cut", [False, True])
def test_a_checkpoint_too_damaged_to_open_is_damage(tmp_path, cut):
    folder = shutil.copytree(ZERO2, tmp_path / "copy")
    (victim,) = folder.rglob("*rank_2_*")
    if cut:
        victim.write_bytes(victim.read_bytes()[:3000])
    else:
        victim.unlink()
    assert victim.name in optstate("verify", folder, status=1).stdout
    assert victim.name in optstate("diff", ZERO2, folder, status=2).stderr


def test_verify_warns_of_replicas_that_differ(tmp_path):
    folder = shutil.copytree(case_path("neuron-2023-tp2"), tmp_path / "copy")
    assert "copies" not in optstate("verify", folder).stderr
    (victim,) = folder.rglob("tp_rank_01*")
    tree = torch.load(victim, weights_only=False)
    tree["model"]["layers.0.norm.weight"] += 1
    torch.save(tree, victim)
    warning = optstate("verify", folder).stderr
    assert "copies of model/layers.0.norm.weight differ" in warning
    assert victim.name in warning


def test_latest_falls_back_with_warnings(tmp_path):
    torch.save({"w": MARK}, tmp_path / "source.pt")
    run_folder = tmp_path / "run"
    steps = {step: run_folder / f"step-{step:08}" for step in (9, 10, 11, 12, 13)}
    for path in steps.values():
        optstate("convert", tmp_path / "source.pt", path)
    assert optstate("latest", run_folder).stdout == f"{steps[13]}\n"

    shards = {step: next(path.glob("*.safetensors")) for step, path in steps.items()}
    for file in set(steps[13].iterdir()) - {shards[13]}:
        file.unlink()
    shards[12].unlink()
    shards[11].write_bytes(shards[11].read_bytes()[:-1])
    flip_bit(shards[10], MARK)
    run = optstate("latest", run_folder, "--quick")
    assert run.stdout == f"{steps[10]}\n"
    assert f"{steps[13]}, an unfinished save" in run.stderr
    assert all(f"{steps[step]}, which is damaged" in run.stderr for step in (11, 12))
    assert optstate("latest", run_folder).stdout == f"{steps[9]}\n"

    shutil.rmtree(steps[9])
    assert "every checkpoint" in optstate("latest", run_folder, "--verify", status=2).stderr


def test_latest_knows_other_trainers_names(tmp_path):
    assert "no finished checkpoint" in optstate("latest", tmp_path, status=2).stderr
    assert optstate("latest", ZERO2).stdout == f"{ZERO2}/global_step3\n"
    for name in ("checkpoint-900", "checkpoint-1000", "tmp-checkpoint-1100", "epoch_2000"):
        shutil.copytree(case_path("hf-sharded"), tmp_path / name)
    assert optstate("latest", f"{tmp_path}/").stdout == f"{tmp_path}/checkpoint-1000\n"


def test_latest_tells_a_checkpoint_from_the_folder_of_a_run(tmp_path):
    optstate("convert", case_path("deepspeed-zero2-bf16-dp3"), tmp_path / "one")
    assert "is itself a checkpoint (native)" in optstate("latest", tmp_path / "one", status=2).stderr
    assert "no finished checkpoint" in optstate("latest", tmp_path, status=2).stderr
