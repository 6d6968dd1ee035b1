"""`optstate convert`: nothing lost on the way, nothing harmed at the destination, nothing half-made."""

import os
import pty
import re
import resource
import shutil
import signal
import subprocess
import time

import pytest
import torch
from safetensors.torch import load_file

import optstate.torch as ost
from support.cli import TOOL, inspect, optstate
from support.paths import CORPUS, case_names, case_path
from support.sparse import sparse_safetensors
from support.tensors import assert_holds_case, assert_same_bits, read_safetensors

CASE = "deepspeed-zero2-bf16-dp3"
ZERO2 = case_path(CASE)
OTHER = case_path("deepspeed-zero3-bf16-dp4")
TARGETS = ["native", "safetensors", "torch", "dcp", "hf", "deepspeed"]


def snapshot(path):
    files = [path, *path.rglob("*")]
    return {str(file.relative_to(path)): file.is_file() and file.read_bytes() for file in files}


@pytest.mark.parametrize("case", case_names())
def test_every_case_goes_through_each_container_unchanged(tmp_path, case):
    source = case_path(case)
    first = tmp_path / "first.safetensors"
    optstate("convert", source, first)
    assert_holds_case(first, case)
    values = inspect(source)["values"]
    for target in ("native", "safetensors", "torch", "dcp"):
        middle, back = tmp_path / target, tmp_path / f"{target}.safetensors"
        optstate("convert", source, middle, "--to", target)
        optstate("convert", middle, back)
        assert read_safetensors(back) == read_safetensors(first), target
        found = inspect(back)["values"]
        assert {name: found[name] for name in values} == values, target
        # PyTorch's formats gain the group fields that torch.optim expects.
        added = found.keys() - values.keys()
        assert all(target in ("torch", "dcp") and name.startswith("optimizer/param_groups/") for name in added)
        differences = optstate("diff", source, middle, status=int(bool(added))).stdout.splitlines()[:-1]
        assert set(differences) == {f"{name}: only in {middle}" for name in added}


def test_one_thread_and_little_memory_give_the_same_bytes(tmp_path):
    one_thread = {**os.environ, "OPTSTATE_THREADS": "1"}
    optstate("convert", OTHER, tmp_path / "many.safetensors", env={**os.environ, "OPTSTATE_THREADS": "7"})
    optstate("convert", OTHER, tmp_path / "native", "--memory", "1KiB", env=one_thread)
    optstate("convert", tmp_path / "native", tmp_path / "one.safetensors", env=one_thread)
    assert read_safetensors(tmp_path / "one.safetensors") == read_safetensors(tmp_path / "many.safetensors")
    optstate("verify", tmp_path / "native", env=one_thread)
    optstate("diff", OTHER, tmp_path / "native", env=one_thread)
    assert optstate("inspect", OTHER, "--stats", env=one_thread).stdout == optstate("inspect", OTHER, "--stats").stdout


@pytest.mark.parametrize("from_master", [False, True])
def test_dtype_and_weights_master(tmp_path, from_master):
    flags = ["--weights", "master"] if from_master else []
    optstate("convert", ZERO2, tmp_path / "out.safetensors", "--dtype", "fp16", *flags)
    found = load_file(tmp_path / "out.safetensors")
    source = load_file(CORPUS / CASE / "expected.safetensors")
    for name, tensor in source.items():
        if from_master and name.endswith("/master"):
            assert name not in found
        elif name.startswith("model/") and tensor.is_floating_point():
            owner = name.removeprefix("model/").replace("head.weight", "embed.weight")
            chosen = source.get(f"optimizer/state/{owner}/master", tensor) if from_master else tensor
            assert_same_bits(found[name], chosen.half(), name)
        else:
            assert_same_bits(found[name], tensor, name)


def test_a_table_is_summarised_and_only_its_weight_is_cast(tmp_path):
    bag = ost.KVEmbeddingBag(dim=8, optimizer="adam", lr=0.01)
    bag(torch.tensor([3, 10**12, 7]), torch.tensor([0])).sum().backward()
    ost.save({"model": torch.nn.ModuleDict({"bag": bag})}, tmp_path / "saved")
    assert re.search(r"table +model/bag: 3 rows of 8 F32.*momentum2", optstate("inspect", tmp_path / "saved").stdout)
    optstate("convert", tmp_path / "saved", tmp_path / "half", "--dtype", "fp16")
    changed = optstate("diff", tmp_path / "saved", tmp_path / "half", status=1).stdout
    assert changed == "model/bag/weight: F32 [3, 8] against F16 [3, 8]\n1 difference\n"


