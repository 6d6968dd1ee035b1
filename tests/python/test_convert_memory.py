"""What convert's metadata takes for each tensor and each rank, and the scratch file that bounds it."""

import filecmp
import os
import resource

import pytest

from support.cli import optstate
from support.memory import expert_safetensors, measure

TENSORS = 20_000
MIB = 2**20
# Without a scratch file, all that convert needs is resident.
IN_MEMORY = {"TMPDIR": os.devnull, "OPTSTATE_THREADS": "1"}
# DeepSpeed's files add masters and settings.
COMPARED = ["--include", "model/*", "--include", "optimizer/state/*/exp_avg*"]


@pytest.fixture(scope="module")
def many(tmp_path_factory):
    folder = tmp_path_factory.mktemp("many")
    optstate("convert", expert_safetensors(folder / "many.safetensors", TENSORS), folder / "native")
    return folder / "native"


@pytest.fixture(scope="module")
def least_mib(tmp_path_factory):
    folder = tmp_path_factory.mktemp("few")
    return measure("convert", expert_safetensors(folder / "few.safetensors", 4), folder / "out", **IN_MEMORY)[0]


@pytest.mark.parametrize(
    ("target", "written_bytes", "read_bytes"),
    [
        ("native", 800, 800),
        ("safetensors", 1000, 1200),
        ("torch", 1000, 1200),
        ("dcp", 2600, 2900),
        ("deepspeed --stage 3 --dp 2", 850, 1250),
    ],
)
def test_memory_for_each_tensor(many, least_mib, tmp_path, target, written_bytes, read_bytes):
    written, _ = measure("convert", many, tmp_path / "out", "--to", *target.split(), **IN_MEMORY)
    read, _ = measure("convert", tmp_path / "out", tmp_path / "back", **IN_MEMORY)
    assert (written - least_mib) * MIB / TENSORS <= written_bytes
    assert (read - least_mib) * MIB / TENSORS <= read_bytes
    optstate("diff", many, tmp_path / "back", *COMPARED)


def test_memory_does_not_follow_ranks_times_tensors(least_mib, tmp_path):
    source = expert_safetensors(tmp_path / "source.safetensors", 1200, columns=64)
    for name, stage, ranks in [("wide", 3, 256), ("narrow", 2, 2)]:
        options = ["--to", "deepspeed", "--stage", stage, "--dp", ranks]
        _, planned = measure("convert", source, tmp_path / name, *options, "--dry-run")
        peak, _ = measure("convert", source, tmp_path / name, *options, **IN_MEMORY)
        assert peak - least_mib <= 24
        size = sum(path.stat().st_size for path in (tmp_path / name).rglob("*") if path.is_file())
        assert f"({size:,} bytes)" in planned
        source = tmp_path / name
    optstate("diff", tmp_path / "source.safetensors", source, *COMPARED)


def test_the_scratch_file_bounds_the_private_memory(tmp_path):
    source = expert_safetensors(tmp_path / "source.safetensors", 100_000)
    scratch = tmp_path / "scratch"
    scratch.mkdir()

    def convert(name, folder, limit=resource.RLIMIT_DATA, size=80 * MIB, status=0):
        environment = {**os.environ, **IN_MEMORY, "TMPDIR": str(folder)}
        words = ["convert", source, tmp_path / name, "--to", "torch"]
        return optstate(
            *words, status=status, env=environment, preexec_fn=lambda: resource.setrlimit(limit, (size, size))
        )

    assert "memory" in convert("refused.pt", os.devnull, status=2).stderr
    convert("spilled.pt", scratch)
    assert not list(scratch.iterdir())
    # The scratch file cannot grow past the result's size here, so the rest stays in memory.
    convert("mixed.pt", scratch, resource.RLIMIT_FSIZE, (tmp_path / "spilled.pt").stat().st_size)
    assert filecmp.cmp(tmp_path / "spilled.pt", tmp_path / "mixed.pt", shallow=False)
    optstate("diff", source, tmp_path / "spilled.pt", *COMPARED)
