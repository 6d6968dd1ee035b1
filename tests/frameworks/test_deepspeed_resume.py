"""DeepSpeed's own loader judges what `convert --to deepspeed` writes."""

import json
from dataclasses import dataclass

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file
from torch import nn

from support.cli import optstate
from support.paths import CORPUS, case_facts, case_path
from support.ranks import run_ranks
from support.tensors import assert_same_bits
from support.zero_engine import Net, Run, adamw, assert_restored, assert_same_update, batch, decay_groups

TOLERANCE = {"bf16": 0.02, "fp16": 0.005, "fp32": 1e-4}


def convert(source, target, run, *flags):
    optstate("convert", source, target, "--to", "deepspeed", "--dp", run.dp, *flags)
    return target


def config_flags(run, folder):
    (folder / "config.json").write_text(json.dumps(run.config()))
    return "--config", folder / "config.json"


def assert_resumes(run, folder, original, ignore=()):
    saved, stepped = original
    loaded, after = run.resume(folder)
    assert_restored(loaded, saved, ignore)
    assert_same_update(after, stepped, saved, TOLERANCE[run.dtype])


@pytest.fixture(scope="module")
def stage_2(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stage2-dp3")
    return folder, Run(3, 2).train(folder)


def test_stage_2_goes_from_three_ranks_to_two(stage_2, tmp_path):
    source, original = stage_2
    assert_resumes(Run(2, 2), convert(source, tmp_path / "dp2", Run(2, 2)), original)


def test_stage_2_goes_to_stage_3_and_back(stage_2, tmp_path):
    source, original = stage_2
    there = convert(source, tmp_path / "stage3", Run(4, 3), "--stage", 3)
    assert_resumes(Run(4, 3), there, original)
    assert_resumes(Run(3, 2), convert(there, tmp_path / "back", Run(3, 2), "--stage", 2), original)


@pytest.mark.parametrize(
    "run",
    [
        Run(2, 3, zero={"sub_group_size": 300, "stage3_param_persistence_threshold": 0}),
        Run(4, 2, zero={"round_robin_gradients": True}),
        Run(2, 2, zero={"parameter_alignment": True}),
        Run(2, 1, zero={"round_robin_gradients": True}, extra={"data_types": {"grad_accum_dtype": "fp32"}}),
        Run(2, 0),
    ],
    ids=["sub-groups", "round-robin", "aligned", "BF16_Optimizer", "no-zero"],
)
def test_the_config_decides_the_layout(stage_2, run, tmp_path):
    source, original = stage_2
    assert_resumes(run, convert(source, tmp_path / "out", run, *config_flags(run, tmp_path)), original)


@pytest.mark.parametrize("run", [Run(2, 2, "fp32"), Run(2, 3, "fp16"), Run(2, 0, "fp32")], ids=str)
def test_another_dtype_rounds_the_weights_from_the_masters(stage_2, run, tmp_path):
    source, (saved, stepped) = stage_2
    loaded, after = run.resume(convert(source, tmp_path / "out", run, *config_flags(run, tmp_path)))
    assert_restored(loaded, saved, ignore=("weight/",))
    dtype = {"fp32": torch.float32, "fp16": torch.float16}[run.dtype]
    assert_same_bits(loaded["weight/head.weight"], saved["master/embed.weight"].to(dtype))
    assert_same_bits(loaded["weight/pos.weight"], saved["weight/pos.weight"].to(dtype))
    assert_same_update(after, stepped, saved, TOLERANCE["bf16"])
    if run.dtype == "fp16":
        assert (loaded["engine/scaler"]["cur_scale"], loaded["engine/scaler"]["dynamic"]) == (256, True)


def test_a_round_robin_fp16_run_keeps_its_order_and_loss_scale(tmp_path):
    zero = {"round_robin_gradients": True}
    original = Run(3, 2, "fp16", zero).train(tmp_path / "source")
    assert original[0]["engine/scaler"]["cur_scale"] > 256
    run = Run(2, 2, "fp16", zero)
    assert_resumes(run, convert(tmp_path / "source", tmp_path / "dp2", run), original)
    run = Run(2, 3, "fp16")
    assert_resumes(run, convert(tmp_path / "source", tmp_path / "stage3", run, "--stage", 3), original)


def test_a_live_stage_3_run_goes_to_stage_1(tmp_path):
    original = Run(4, 3, zero={"sub_group_size": 100}).train(tmp_path / "source")
    assert_resumes(Run(3, 1), convert(tmp_path / "source", tmp_path / "out", Run(3, 1), "--stage", 1), original)


class Muon(Run):
    def config(self):
        return super().config() | {"optimizer": {"type": "Muon", "params": {"lr": 0.01}}}

    def build(self):
        model = Net()
        return {"model": model, "model_parameters": list(model.parameters())}


def test_muon_keeps_the_momentum_of_whole_matrices(tmp_path):
    saved, stepped = Muon(3, 2).train(tmp_path / "source")
    loaded, after = Muon(2, 2).resume(convert(tmp_path / "source", tmp_path / "out", Muon(2, 2)))
    assert_restored(loaded, saved)
    # Orthogonalizing in bf16 magnifies the gradients' rounding.
    assert_same_update(after, stepped, saved, 0.1)


def _zero_to_fp32(folders):
    from deepspeed.utils.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint

    return [get_fp32_state_dict_from_zero_checkpoint(str(folder)) for folder in folders]


def test_zero_to_fp32_reads_every_stage(stage_2, tmp_path):
    source, (saved, _) = stage_2
    folders = [convert(source, tmp_path / str(stage), Run(5, stage), "--stage", stage) for stage in (1, 2, 3)]
    names = [name.removeprefix("weight/") for name in saved if name.startswith("weight/")]
    for weights in run_ranks(1, _zero_to_fp32, folders)[0]:
        assert sorted(weights) == sorted(names)
        for name in names:
            expected = saved.get("master/" + name.replace("head.", "embed."), saved["weight/" + name])
            assert torch.equal(weights[name].float(), expected.float()), name


def _fsdp(folder, loads):
    import torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
    from torch.distributed.fsdp import fully_shard

    torch.manual_seed(2 if loads else 1)
    model = Net()
    for module in (*model.blocks, model):
        fully_shard(module)
    optimizer = adamw(decay_groups(model))

    def step(number):
        model(batch(number, dist.get_rank(), dist.get_world_size())).backward()
        optimizer.step()
        optimizer.zero_grad()

    def snapshot():
        def whole(tensor):
            return (tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor).detach().clone()

        state = {f"weight/{name}": whole(tensor) for name, tensor in model.state_dict().items()}
        for name, p in model.named_parameters():
            for key, item in ({"master": p, **optimizer.state[p]} if p.requires_grad else {}).items():
                state[f"{key}/{name}"] = float(item) if key == "step" else whole(item)
        for number, group in enumerate(optimizer.param_groups):
            state |= {f"group/{number}/{key}": item for key, item in group.items() if key != "params"}
        return state

    for number in range(0 if loads else 3):
        step(number)
    state = dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))
    if loads:
        dcp.load(state, checkpoint_id=folder)
        set_state_dict(model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"])
    else:
        dcp.save(state, checkpoint_id=folder)
    before = snapshot()
    step(3)
    return before, snapshot()


class Unscheduled(Run):
    def build(self):
        model = Net()
        return {"model": model, "optimizer": adamw(decay_groups(model))}


def test_fsdp2_goes_to_zero(tmp_path):
    original = run_ranks(3, _fsdp, tmp_path / "dcp", False)[0]
    (tmp_path / "plan.json").write_text('{"role": {"pos.weight": "frozen"}, "tie": {"head.weight": "embed.weight"}}')
    for run in (Unscheduled(2, 2, "fp32"), Unscheduled(4, 3, "fp32")):
        flags = ["--stage", 3, "--plan", tmp_path / "plan.json"] if run.stage == 3 else []
        assert_resumes(run, convert(tmp_path / "dcp", tmp_path / str(run.stage), run, *flags), original)
    run = Unscheduled(2, 2, "bf16")
    assert_resumes(run, convert(tmp_path / "dcp", tmp_path / "bf16", run, "--dtype", "bf16"), original, ("weight/",))


def test_zero_goes_to_fsdp2(stage_2, tmp_path):
    source, (saved, stepped) = stage_2
    optstate("convert", source, tmp_path / "dcp", "--to", "dcp", "--weights", "master")
    loaded, after = run_ranks(2, _fsdp, tmp_path / "dcp", True)[0]
    # FSDP2 asks only for the settings that its optimizer has, and this one has no scheduler.
    assert_restored(loaded, saved, ("weight/", "engine/", "client/", "group/0/initial_lr", "group/1/initial_lr"))
    assert_same_bits(loaded["weight/head.weight"], saved["master/embed.weight"])
    assert_same_bits(loaded["weight/pos.weight"], saved["weight/pos.weight"].float())
    assert_same_update(after, stepped, saved, TOLERANCE["bf16"])


def known_gradient(tensor):
    return (torch.arange(tensor.numel()).reshape(tensor.shape) % 7 - 3) / 64


class Holder(nn.Module):
    """Gives a loss whose gradient is known. Stage 3 gathers a parameter only while its own module runs."""

    tied = None

    def forward(self, _):
        own = [p for name, p in self.named_parameters(recurse=False) if p.requires_grad and name != self.tied]
        return sum((p.float() * known_gradient(p)).sum() for p in own) + sum(child(None) for child in self.children())


class OldModel(Holder):
    """Has the tensors of an old corpus case."""

    def __init__(self, case):
        super().__init__()
        layout = case_facts(case)["layout"]
        for name, tensor in load_file(CORPUS / case / "expected.safetensors").items():
            if name.startswith("model/"):
                self.add(name.removeprefix("model/"), torch.ones_like(tensor), layout)
        self.head.weight, self.head.tied = self.embed.weight, "weight"

    def add(self, name, tensor, layout):
        module = self
        *path, leaf = name.split(".")
        for part in path:
            if not hasattr(module, part):
                module.add_module(part, Holder())
            module = getattr(module, part)
        if name in layout["buffers"]:
            module.register_buffer(leaf, tensor)
        else:
            module.register_parameter(leaf, nn.Parameter(tensor, requires_grad=name not in layout["frozen"]))


@dataclass(frozen=True)
class OldRun(Run):
    case: str = ""

    def build(self):
        model = OldModel(self.case)
        groups = case_facts(self.case)["layout"]["groups"]
        optimizer = torch.optim.AdamW([{"params": [model.get_parameter(name) for name in names]} for names in groups])
        return {"model": model, "optimizer": optimizer}


@pytest.mark.parametrize(
    ("case", "dp", "stage"),
    [
        ("deepspeed-v0.2.0-zero1-dp2", 3, 1),
        ("deepspeed-v0.2.0-zero2-dp2", 2, 3),
        ("deepspeed-v0.2.0-fp16-dp2", 2, 2),
        ("deepspeed-v0.2.0-fp16-unfused-dp2", 1, 1),
        ("deepspeed-v0.3.3-zero1-dp4", 2, 2),
    ],
)
def test_an_old_checkpoint_resumes_in_todays_engine(case, dp, stage, tmp_path):
    facts = case_facts(case)
    values = facts["values"] | facts.get("values_not_in_files", {})
    settings = {key: values[key] for key in ("lr", "betas", "eps", "weight_decay")}
    flags = ["--stage", stage]
    for key in settings.keys() & facts.get("values_not_in_files", {}).keys():
        for number, value in enumerate(settings[key]):
            flags += ["--set", f"optimizer/param_groups/{number}/{key}={json.dumps(value)}"]
    if stage == 3:
        (tmp_path / "plan.json").write_text('{"role": {"gain": "frozen", "pos": "buffer"}}')
        flags += ["--plan", tmp_path / "plan.json"]
    run = OldRun(dp, stage, "fp16", case=case)
    loaded, after = run.resume(convert(case_path(case), tmp_path / "out", run, *flags))

    expected = load_file(CORPUS / case / "expected.safetensors")
    for name, tensor in expected.items():
        parts = name.split("/")
        assert_same_bits(
            loaded[f"weight/{parts[1]}" if parts[0] == "model" else f"{parts[3]}/{parts[2]}"], tensor, name
        )
    assert loaded["engine/global_steps"] == values["step"]
    for number, names in enumerate(facts["layout"]["groups"]):
        group = {key: by_group[number] for key, by_group in settings.items()}
        assert json.loads(json.dumps({key: loaded[f"group/{number}/{key}"] for key in group})) == group
        for name in names:
            assert loaded[f"step/{name}"] == values["optimizer_step"]
            master = expected[f"optimizer/state/{name}/master"].clone()
            master.grad = known_gradient(master)
            reference = torch.optim.AdamW([master], **group)
            reference.state[master] = {
                key: expected[f"optimizer/state/{name}/{key}"] for key in ("exp_avg", "exp_avg_sq")
            }
            reference.state[master]["step"] = torch.tensor(float(values["optimizer_step"]))
            reference.step()
            torch.testing.assert_close(after[f"master/{name}"], master, rtol=1e-5, atol=1e-6)
