"""--model-layout hf and --hf-config. The answers are the twins that the real trainers' runs gave."""

import json

import pytest
import torch
from safetensors.torch import load_file

import optstate.torch as ost
from support.cli import inspect, optstate
from support.megatron import LLAMA3_ROPE
from support.paths import CORPUS, case_names, case_path
from support.tensors import assert_same_bits

TWINS = [
    name
    for name in case_names()
    if name.startswith(("megatron", "torchtitan")) and (CORPUS / name / "expected-hf.safetensors").exists()
]
DENSE, SPARSE, TIED = "megatron-tp2-dp2", "megatron-moe-ep2-dp4", "megatron-pp2-dp2-tied"
LLAMA, QWEN = "torchtitan-llama-dp3", "torchtitan-qwen3-moe-ep2"
ARGS = "trainer/framework/megatron/args"


def config_of(case):
    return CORPUS / case / "hf-config.json"


def changed_config(case, folder, **changes):
    config = json.loads(config_of(case).read_text()) | changes
    path = folder / "config.json"
    path.write_text(json.dumps({key: value for key, value in config.items() if value is not None}))
    return path


def weights_of(case):
    tensors = load_file(CORPUS / case / "expected.safetensors")
    return {name.removeprefix("model/"): tensor for name, tensor in tensors.items() if name.startswith("model/")}


def refusal(source, *options):
    return optstate("inspect", source, "--model-layout", "hf", *options, status=2).stderr


def with_args(case, folder, **changes):
    """The case's state in the native format, with other arguments."""
    settings = [word for key, value in changes.items() for word in ("--set", f"{ARGS}/{key}={json.dumps(value)}")]
    optstate("convert", case_path(case), folder / "edited", "--exclude", "optimizer", *settings)
    return folder / "edited"


@pytest.mark.parametrize("case", TWINS)
def test_the_weights_are_the_twins(case):
    config = {} if case.startswith("megatron") else {"hf_config": config_of(case)}
    state = ost.read(case_path(case), model_layout="hf", **config)
    twin = load_file(CORPUS / case / "expected-hf.safetensors")
    for name, weight in twin.items():
        assert_same_bits(state["model"][name], weight, name)
    assert {name for name in state["model"] if not name.endswith("expert_bias")} - twin.keys() <= {"lm_head.weight"}
    trained = {name for group in state["optimizer"]["param_groups"] for name in group["params"]}
    assert trained == state["optimizer"]["state"].keys()
    assert trained | {"lm_head.weight"} == twin.keys() | {"lm_head.weight"}


@pytest.mark.parametrize("case", [DENSE, SPARSE, TIED, LLAMA, QWEN])
@pytest.mark.parametrize("kind", ["exp_avg", "exp_avg_sq"])
def test_a_moment_goes_where_its_weight_goes(case, kind, tmp_path):
    """The live run's moments are passed off as weights, whose way the twins have proved."""
    answers = next(CORPUS.glob(f"{case}/expected-split.safetensors"), CORPUS / case / "expected.safetensors")
    moments = {name.split("/")[2]: value for name, value in load_file(answers).items() if name.endswith(f"/{kind}")}
    torch.save({"model": moments}, tmp_path / "moments.pt")
    options = {"model_layout": "hf", "hf_config": config_of(case)}
    expected = ost.read(tmp_path / "moments.pt", **options)["model"]
    states = ost.read(case_path(case), **options)["optimizer"]["state"]
    assert len(states) >= len(expected) - 1
    for name, state in states.items():
        assert_same_bits(state[kind], expected[name], name)


def test_masters_round_to_their_weights_and_each_part_counts_its_own_steps(tmp_path):
    optstate("convert", case_path(SPARSE), tmp_path / "state.pt", "--model-layout", "hf", "--exclude", "trainer")
    state = torch.load(tmp_path / "state.pt")
    entries = state["optimizer"]["state"]
    for name, entry in entries.items():
        assert_same_bits(entry["master"].bfloat16(), state["model"][name], name)
    for entry in entries.values():
        entry["step"] += 1
    assert {float(entry["step"]) for entry in entries.values()} == {4}
    decays = {name: group["weight_decay"] for group in state["optimizer"]["param_groups"] for name in group["params"]}
    assert decays == {name: 0 if "norm" in name else 0.1 for name in entries}


