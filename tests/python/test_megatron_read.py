"""Reading Megatron's checkpoints: the real trainer's files, and those of Transformer Engine as its source has them."""

import json
import shutil

import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file

import optstate.torch as ost
from support.cli import inspect, optstate
from support.megatron_files import Run
from support.memory import measure
from support.paths import case_facts, case_names, case_path
from support.tensors import assert_same_bits

TRACKER = "latest_checkpointed_iteration.txt"
TP2 = {"tensor_model_parallel_size": 2, "expert_tensor_parallel_size": 2}
PP2 = {"pipeline_model_parallel_size": 2}
MOE = {"num_experts": 4, "expert_model_parallel_size": 2}
LAYOUTS = {
    "dense": TP2 | {"qk_layernorm": True},
    "biases": TP2 | {"normalization": "LayerNorm", "add_bias_linear": True, "swiglu": False, "qk_layernorm": True},
    "local": TP2 | {"transformer_impl": "local", "normalization": "LayerNorm", "add_bias_linear": True},
    "buckets": {"bucket_size": 500, "data_parallel_size": 3},
    "tied": TP2 | PP2 | {"untie_embeddings_and_output_weights": False},
    "grouped": TP2 | PP2 | MOE | {"moe_grouped_gemm": True, "add_bias_linear": True},
    "whole experts": TP2 | MOE | {"expert_tensor_parallel_size": 1, "moe_shared_expert_intermediate_size": 6},
    "experts among the dense": TP2 | {"num_experts": 2, "moe_grouped_gemm": True},
    "mixed layers": PP2 | MOE | {"num_layers": 4, "moe_layer_freq": 4, "virtual_pipeline_model_parallel_size": 2},
    "short last stage": PP2 | {"num_layers": 3, "decoder_last_pipeline_num_layers": 1, "chunk_layers": [2, 1]},
    "embedding as a layer": PP2
    | {"num_layers": 3, "account_for_embedding_in_pipeline_split": True, "chunk_layers": [1, 2]},
    "spelt layout": PP2
    | {"num_layers": 4, "virtual_pipeline_model_parallel_size": 2, "chunk_layers": [2, 1, 1, 0]}
    | {"pipeline_model_parallel_layout": "Et*2|(t|)*2,L"},
}


def assert_reads_as(run, folder):
    optstate("convert", folder, folder.parent / "read.safetensors")
    found = load_file(folder.parent / "read.safetensors")
    for name, tensor in run.expected().items():
        assert_same_bits(found[name], tensor, name)


@pytest.mark.parametrize("case", case_names("megatron-*"))
def test_the_settings_are_the_live_runs(case):
    tree, facts = ost.read(case_path(case)), case_facts(case)
    values, groups = facts["values"], tree["optimizer"]["param_groups"]
    assert tree["trainer"]["global_steps"] == values["iteration"]
    assert tree["trainer"]["global_samples"] == values["consumed_train_samples"]
    assert {float(state["step"]) for state in tree["optimizer"]["state"].values()} == {values["step"]}

    def by_weight(members, lr, betas, eps, weight_decay):
        return {name: (lr, tuple(betas), eps, weight_decay) for name in members}.items()

    fields = ("lr", "betas", "eps", "weight_decay")
    live = zip(values["param_groups"], *(values[field] for field in fields), strict=True)
    assert {pair for group in groups for pair in by_weight(group["params"], *(group[field] for field in fields))} == {
        pair for group in live for pair in by_weight(*group)
    }
    own = tree["trainer"]["framework"]["megatron"]
    assert own["opt_param_scheduler"] == values["opt_param_scheduler"]
    assert own["args"]["tensor_model_parallel_size"] == facts["layout"]["tp"]
    assert [key for key in own["objects"] if key.startswith("rng_state/")]
    assert not [key for key in tree["model"] if "_extra_state" in key]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_flat_buckets_follow_the_order_of_the_modules(layout, tmp_path):
    run = Run(**LAYOUTS[layout])
    assert_reads_as(run, run.write(tmp_path / "run"))
    assert optstate("verify", tmp_path / "run").stderr == ""
    assert "optimizer  adamw" in optstate("inspect", tmp_path / "run").stdout


def test_padding_is_never_read(tmp_path):
    run = Run(**TP2)
    folder = run.write(tmp_path / "run")
    padding = torch.full((8,), torch.nan).numpy().tobytes()
    for path in folder.glob("*/*.distcp"):
        assert padding in path.read_bytes()
        path.write_bytes(path.read_bytes().replace(padding, b"\x7f" * len(padding)))
    optstate("verify", folder)
    assert_reads_as(run, folder)
    optstate("diff", folder, run.write(tmp_path / "other"))


