"""A run moves between the plain Trainer and ZeRO, and to other sizes. The stock Trainer resumes each folder."""

import json
import os
import random
import subprocess
import sys
from dataclasses import replace
from importlib.metadata import version

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp

from support.paths import ROOT
from support.ranks import run_ranks
from support.trainer_runs import SAVED_STEP, Seen, TrainerRun, assert_goes_on, build, convert, pretend_to_have_gpus

STEP = f"checkpoint-{SAVED_STEP}"
IS_4 = version("transformers").startswith("4.")
# Under DeepSpeed, transformers 4 and this PyTorch cannot step with an empty group, so its adapter has biases.
MODELS = ["t5", "biased", "gpt_neox"] if IS_4 else ["t5", "bert", "gpt2", "tower", "dora", "named", "mixtral"]
if os.environ.get("OPTSTATE_TEST_FULL") and not IS_4:
    MODELS += ["llama", "frozen", "prompt", "opt", "lora", "ia3", "qwen3_moe", "qwen2_moe", "gpt_neox"]


def _there_and_back(room, run, stage):
    first = run.train(room / "plain")
    convert(room / "plain" / STEP, room / "zero", "--to", "deepspeed", "--stage", stage)
    assert_goes_on(run.under(stage).train(room / "a", room / "zero"), first, "under ZeRO")
    first = run.under(5 - stage).train(room / "other")
    convert(room / "other" / STEP, room / "back", "--to", "trainer")
    assert_goes_on(run.train(room / "b", room / "back"), first, "from ZeRO")


@pytest.mark.parametrize("model", MODELS)
def test_a_run_moves_to_zero_and_back_without_a_names_file(model, tmp_path):
    run_ranks(1, _there_and_back, tmp_path, TrainerRun(model), 2 + MODELS.index(model) % 2)


def _train(run, folder):
    torch.save(run.train(folder), folder / f"seen-{torch.distributed.get_rank()}.pt")