def test_a_tied_head_is_the_embedding():
    model = ost.read(case_path(TIED), model_layout="hf")["model"]
    assert_same_bits(model["lm_head.weight"], model["model.embed_tokens.weight"])


def test_a_second_pass_changes_nothing_and_the_config_travels(tmp_path):
    optstate("convert", case_path(LLAMA), tmp_path / "once", "--model-layout", "hf", "--hf-config", config_of(LLAMA))
    optstate("convert", tmp_path / "once", tmp_path / "twice", "--model-layout", "hf")
    optstate("diff", tmp_path / "once", tmp_path / "twice")
    optstate("convert", tmp_path / "twice", tmp_path / "exported", "--to", "hf")
    assert json.loads((tmp_path / "exported/config.json").read_text())["num_key_value_heads"] == 2


def test_the_globs_see_the_new_names():
    state = ost.read(case_path(DENSE), model_layout="hf", include="*layers.1.self_attn.k_proj*")
    assert list(state["model"]) == list(state["optimizer"]["state"]) == ["model.layers.1.self_attn.k_proj.weight"]


def test_an_indexed_optimizer_gets_its_names_first(tmp_path):
    weights = {name: torch.nn.Parameter(weight.float()) for name, weight in weights_of(DENSE).items()}
    optimizer = torch.optim.SGD(weights.values(), lr=0, momentum=0.9)
    for weight in weights.values():
        weight.grad = weight.detach() * 2
    optimizer.step()
    torch.save({"model": weights, "optimizer": optimizer.state_dict()}, tmp_path / "state.pt")
    state = ost.read(tmp_path / "state.pt", model_layout="hf", hf_config=config_of(DENSE), names="model-order")
    assert state["optimizer"]["state"].keys() == state["model"].keys()
    for name, weight in state["model"].items():
        assert_same_bits(state["optimizer"]["state"][name]["momentum_buffer"], weight.detach() * 2, name)


@pytest.mark.parametrize(
    ("case", "changes", "words"),
    [
        (LLAMA, {"model_type": "gemma2"}, "gemma2 is of no known family"),
        (LLAMA, {"model_type": None}, "no model_type"),
        (LLAMA, {"num_attention_heads": None}, "nothing gives the model's num_attention_heads"),
        (LLAMA, {"num_key_value_heads": "2"}, "num_key_value_heads is '2'; write it as a whole number"),
        (LLAMA, {"hidden_size": 24.0}, "hidden_size is 24.0; write it as a whole number"),
        (LLAMA, {"tie_word_embeddings": "false"}, "true or false"),
        (LLAMA, {"num_key_value_heads": 1}, "Pass --hf-config"),
        (LLAMA, {"num_hidden_layers": 3}, "lacks it"),
        (LLAMA, {"num_hidden_layers": 1}, "has no model.layers.1"),
        (LLAMA, {"num_hidden_layers": 10**12}, "at most"),
        (LLAMA, {"model_type": "qwen3"}, "q_norm"),
        (LLAMA, {"tie_word_embeddings": True}, "trained apart"),
        (DENSE, {"num_attention_heads": 2, "num_key_value_heads": 1}, "num_attention_heads is 2"),
        (DENSE, {"rope_theta": 500000}, "rope_theta is 500000"),
        (DENSE, {"rope_theta": None, "rope_parameters": {"rope_theta": 5.0}}, "rope_theta is 5"),
        (DENSE, {"rope_scaling": {"rope_type": "llama3", "factor": 8}}, "llama3"),
        (DENSE, {"vocab_size": 5}, "vocab_size is 5"),
        (DENSE, {"vocab_size": 5000}, "cannot hold"),
        (TIED, {"tie_word_embeddings": False}, "tie_word_embeddings"),
        (SPARSE, {"num_experts_per_tok": 1}, "num_experts_per_tok"),
    ],
)
def test_the_config_of_another_model_is_refused(case, changes, words, tmp_path):
    assert words in refusal(case_path(case), "--hf-config", changed_config(case, tmp_path, **changes))


