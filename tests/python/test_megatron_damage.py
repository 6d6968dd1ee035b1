"""Optimizer state of Megatron's that is wrong, or cannot be proved right, is never given. The weights still are."""

import dataclasses

import pytest
import torch
from safetensors.torch import load_file

import optstate.torch as ost
from optstate import Error
from support.cli import optstate
from support.megatron_files import Run
from support.paths import ROOT
from support.tensors import assert_same_bits

MISWRITTEN = ROOT / "tests/inputs/megatron-dp3-full-miswritten"
WAY_OUT = ["--exclude", "optimizer"]


def assert_weights_alone(source, expected, folder, *flags):
    optstate("convert", source, folder / "weights.safetensors", *(flags or WAY_OUT))
    found = load_file(folder / "weights.safetensors")
    assert not [name for name in found if name.startswith("optimizer/")]
    for name in (name for name in expected if name.startswith("model/")):
        assert_same_bits(found[name], expected[name], name)


def assert_damaged(source, expected, folder, cause):
    assert cause in optstate("verify", source, status=1).stdout
    for flags in ([], ["--ignore-checks"], ["--exclude", "*/master"], ["--weights", "master"], ["--to", "deepspeed"]):
        message = optstate("convert", source, folder / "out", *flags, status=2).stderr.partition("error:")[2]
        assert cause in message
        assert " ".join(WAY_OUT) in message
        assert not (folder / "out").exists()
    assert_weights_alone(source, expected, folder)


def assert_unread(run, source, folder, cause):
    message = optstate("convert", source, folder / "out", status=2).stderr.partition("error:")[2]
    assert cause in message
    assert_weights_alone(source, run.expected(), folder, "--exclude", message.split("--exclude '")[1].split("'")[0])


def test_state_that_megatron_saved_shifted_is_damage(tmp_path):
    source, expected = MISWRITTEN / "checkpoint", load_file(MISWRITTEN / "expected.safetensors")
    assert_damaged(source, expected, tmp_path, "shifted")
    optstate("convert", source, tmp_path / "hf", "--to", "hf", *WAY_OUT)
    exported = load_file(tmp_path / "hf/model.safetensors")
    for name, tensor in load_file(MISWRITTEN / "expected-hf.safetensors").items():
        assert_same_bits(exported[name], tensor, name)


@pytest.mark.filterwarnings("ignore:.*is damaged")
def test_a_load_takes_only_the_weights_of_shifted_state():
    source, key = MISWRITTEN / "checkpoint", "output_layer.weight"
    expected = load_file(MISWRITTEN / "expected.safetensors")[f"model/{key}"]
    with pytest.raises(Error, match="shifted"):
        ost.read(source)
    with pytest.raises(Error, match="shifted"):
        ost.load({"optimizer": {"state": {key: {"exp_avg": torch.zeros(expected.shape)}}}}, source, strict=False)
    for dtype in (torch.bfloat16, torch.float32):
        weights = {key: torch.zeros(expected.shape, dtype=dtype)}
        ost.load({"model": weights}, source, strict=False, exclude="optimizer")
        assert torch.equal(weights[key], expected.to(dtype))


@pytest.mark.parametrize("lost", ["all", "end"])
def test_one_shifted_parameter_of_one_layer_is_found(lost, tmp_path):
    class Shifted(Run):
        def write_named(self, files, key, parameter, tensor):
            if key.startswith("optimizer.") and "fc2" in key and parameter.index == (5,):
                flat = tensor.flatten()
                flat = flat.roll(-128) if lost == "all" else torch.cat([flat[:-2], torch.zeros(2)])
                tensor = flat.view(tensor.shape)
            super().write_named(files, key, parameter, tensor)

    run = Shifted(num_layers=8)
    assert_damaged(run.write(tmp_path / "run", "fully_reshardable"), run.expected(), tmp_path, "linear_fc2")


class Swapped(Run):
    """Its model makes the norm of the keys first."""

    def attention(self):
        *rest, queries, keys = super().attention()
        return [*rest, keys, queries]


def test_another_order_of_equal_sizes_is_found_by_the_masters(tmp_path):
    run = Swapped(qk_layernorm=True)
    assert_damaged(run.write(tmp_path / "run"), run.expected(), tmp_path, "unknown order")


