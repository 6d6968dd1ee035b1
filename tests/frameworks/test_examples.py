"""The examples that need torchrun, transformers or MPI."""

import os
import re
import sys

import torch
import transformers

import optstate as package
from support.cli import inspect, optstate
from support.commands import run
from support.paths import BUILD, ROOT
from support.tensors import assert_same_bits

EXAMPLES = ROOT / "examples"


def torchrun(ranks, script, *arguments, restarts=0):
    launcher = ["--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={ranks}", f"--max-restarts={restarts}"]
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo"}
    return run(sys.executable, "-m", "torch.distributed.run", *launcher, EXAMPLES / script, *arguments, env=environment)


def latest(folder):
    return optstate("latest", folder).stdout.strip()


def test_fsdp2_restarts_after_a_kill_as_if_nothing_had_happened(tmp_path):
    log = torchrun(2, "fsdp2_elastic.py", tmp_path / "killed", "--die-at", 25, restarts=1)
    assert re.search(r"attempt 1 on 2 ranks starts after step [12]\d", log)
    torchrun(2, "fsdp2_elastic.py", tmp_path / "calm")
    optstate("diff", latest(tmp_path / "killed"), latest(tmp_path / "calm"), "--exclude", "optstate_rng/*")
    assert "on 3 ranks starts after step 40" in torchrun(3, "fsdp2_elastic.py", tmp_path / "killed", "--steps", 50)
    assert inspect(latest(tmp_path / "killed"))["values"]["scheduler/last_epoch"] == 50


def test_distilgpt2_resumes_at_another_size_and_exports(tmp_path):
    folder = tmp_path / "run"
    torchrun(2, "finetune_distilgpt2.py", folder, "--steps", 1)
    assert re.findall(r"step (\d) on 3 ranks", torchrun(3, "finetune_distilgpt2.py", folder, "--steps", 2)) == ["2"]
    optstate("convert", latest(folder), tmp_path / "weights", "--to", "hf")
    transformers.AutoConfig.from_pretrained("distilbert/distilgpt2").save_pretrained(tmp_path / "weights")
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "weights")
    with package.open(latest(folder)) as saved:
        assert saved["optimizer/state/transformer.wte.weight/step"].item() == 2
        for name, weight in model.state_dict().items():
            assert_same_bits(weight, torch.from_numpy(saved[f"model/{name}"][...]), name)


def test_a_c_program_saves_on_four_mpi_ranks_and_loads_on_three(tmp_path):
    program, folder = tmp_path / "mpi_reshard", tmp_path / "checkpoint"
    library = [f"-I{ROOT / 'include'}", f"-L{BUILD}", f"-Wl,-rpath,{BUILD}", "-loptstate"]
    run("mpicc", "-Wall", "-Werror", EXAMPLES / "mpi_reshard.c", *library, "-o", program)
    mpirun = ["mpirun", "--allow-run-as-root", "--oversubscribe", "--mca", "btl", "self,vader", "-n"]
    run(*mpirun, 4, program, "save", folder)
    assert "3 ranks loaded their columns of step 100" in run(*mpirun, 3, program, "load", folder)
    with package.open(folder) as saved:
        assert saved.layout["ranks"] == 4
        assert saved["model/weight"][...].ravel().tolist() == list(range(700_000))