def test_a_size_that_nothing_gives_is_asked_for(tmp_path):
    assert "--hf-config" in refusal(case_path(LLAMA))
    source = with_args(DENSE, tmp_path, vocab_size=None)
    assert "vocab_size; pass --hf-config" in refusal(source)
    inspect(source, "--model-layout", "hf", "--hf-config", config_of(DENSE))


def test_the_arguments_fill_in_what_a_config_leaves_out(tmp_path):
    source = with_args(SPARSE, tmp_path, vocab_size=None, rotary_base=70)
    (tmp_path / "short.json").write_text(json.dumps({"model_type": "mixtral", "vocab_size": 43}))
    optstate("convert", source, tmp_path / "out", "--to", "hf", "--hf-config", tmp_path / "short.json")
    config = json.loads((tmp_path / "out/config.json").read_text())
    assert config == json.loads(config_of(SPARSE).read_text()) | {"rope_theta": 70}


def test_a_vocabulary_that_the_tokenizer_overrode_is_not_trusted(tmp_path):
    assert "vocab_size" in refusal(with_args(DENSE, tmp_path, vocab_size=7, tokenizer_type="HuggingFaceTokenizer"))


@pytest.mark.parametrize(
    "changes",
    [
        {"layernorm_zero_centered_gamma": True},
        {"rotary_interleaved": True},
        {"rotary_percent": 0.5},
        {"normalization": "LayerNorm"},
        {"swiglu": False},
        {"moe_router_score_function": "sigmoid"},
        {"moe_router_pre_softmax": True},
    ],
    ids=lambda changes: next(iter(changes)),
)
def test_an_argument_that_no_config_can_say_is_refused_by_name(changes, tmp_path):
    source = with_args(SPARSE, tmp_path, **changes)
    for config in ([], ["--hf-config", config_of(SPARSE)]):
        run = optstate("convert", source, tmp_path / "out", "--to", "hf", *config, status=2)
        assert f"argument {next(iter(changes))} is" in run.stderr


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"rotary_base": 500000}, {"rope_theta": 500000, "model_type": "llama", "eos_token_id": None}),
        ({"window_size": [7, 0]}, {"model_type": "mistral", "sliding_window": 8}),
        ({"use_rope_scaling": True}, {"rope_scaling": LLAMA3_ROPE}),
    ],
)
def test_the_arguments_determine_the_config(changes, expected, tmp_path):
    optstate("convert", with_args(DENSE, tmp_path, **changes), tmp_path / "out", "--to", "hf")
    config = json.loads((tmp_path / "out/config.json").read_text())
    assert {key: config[key] for key in expected} == expected


@pytest.mark.parametrize(
    ("changes", "either"),
    [
        ({"rope_scaling_factor": 32.0, "use_rope_scaling": True}, [LLAMA3_ROPE, LLAMA3_ROPE | {"factor": 32}]),
        ({"rotary_seq_len_interpolation_factor": 2}, [None, {"rope_type": "linear", "factor": 2}]),
    ],
)
def test_a_factor_that_megatrons_script_may_have_dropped_is_asked_for(changes, either, tmp_path):
    source = with_args(DENSE, tmp_path, **changes)
    optstate("convert", source, tmp_path / "zero", "--to", "deepspeed", "--stage", 1, "--dp", 1)
    assert "--hf-config" in refusal(tmp_path / "zero")
    for config in ([], ["--hf-config", config_of(DENSE)]):
        assert f"argument {next(iter(changes))} is" in refusal(source, *config)
    for scaling in either:
        (tmp_path / "rope.json").write_text(json.dumps({"model_type": "llama", "rope_scaling": scaling}))
        optstate("convert", source, tmp_path / "out", "--to", "hf", "--hf-config", tmp_path / "rope.json", "--force")
        assert json.loads((tmp_path / "out/config.json").read_text())["rope_scaling"] == scaling