def _resume_in_each_way(room, source, run, ranks):
    # transformers 4 has each of several ranks load to its device, which torch.load does not know for "cpu:0".
    torch.serialization.register_package(11, lambda _: None, lambda storage, to: storage if to[:4] == "cpu:" else None)
    first = torch.load(source.parent / "seen-0.pt", weights_only=False)
    for name, stage, flags in ("trainer", None, []), ("deepspeed", 3, ["--stage", 3]):
        convert(source, room / name, "--to", name, "--dp", ranks, *flags)
        batch = json.loads((room / name / "trainer_state.json").read_text())["train_batch_size"]
        arguments = run.arguments | {"gradient_accumulation_steps": 12 // (batch * ranks)}
        resumed = run.under(stage, batch=batch, arguments=arguments).train(room / "run", room / name)
        # Only ZeRO keeps bf16 weights beside its masters.
        kept = {key: item for key, item in first.state.items() if stage or not key.startswith("weight/")}
        assert_goes_on(resumed, replace(first, state=kept), f"{name} on {ranks}")


def test_a_run_of_two_ranks_goes_on_with_the_same_rows_on_three_and_on_one(tmp_path):
    run = TrainerRun("t5", 2, batch=2, arguments={"gradient_accumulation_steps": 3, "bf16": True})
    run_ranks(2, _train, run, tmp_path / "first")
    for ranks in 3, 1:
        run_ranks(ranks, _resume_in_each_way, tmp_path / str(ranks), tmp_path / "first" / STEP, run, ranks)


def _train_under_fsdp(run, folder, form):
    pretend_to_have_gpus()
    os.environ.update(FSDP_VERSION="2", FSDP_STATE_DICT_TYPE=form)
    fsdp = {"fsdp": "full_shard", "fsdp_config": {"version": 2, "state_dict_type": form}, "max_grad_norm": 0}
    _train(replace(run, arguments=fsdp), folder)


@pytest.mark.parametrize(("model", "form"), [("llama", "SHARDED_STATE_DICT"), ("lora", "FULL_STATE_DICT")])
def test_an_fsdp_run_goes_on_in_one_process(model, form, tmp_path):
    run_ranks(2, _train_under_fsdp, TrainerRun(model), tmp_path / "first", form)
    run_ranks(1, _resume_in_each_way, tmp_path, tmp_path / "first" / STEP, TrainerRun(model), 1)


def _with_deepspeeds_own(room):
    """Its optimizer has one group, and its scheduler keeps a step alone."""
    automatic = dict.fromkeys(["lr", "betas", "eps", "weight_decay"], "auto")
    own = {
        "optimizer": {"type": "AdamW", "params": automatic | {"torch_adam": True}},
        "scheduler": {
            "type": "WarmupLR",
            "params": {"warmup_min_lr": 0, "warmup_max_lr": "auto", "warmup_num_steps": 8, "warmup_type": "linear"},
        },
    }
    plain = TrainerRun("gpt2", arguments={"weight_decay": 0, "warmup_steps": 8})
    zero = plain.under(2, deepspeed=own)
    first = zero.train(room / "zero")
    convert(room / "zero" / STEP, room / "back", "--to", "trainer")
    # DeepSpeed's warm-up is one step behind the Trainer's, so the rates agree only in the step that the optimizer has.
    assert_goes_on(plain.train(room / "a", room / "back"), replace(first, rates=[first.rates[0], 0.01 * 3 / 8]), "from")

    first = plain.train(room / "plain")
    (room / "config.json").write_text(json.dumps(zero.config()))
    convert(
        room / "plain" / STEP, room / "there", "--to", "deepspeed", "--config", room / "config.json", "--dtype", "fp32"
    )
    assert_goes_on(zero.train(room / "b", room / "there"), replace(first, rates=[first.rates[0], 0.01 * 2 / 8]), "to")


def test_a_config_with_an_optimizer_and_a_scheduler_of_its_own(tmp_path):
    run_ranks(1, _with_deepspeeds_own, tmp_path)


def draws():
    return random.random(), np.random.rand(), torch.rand(()).item()


def _from_other_formats(room):
    from torch.distributed.checkpoint.state_dict import get_state_dict
    from transformers import get_linear_schedule_with_warmup

    run = TrainerRun("opt")
    first = run.train(room / "plain")
    source, drawn = room / "plain" / STEP, draws()
    convert(source, room / "zero", "--to", "deepspeed")
    for name, path, flags in [
        ("plain", source, []),
        ("native", room / "native", ["--assets", source]),
        ("bare", room / "zero" / f"global_step{SAVED_STEP}", ["--like", source]),
    ]:
        if name == "native":
            convert(room / "zero", path)
        convert(path, room / f"from-{name}", "--to", "trainer", *flags)
        assert_goes_on(run.train(room / "run", room / f"from-{name}"), first, name)
        assert name == "bare" or draws() == drawn

    # A loop of its own, with one group.
    model = build("opt")
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    scheduler = get_linear_schedule_with_warmup(optimizer, 0, SAVED_STEP + 2)
    for _ in range(SAVED_STEP):
        model(input_ids=torch.arange(4)[None], labels=torch.arange(4)[None]).loss.backward()
        optimizer.step(), scheduler.step()
    state = {}
    for name, p in model.named_parameters():
        for key, item in ({"master": p.detach()} | optimizer.state[p]).items():
            state[f"{key}/{name}"] = float(item) if key == "step" else item
    rest = {"schedule": scheduler.state_dict(), "global_step": SAVED_STEP}
    torch.save({"net": model.state_dict(), "opt": optimizer.state_dict(), **rest}, room / "own.pt")
    dcp.save(dict(zip(["model", "optim"], get_state_dict(model, optimizer), strict=True)), checkpoint_id=room / "dcp")
    for name, flags in ("own.pt", ["--names", "model-order"]), ("dcp", []):
        convert(room / name, room / f"from-{name}", "--to", "trainer", "--like", source, *flags)
        assert_goes_on(run.train(room / "run", room / f"from-{name}"), Seen(state, first.rows, first.rates), name)


def test_the_trainer_resumes_from_any_format(tmp_path):
    run_ranks(1, _from_other_formats, tmp_path)


def test_transformers_4_does_the_same():
    command = [sys.executable, "-m", "pytest", "-q", __file__, "-k", "not transformers_4 and not fsdp"]
    environment = os.environ | {"PYTHONPATH": str(ROOT / ".venv-transformers4"), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    run = subprocess.run(command, env=environment, cwd=ROOT, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout[-5000:]