def test_flags_that_find_nothing_to_change_say_so(tmp_path):
    torch.save({"weight": torch.ones(2)}, tmp_path / "in.pt")
    run = optstate("convert", tmp_path / "in.pt", tmp_path / "out.pt", "--dtype=bf16", "--weights=master")
    assert "--weights master changed nothing" in run.stderr
    assert torch.load(tmp_path / "out.pt")["weight"].dtype == torch.bfloat16
    torch.save({"ids": torch.arange(2)}, tmp_path / "ids.pt")
    assert (
        "--dtype applies" in optstate("convert", tmp_path / "ids.pt", tmp_path / "a", "--dtype=bf16", status=2).stderr
    )


@pytest.mark.parametrize(("name", "implied"), [("a.pt", "torch"), ("a.bin", "torch"), ("a.ckpt", "native")])
def test_the_destinations_ending_chooses_the_format(tmp_path, name, implied):
    optstate("convert", ZERO2, tmp_path / name)
    assert inspect(tmp_path / name)["format"] == implied


@pytest.mark.parametrize("target", ["safetensors", "deepspeed", "native"])
def test_dry_run_prints_the_size_and_writes_nothing(tmp_path, target):
    out = tmp_path / "new" / "out"
    plan = optstate("convert", ZERO2, out, "--to", target, "--dry-run").stdout
    assert list(tmp_path.iterdir()) == []
    planned = int(re.search(r"\(([\d,]+) bytes\)", plan)[1].replace(",", ""))
    optstate("convert", ZERO2, out, "--to", target)
    written = {name: len(data) for name, data in snapshot(out).items() if data}
    if target == "native":
        assert 0 < planned <= sum(written.values())
    else:
        assert planned == sum(written.values())
        assert all(name in plan for name in written)


@pytest.mark.parametrize("old", TARGETS)
def test_force_replaces_any_checkpoint_by_any_other(tmp_path, old):
    out = tmp_path / "out"
    for new in ("native", "torch", "dcp"):
        optstate("convert", OTHER, out, "--to", old, "--force")
        before = snapshot(out)
        assert "--force" in optstate("convert", ZERO2, out, "--to", new, status=2).stderr
        assert snapshot(out) == before
        optstate("convert", ZERO2, out, "--to", new, "--force")
        optstate("diff", ZERO2, out, "--include", "model/*")
        assert list(tmp_path.iterdir()) == [out]


def test_force_replaces_a_file_only_if_it_is_a_checkpoint(tmp_path):
    script, damaged = tmp_path / "train.py", tmp_path / "state.pt"
    for file in (script, damaged):
        file.write_text("the only copy")
    assert "other than a checkpoint" in optstate("convert", ZERO2, script, "--force", status=2).stderr
    assert script.read_text() == "the only copy"
    optstate("convert", ZERO2, damaged, "--to", "torch", "--force")
    optstate("diff", ZERO2, damaged)


@pytest.mark.parametrize(
    ("flags", "keeps"),
    [
        (["--include", "model/*"], lambda name: True),
        (["--exclude", "optimizer", "--exclude", "trainer"], lambda name: True),
        (["--include", "model/head.*"], lambda name: name.startswith("model/head.")),
        (["--exclude", "model/embed.*"], lambda name: not name.startswith("model/embed.")),
    ],
)
def test_a_filter_chooses_among_the_masters_that_became_weights(tmp_path, flags, keeps):
    whole, part = tmp_path / "whole.safetensors", tmp_path / "part.safetensors"
    optstate("convert", ZERO2, whole, "--weights", "master")
    optstate("convert", ZERO2, part, "--weights", "master", *flags)
    expected = {name: weight for name, weight in load_file(whole).items() if name.startswith("model/") and keeps(name)}
    written = load_file(part)
    assert {name for name in written if name.startswith("model/") or name.endswith("/master")} == set(expected)
    assert written["model/head.weight"].dtype == torch.float32
    for name, weight in expected.items():
        assert_same_bits(written[name], weight, name)


def test_an_export_warns_if_a_filter_hides_the_masters(tmp_path):
    flags = ["--to", "hf", "--include", "model/*"]
    assert "--weights master" in optstate("convert", ZERO2, tmp_path / "rounded", *flags).stderr
    assert "--weights master" not in optstate("convert", ZERO2, tmp_path / "whole", "--to", "hf").stderr
    optstate("convert", ZERO2, tmp_path / "asked", *flags, "--weights", "master")
    optstate("diff", tmp_path / "whole", tmp_path / "asked")


