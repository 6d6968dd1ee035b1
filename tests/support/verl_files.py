"""verl's folders for the tests that do without verl. torch.load opens a rank's file without a process group."""

import shutil

import torch

from support.cli import optstate
from support.paths import case_path
from support.tensors import read_safetensors

FACTS = "trainer/framework/verl"


def copy_role(case, folder):
    return shutil.copytree(case_path(case), folder)


def load(path):
    return torch.load(path, weights_only=False)


def rewrite(folder, pattern, change):
    """Calls `change` on what each matching file holds, and saves that again."""
    for path in folder.glob(pattern):
        content = load(path)
        change(content)
        torch.save(content, path)


def ppo_run(folder, steps=(3,), actor="verl-fsdp1-dp3", critic="verl-fsdp2-dp3"):
    """Real roles, laid out as the PPO trainer does."""
    for step in steps:
        copy_role(actor, folder / f"global_step_{step}/actor")
        copy_role(critic, folder / f"global_step_{step}/critic")
        torch.save({"_num_yielded": step, "seed": torch.arange(4)}, folder / f"global_step_{step}/data.pt")
    (folder / "latest_checkpointed_iteration.txt").write_text(str(steps[-1]))
    return folder


def tensors_of(path, scratch, *options):
    optstate("convert", path, scratch / "whole.safetensors", "--force", *options)
    return read_safetensors(scratch / "whole.safetensors")


def as_older_torch(version):
    """A change that gives each DTensor's mesh the fields of that release. None gives fields that no release has."""

    def change(content):
        for item in content.values() if isinstance(content, dict) else ():
            change(item)
        if not hasattr(content, "_spec"):
            return
        spec, fields = vars(content._spec), vars(content._spec.mesh)
        if version != "2.11":
            spec.pop("shard_order", None), spec.pop("use_strided_shard_as_shard_order", None)
        if "axes" not in getattr(fields.get("_layout"), "__dict__", {}):
            return
        ranks = content._spec.mesh.mesh
        if version == "2.11":
            vars(fields["_layout"]).clear()
            vars(fields["_layout"]).update(shape=tuple(ranks.shape), stride=ranks.stride())
            return
        old = {"device_type": "cuda", "mesh": ranks, "mesh_dim_names": fields["_mesh_dim_names"], "_thread_id": None}
        old |= {"_flatten_mesh_list": fields["_flatten_rank_map"], "_dim_group_infos": [("ptd:0", [0], "0")]}
        old |= {"_coordinate_on_dim": list(fields["_coordinate_on_dim"])}
        fields.clear()
        fields.update(old if version else {"_cells": [1, 2]})

    return change