def test_the_embedding_may_have_a_rate_of_its_own(tmp_path):
    class Decoupled(Run):
        def groups(self, is_expert):
            stock = super().groups(is_expert)
            return [*stock, stock[0] | {"lr": 0.5, "is_decoupled_lr": True}]

    groups = ost.read(Decoupled(decoupled_lr=0.5).write(tmp_path / "run"))["optimizer"]["param_groups"]
    assert [group["params"] for group in groups if group["lr"] == 0.5] == [
        ["embedding.word_embeddings.weight", "output_layer.weight"]
    ]
    unexplained = Decoupled().write(tmp_path / "other")
    assert "stock rule" in optstate("convert", unexplained, tmp_path / "out", status=2).stderr
    optstate("convert", unexplained, tmp_path / "out", "--exclude", "optimizer/param_groups")


@pytest.fixture
def steps(tmp_path):
    for iteration in (20, 10):
        Run().write(tmp_path / "run", None, iteration)
    return tmp_path / "run"


def step_of(path):
    return ost.read(path)["trainer"]["global_steps"]


def test_a_run_opens_as_the_step_that_its_tracker_names(steps):
    assert (step_of(steps), step_of(steps / "iter_0000020")) == (10, 20)
    (steps / TRACKER).write_bytes(b"\xef\xbb\xbf 20 \r\n")
    assert step_of(steps) == 20
    (steps / "iter_0000010").rename(steps / "release")
    (steps / TRACKER).write_text("release\n")
    assert step_of(steps) == 10


@pytest.mark.parametrize(("text", "cause"), [("30", "iter_0000030, which is not there"), ("", "names no step")])
def test_a_tracker_that_leads_nowhere_lists_the_steps(steps, text, cause):
    (steps / TRACKER).write_text(text)
    message = optstate("inspect", steps, status=2).stderr
    assert cause in message
    assert "iter_0000020" in message


@pytest.mark.parametrize("missing", [["metadata.json"], ["metadata.json", ".metadata"]])
def test_a_save_that_was_cut_off_is_passed_over(steps, missing):
    for name in missing:
        (steps / "iter_0000020" / name).unlink()
    listed = json.loads(optstate("ls", steps, "--json").stdout)["steps"]
    assert [(step["step"], step["status"]) for step in listed] == [(10, "whole"), (20, "unfinished")]
    assert optstate("latest", steps).stdout.strip().endswith("iter_0000010")
    assert "did not finish" in optstate("inspect", steps / "iter_0000020", status=2).stderr


def test_a_plain_copy_under_a_steps_name_is_no_cut_save(steps):
    optstate("convert", steps / "iter_0000010", steps / "iter_0000030", "--to", "dcp")
    assert inspect(steps / "iter_0000030")["format"] == "dcp"


def test_the_common_file_is_not_optional(tmp_path):
    run = shutil.copytree(case_path("megatron-v0.18-tp2-dp2"), tmp_path / "run")
    (run / "iter_0000003/common.pt").unlink()
    assert "common.pt is missing" in optstate("inspect", run, status=2).stderr


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_other_formats_are_refused_by_name(steps, tmp_path):
    step = steps / "iter_0000010"
    (step / "metadata.json").write_text('{"sharded_backend": "zarr"}')
    assert "zarr" in optstate("inspect", steps, status=2).stderr
    shutil.rmtree(step)
    (step / "mp_rank_00").mkdir(parents=True)
    assert "older format `torch`" in optstate("inspect", steps, status=2).stderr
    shutil.rmtree(step)
    dcp.save({"model": {"fc.weight": torch.ones(2)}}, checkpoint_id=step, no_dist=True)
    (step / "metadata.json").write_text('{"note": "of the user"}')
    assert "fsdp_dtensor" in optstate("inspect", steps, status=2).stderr
    assert inspect(step)["format"] == "dcp"
    (tmp_path / "actor/model/dist_ckpt").mkdir(parents=True)
    (tmp_path / "actor/transformer_config.json").write_text("{}")
    assert "verl's Megatron layout" in optstate("inspect", tmp_path / "actor", status=2).stderr


def test_memory_for_each_expert(tmp_path):
    """With no scratch file to spill to. 64 layers of 64 experts then take less than 128 MiB."""
    peaks = []
    for layers in (1, 9):
        run = Run(num_layers=layers, num_experts=64, expert_model_parallel_size=2, data_parallel_size=1)
        source, target = run.write(tmp_path / f"run{layers}"), tmp_path / f"out{layers}"
        peaks.append(measure("convert", source, target, "--to", "hf", TMPDIR="/dev/null", OPTSTATE_THREADS="1")[0])
    assert peaks[0] + (peaks[1] - peaks[0]) * 63 / 8 < 128