@pytest.mark.parametrize("setting", ["betas=0.9", 'betas=["0.9", "0.99"]', 'lr="1e-4"'])
def test_a_hyperparameter_of_the_wrong_kind_is_refused_though_the_source_lacks_it(tmp_path, setting):
    old = case_path("deepspeed-v0.3.3-zero1-dp4")
    refusal = optstate("convert", old, tmp_path / "out", "--set", f"optimizer/param_groups/*/{setting}", status=2)
    assert "takes a" in refusal.stderr


@pytest.mark.parametrize("flags", [[], ["--dry-run"]])
def test_a_read_only_folder_is_named_before_any_work(tmp_path, flags):
    folder = tmp_path / "archive"
    folder.mkdir(mode=0o555)
    as_a_user = ["setpriv", "--bounding-set=-dac_override"] if os.geteuid() == 0 else []
    run = subprocess.run(
        [*as_a_user, TOOL, "convert", ZERO2, folder / "a" / "b", *flags], capture_output=True, text=True
    )
    assert run.returncode == 2
    assert f"{folder} is read-only for this user; write somewhere else" in run.stderr


def test_the_source_is_never_the_destination(tmp_path):
    source = shutil.copytree(ZERO2, tmp_path / "run" / "source")
    (tmp_path / "link").symlink_to(source)
    shutil.copytree(source, tmp_path / "links", copy_function=os.symlink)
    before = snapshot(tmp_path)
    for read, written, words in [
        (source, source, "is the source"),
        (source, tmp_path / "link", "is the source"),
        (source, source / ".." / "source" / "inner", "lies inside"),
        (source / "global_step3", source, "holds the source"),
        (tmp_path / "links", source, "is kept in"),
    ]:
        assert words in optstate("convert", read, written, "--force", status=2).stderr
    assert snapshot(tmp_path) == before


def limit_file_size():
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))


@pytest.mark.parametrize("target", ["native", "torch"])
def test_free_space_is_checked_first(tmp_path, target):
    source = sparse_safetensors(tmp_path / "vast.safetensors", shutil.disk_usage(tmp_path).free // 4 + 2**36)
    run = optstate("convert", source, tmp_path / "new" / "out", "--to", target, status=2, preexec_fn=limit_file_size)
    source.unlink()
    assert "not enough free space" in run.stderr
    assert os.listdir(tmp_path) == []


@pytest.mark.parametrize("target", TARGETS)
def test_a_failed_write_leaves_the_old_checkpoint(tmp_path, target):
    optstate("convert", OTHER, tmp_path / "out", "--to", target)
    before = snapshot(tmp_path)
    for name in ("out", "new"):
        run = optstate(
            "convert", ZERO2, tmp_path / name, "--to", target, "--force", status=2, preexec_fn=limit_file_size
        )
        assert "too large" in run.stderr
        assert snapshot(tmp_path) == before


@pytest.mark.parametrize(("target", "number"), [("native", signal.SIGINT), ("torch", signal.SIGTERM)])
def test_a_signal_leaves_nothing(tmp_path, target, number):
    source = sparse_safetensors(tmp_path / "source.safetensors", 2**28)
    process = subprocess.Popen([TOOL, "convert", source, tmp_path / "out", "--to", target], stderr=subprocess.PIPE)
    while len(os.listdir(tmp_path)) == 1 and process.poll() is None:
        time.sleep(0.001)
    process.send_signal(number)
    assert b"interrupted" in process.communicate(timeout=120)[1]
    assert process.returncode == 2
    assert os.listdir(tmp_path) == [source.name]


def test_progress_shows_on_a_terminal(tmp_path):
    source = sparse_safetensors(tmp_path / "endless.safetensors", 2**38)
    ours, theirs = pty.openpty()
    process = subprocess.Popen([TOOL, "verify", source], stderr=theirs)
    os.close(theirs)
    try:
        shown = b""
        while b"left" not in shown:
            shown += os.read(ours, 4096)
        process.send_signal(signal.SIGINT)
        assert process.wait(timeout=120) == 2
    finally:
        process.kill()
        os.close(ours)
        source.unlink()
    assert re.search(rb"\rverifying +\d+% .* of 1\.0 TiB .*B/s +\d+:\d\d left", shown)