def test_a_weight_without_a_place_is_refused_until_it_is_excluded(tmp_path):
    torch.save({"model": weights_of(DENSE) | {"mtp.proj.weight": torch.ones(2)}}, tmp_path / "state.pt")
    assert "mtp.proj.weight" in refusal(tmp_path / "state.pt", "--hf-config", config_of(DENSE))
    state = ost.read(tmp_path / "state.pt", model_layout="hf", hf_config=config_of(DENSE), exclude="model/mtp.*")
    assert state["model"].keys() == load_file(CORPUS / DENSE / "expected-hf.safetensors").keys()


def test_a_factored_state_is_refused_until_it_is_excluded(tmp_path):
    weights = weights_of(DENSE)
    name = "decoder.layers.mlp.linear_fc1.weight"
    states = {name: {"step": torch.tensor(1.0), "row_var": torch.ones(*weights[name].shape[:2], 1)}}
    optimizer = {"state": states, "param_groups": [{"lr": 0.1, "params": [name]}]}
    torch.save({"model": weights, "optimizer": optimizer}, tmp_path / "state.pt")
    assert "row_var" in refusal(tmp_path / "state.pt", "--hf-config", config_of(DENSE))
    state = ost.read(tmp_path / "state.pt", model_layout="hf", hf_config=config_of(DENSE), exclude="optimizer/*")
    assert list(state) == ["model"]


def test_a_routing_bias_is_never_lost_unasked(tmp_path):
    config = ["--hf-config", config_of(QWEN)]
    kept = ost.read(case_path(QWEN), model_layout="hf", hf_config=config_of(QWEN))["model"]
    assert_same_bits(kept["model.layers.1.mlp.expert_bias"], weights_of(QWEN)["layers.1.moe.expert_bias_E"])
    for layout in ([], ["--model-layout", "hf"]):
        command = ["convert", case_path(QWEN), tmp_path / "out", "--to", "hf", "--force", *config, *layout]
        assert "--exclude '*expert_bias*'" in optstate(*command, status=2).stderr
        optstate(*command, "--exclude", "*expert_bias*")
        twin = load_file(CORPUS / QWEN / "expected-hf.safetensors")
        assert load_file(tmp_path / "out/model.safetensors").keys() == twin.keys()
    zeros = {name: weight * ("expert_bias" not in name) for name, weight in weights_of(QWEN).items()}
    torch.save({"model": zeros}, tmp_path / "zeros.pt")
    optstate("convert", tmp_path / "zeros.pt", tmp_path / "zeros", "--to", "hf", *config)


def test_a_model_of_its_own_is_refused_but_still_exports(tmp_path):
    weights = {"tok_embeddings.weight": torch.ones(3, 2), "layers.0.attention.wo.weight": torch.ones(2, 2)}
    torch.save({"model": weights}, tmp_path / "own.pt")
    assert "--hf-config" in refusal(tmp_path / "own.pt")
    optstate("convert", tmp_path / "own.pt", tmp_path / "out", "--to", "hf")
    assert load_file(tmp_path / "out/model.safetensors").keys() == weights.keys()
    assert "no known family" in refusal(case_path("deepspeed-zero2-bf16-dp3"))


def test_a_stack_past_the_limit_is_refused(tmp_path):
    weights = weights_of(DENSE) | {"decoder.layers.mlp.linear_fc2.weight": torch.ones(1).expand(1 << 30, 1, 1)}
    torch.save({"model": weights}, tmp_path / "state.pt")
    assert "limit" in refusal(tmp_path / "state.pt", "--hf-config", config_of(DENSE))


def test_the_options_name_their_mistakes(tmp_path):
    assert "only 'hf'" in optstate("inspect", case_path(DENSE), "--model-layout", "megatron", status=2).stderr
    assert "absent.json" in refusal(case_path(DENSE), "--hf-config", tmp_path / "absent.json")
    changed_config(LLAMA, tmp_path)
    inspect(case_path(LLAMA), "--model-layout", "hf", "--hf-config", tmp_path)
