"""Edits and makes up DeepSpeed's files with torch alone, and judges what we read from a case."""

import json
import pickle
import shutil
from pathlib import Path
from types import SimpleNamespace

import torch

from support.cli import inspect, optstate
from support.paths import CORPUS
from support.tensors import read_safetensors


class _Unpickler(pickle.Unpickler):
    def find_class(self, module, name):
        if module.startswith("deepspeed"):
            return int if name == "ZeroStageEnum" else SimpleNamespace
        return super().find_class(module, name)


def load(path):
    """DeepSpeed's objects become plain ones, which can be saved again."""
    module = SimpleNamespace(Unpickler=_Unpickler, load=pickle.load, __name__="pickle")
    return torch.load(path, map_location="cpu", pickle_module=module, weights_only=False)


def copy_case(name, folder):
    """Returns the copy's tag folder."""
    shutil.copytree(CORPUS / name, folder / name)
    return next(path for path in (folder / name / "checkpoint").iterdir() if path.is_dir())


def edit(tag, glob, change):
    paths = sorted(tag.glob(glob))
    assert paths
    for path in paths:
        content = load(path)
        change(content)
        torch.save(content, path)


def json_file(folder, content):
    path = Path(folder, "option.json")
    path.write_text(json.dumps(content))
    return path


def wrong_tensors(case, *options):
    """Converts the case in that folder, and lists the expected tensors that it did not give bit for bit."""
    result = case / "read.safetensors"
    optstate("convert", case / "checkpoint", result, "--force", *options)
    found, expected = read_safetensors(result), read_safetensors(case / "expected.safetensors")
    assert expected
    return [name for name in expected if found.get(name) != expected[name]]


def assert_scalars(case, *options):
    facts = json.loads((case / "case.json").read_text())
    report = inspect(case / "checkpoint", *options)
    found, layout, expected = report["values"], facts["layout"], facts["values"]

    def of_groups(key):
        return [
            value
            for name, value in found.items()
            if name.startswith("optimizer/param_groups/") and name.endswith(f"/{key}")
        ]

    for key in ("lr", "weight_decay", "betas", "eps", "momentum"):
        assert key not in expected or of_groups(key) == expected[key], key
        assert key not in facts.get("values_not_in_files", ()) or of_groups(key) == [], key
    names = expected.get("param_groups", layout.get("groups"))
    assert not names or of_groups("params") == names
    trainer = {key: expected[key] for key in ("skipped_steps", "global_samples", "loss_scale") if key in expected}
    trainer["global_steps"] = expected.get("global_steps", expected.get("step"))
    trainer |= {f"lr_scheduler/{key}": value for key, value in expected.get("lr_scheduler", {}).items()}
    trainer |= expected.get("client_state", {})
    assert {key: found.get(f"trainer/{key}") for key in trainer} == trainer

    layout = layout.get("source", layout)
    stage = layout.get("zero_stage", layout.get("stage"))
    # The first files record no rank count but by their number, and without ZeRO there is only one.
    dp = layout.get("dp", layout.get("ranks") if stage else None)
    assert report["layout"] == {"dp": dp, "tp": layout.get("tp", 1), "pp": layout.get("pp", 1), "zero_stage": stage}


def write_zero(tag, stage, ranks, groups, fill=None):
    """Saves a bf16 run with AdamW as DeepSpeed lays it out. `groups` has a map from name to shape for each group.

    A flat state is `fill(key, positions in the group)`; without `fill`, memory that was never written.
    """
    tag.mkdir(parents=True)
    config = {"bf16": {"enabled": True}, "zero_optimization": {"stage": stage}, "train_batch_size": ranks}
    shapes = [{name: torch.Size(shape) for name, shape in group.items()} for group in groups]
    sizes = [torch.tensor([shape.numel() for shape in group.values()]) for group in shapes]

    def first_positions(counts):
        """Of rank 0's elements in the group, and how much further on each next rank's lie."""
        if stage < 3:
            length = -(-int(counts.sum()) // (2 * ranks)) * 2
            return torch.arange(length), length
        slices = -(-counts // ranks)
        gaps = counts.cumsum(0) - counts - slices.cumsum(0) + slices
        return torch.arange(int(slices.sum())) + gaps.repeat_interleave(slices), slices.repeat_interleave(slices)

    places = [first_positions(counts) for counts in sizes]

    def flat(key, g, rank):
        positions, stride = places[g]
        return fill(key, positions + rank * stride) if fill else torch.empty(len(positions))

    module = {}
    for group, counts in zip(shapes, sizes, strict=True):
        if stage == 3:
            module |= {name: torch.empty(0, dtype=torch.bfloat16) for name in group}
            continue
        total = int(counts.sum())
        weights = fill("master", torch.arange(total)).bfloat16() if fill else torch.empty(total, dtype=torch.bfloat16)
        module |= {
            name: part.view(group[name]) for name, part in zip(group, weights.split(counts.tolist()), strict=True)
        }
    model = {"module": module, "buffer_names": [], "optimizer": None, "param_shapes": shapes, "shared_params": {}}
    model |= {"global_steps": 5, "skipped_steps": 0, "dp_world_size": ranks, "mp_world_size": 1, "ds_config": config}
    torch.save(model, first := tag / f"{'zero_pp_rank_0_' * (stage == 3)}mp_rank_00_model_states.pt")

    numbers = range(len(groups))
    for rank in range(ranks):
        state = {
            g: {"step": torch.tensor(5.0), **{key: flat(key, g, rank) for key in ("exp_avg", "exp_avg_sq")}}
            for g in numbers
        }
        inner = {"state": state, "param_groups": [{"lr": 0.1, "betas": (0.9, 0.99), "params": [g]} for g in numbers]}
        masters = [flat("master", g, rank) for g in numbers]
        fields = {"zero_stage": stage, "loss_scaler": SimpleNamespace(cur_scale=1.0), "overflow": False}
        if stage == 3:
            fields |= {"partition_count": ranks, "optimizer_state_dict": inner, "fp32_flat_groups": masters}
        else:
            fields |= {"base_optimizer_state": inner, "single_partition_of_fp32_groups": masters}
            fields |= {"partition_count": [ranks] * len(groups)}
            fields |= {"param_alignment_paddings": [[0] * len(group) for group in groups]}
        path = tag / f"bf16_zero_pp_rank_{rank}_mp_rank_00_optim_states.pt"
        torch.save({"optimizer_state_dict": fields, "ds_config": config}, path)
        if stage == 3 and rank > 0:
            shutil.copy(first, tag / f"zero_pp_rank_{rank}_mp_rank_00_model_states.pt")