class Young(Run):
    """Its norms have not moved far enough from 1 for their weights to show it, but for those in `moved`."""

    moved = ()

    def state(self, parameter, kind):
        values = super().state(parameter, kind)
        is_still = kind == "param" and "norm" in parameter.key and parameter.index not in self.moved
        return 1 + values * 1e-5 if is_still else values


def test_neighbours_with_equal_weights_are_not_guessed(tmp_path):
    run = Young(qk_layernorm=True)
    assert_unread(run, run.write(tmp_path / "run"), tmp_path, "which is which")
    run.moved = [(1,)]
    optstate("convert", run.write(tmp_path / "later"), tmp_path / "out")


def test_equal_norms_are_placed_by_the_matrices_between_them_only_in_stock_layers(tmp_path):
    run = Young()
    optstate("convert", run.write(tmp_path / "stock"), tmp_path / "stock.safetensors")
    found = load_file(tmp_path / "stock.safetensors")
    assert all(torch.equal(found[name], tensor) for name, tensor in run.expected().items())
    assert_unread(run, run.write(tmp_path / "own", spec=["my_layers", "spec"]), tmp_path, "which is which")


@pytest.mark.parametrize(
    ("recorded", "cause"),
    [
        ({"transformer_impl": "local"}, "does not fit its chunks"),
        ({"tensor_model_parallel_size": 2}, "more parameters"),
        ({"num_layers": 3}, "does not fit the sizes"),
        ({"num_layers": 2**62}, "num_layers"),
        ({"num_layers": "2"}, "num_layers"),
        ({"num_layers": 65536}, "does not fit the sizes"),
        ({"pipeline_model_parallel_size": 0}, "pipeline_model_parallel_size"),
        ({"pipeline_model_parallel_size": 65536, "virtual_pipeline_model_parallel_size": 65536}, "numbers of ranks"),
        ({"pipeline_model_parallel_layout": "(t*999999999999999999999)*99999999999|L"}, "how 2 layers are spread"),
        ({"pipeline_model_parallel_layout": "Et|tL"}, "how 2 layers are spread"),
        ({"decoder_first_pipeline_num_layers": 2**63 - 1}, "how 2 layers are spread"),
        ({"fp8_param_gather": True}, "FP8"),
    ],
)
def test_args_that_do_not_prove_the_order(recorded, cause, tmp_path):
    run = Run(data_parallel_size=1)
    assert_unread(run, run.write(tmp_path / "run", **recorded), tmp_path, cause)


def test_a_module_of_unknown_place_is_named(tmp_path):
    class Renamed(Run):
        def parameters(self, *place):
            own = super().parameters(*place)
            return [dataclasses.replace(each, key=each.key.replace("final_layernorm", "own_norm")) for each in own]

    run = Renamed()
    assert_unread(run, run.write(tmp_path / "run"), tmp_path, "decoder.own_norm.weight")
    optstate("convert", run.write(tmp_path / "named", "fully_reshardable"), tmp_path / "out")


def test_the_gathered_form_is_refused_by_name(tmp_path):
    class Gathered(Run):
        def finish(self, files):
            files.add("optimizer.distributed.dp_group_idx_0.param_state/shard_0_1", [{0: torch.zeros(8)}])
            files.close()

    run = Gathered()
    assert_unread(run, run.write(tmp_path / "run", None), tmp_path, "dp_zero_gather_scatter")
    optstate("convert", tmp_path / "run", tmp_path / "hf", "--to", "hf")


def test_a_data_file_of_another_save_is_damage(tmp_path):
    run, later = Run(), Run()
    later.pool = later.pool + 0.5
    source, name = run.write(tmp_path / "run"), "iter_0000007/__1_0.distcp"
    (source / name).write_bytes((later.write(tmp_path / "later") / name).read_bytes())
    assert_damaged(source, run.expected(), tmp_path, "two different saves")


def test_metadata_that_is_cut_off_in_its_unread_end_is_damage(tmp_path):
    metadata = Run().write(tmp_path / "run") / "iter_0000007/.metadata"
    metadata.write_bytes(metadata.read_bytes()[:-40])
    assert "truncated" in optstate("inspect", tmp_path / "run", status=2).stderr
