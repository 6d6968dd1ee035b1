"""PEFT's merge_and_unload judges convert --merge-lora."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

import optstate
import optstate.torch as ost
from support.cli import optstate as tool
from support.tensors import assert_same_bits

pytestmark = pytest.mark.filterwarnings("ignore")
LLAMA = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 2, "num_hidden_layers": 2, "vocab_size": 40}
GPT2 = {"n_embd": 32, "n_head": 2, "n_layer": 2, "vocab_size": 40, "n_positions": 32}
VIT = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 2, "num_hidden_layers": 1, "image_size": 32}
ATTENTION = ["q_proj", "v_proj"]
# The class that is saved as the base, its config, and the class that the adapter is trained on.
MODELS = {
    "llama": ("LlamaForCausalLM", LLAMA | {"attention_bias": True}, None),
    "tied": ("LlamaForCausalLM", LLAMA | {"tie_word_embeddings": True}, None),
    "gpt2": ("GPT2LMHeadModel", GPT2, None),
    "trunk": ("GPT2Model", GPT2, "GPT2LMHeadModel"),
    "classifier": ("LlamaForCausalLM", LLAMA, "LlamaForSequenceClassification"),
    "mixtral": ("MixtralForCausalLM", LLAMA | {"num_local_experts": 2, "num_key_value_heads": 2}, None),
    "vit": ("ViTForImageClassification", VIT, None),
}
CASES = {
    "plain": ("llama", {"target_modules": "all-linear", "r": 4, "lora_alpha": 10}),
    "rslora": ("llama", {"target_modules": ATTENTION, "r": 5, "use_rslora": True}),
    "zero for false": ("llama", {"target_modules": ATTENTION, "use_rslora": 0}),
    "patterns": (
        "llama",
        {
            "target_modules": "all-linear",
            "rank_pattern": {"v_proj": 3, r"^model\.layers\.1\.mlp\.up_proj": 2, "proj": 7},
            "alpha_pattern": {"layers.0.self_attn.q_proj": 32, r"(q|k)_proj": 3},
        },
    ),
    "embeddings": ("llama", {"target_modules": ["embed_tokens", "lm_head"]}),
    "saved modules": ("llama", {"target_modules": ATTENTION, "modules_to_save": ["lm_head", "norm"]}),
    "biases": ("llama", {"target_modules": ATTENTION, "bias": "all"}),
    "own biases": ("llama", {"target_modules": ATTENTION, "lora_bias": True}),
    "resized": ("llama", {"target_modules": ATTENTION, "modules_to_save": ["embed_tokens", "lm_head"], "rows": 45}),
    "resized and frozen": ("tied", {"target_modules": ATTENTION, "rows": 45}),
    "tied": ("tied", {"target_modules": ATTENTION}),
    "tied embedding": ("tied", {"target_modules": ["embed_tokens"]}),
    "tied and both": ("tied", {"target_modules": ["embed_tokens", "lm_head"]}),
    "tied and saved": ("tied", {"target_modules": ATTENTION, "modules_to_save": ["lm_head"]}),
    "kept tied": (
        "tied",
        {"target_modules": ATTENTION, "modules_to_save": ["embed_tokens"], "ensure_weight_tying": True},
    ),
    "transposed": ("gpt2", {"target_modules": ["c_attn", "c_proj", "c_fc", "wpe"]}),
    "transposed and square": ("gpt2", {"target_modules": ["attn.c_proj", "lm_head"]}),
    "bare trunk": ("trunk", {"target_modules": ["c_attn"]}),
    "new head": ("classifier", {"target_modules": ATTENTION, "task_type": "SEQ_CLS"}),
    "renamed on load": ("mixtral", {"target_modules": ATTENTION}),
    "convolution": ("vit", {"target_modules": ["projection", "classifier"]}),
}


def base_model(folder, kind, dtype, rows):
    import transformers

    model = getattr(transformers, MODELS[kind][2] or MODELS[kind][0]).from_pretrained(folder, dtype=dtype)
    if rows:
        model.resize_token_embeddings(rows, mean_resizing=False)
    return model


def train(folder, kind, dtype=torch.float32, rows=None, **settings):
    """Leaves `base` and `adapter` in the folder. Returns the live model, and the merge of the adapter loaded anew."""
    import transformers
    from peft import LoraConfig, PeftModel, get_peft_model

    torch.manual_seed(0)
    saved_class = getattr(transformers, MODELS[kind][0])
    saved_class(saved_class.config_class(**MODELS[kind][1])).to(dtype).save_pretrained(folder / "base")
    model = get_peft_model(base_model(folder / "base", kind, dtype, rows), LoraConfig(**settings))
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data.normal_(std=0.1)
    model.save_pretrained(folder / "adapter")
    loaded = PeftModel.from_pretrained(base_model(folder / "base", kind, dtype, rows), folder / "adapter")
    return model, loaded.merge_and_unload()


def merge(folder, *options, source="adapter", status=0):
    words = [folder / source, folder / "merged", "--merge-lora", folder / "base", "--to", "hf", *options]
    return tool("convert", *words, status=status).stderr


def assert_merged(folder, expected):
    """The order of a product's sums is the BLAS's own, so its last bit may differ, and with that a rare rounding."""
    model, report = type(expected).from_pretrained(folder / "merged", dtype="auto", output_loading_info=True)
    assert not report["missing_keys"] and not report["mismatched_keys"]
    found = model.state_dict()
    assert found.keys() == expected.state_dict().keys()
    for name, tensor in expected.state_dict().items():
        torch.testing.assert_close(found[name], tensor, rtol=torch.finfo(tensor.dtype).eps, atol=3e-7, msg=name)
        assert tensor.dtype == torch.float32 or (found[name] != tensor).float().mean() < 0.005, name


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("case", CASES)
def test_the_merge_is_pefts(tmp_path, case, dtype):
    _, expected = train(tmp_path, CASES[case][0], dtype, **CASES[case][1])
    merge(tmp_path)
    assert_merged(tmp_path, expected)


@pytest.fixture
def simple(tmp_path):
    return train(tmp_path, "llama", target_modules=ATTENTION, modules_to_save=["norm"])


def test_an_adapter_in_a_training_checkpoint_is_merged(tmp_path, simple):
    model, expected = simple
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad])
    ost.save({"model": model, "optimizer": optimizer}, tmp_path / "step", compress=True)
    assert "--assets" in merge(tmp_path, source="step", status=2)
    (tmp_path / "adapter/adapter_model.safetensors").unlink()
    merge(tmp_path, "--assets", tmp_path / "adapter", source="step")
    assert_merged(tmp_path, expected)


def test_the_base_may_be_of_any_format_and_assets_bring_its_files(tmp_path, simple):
    assets = (tmp_path / "base").rename(tmp_path / "assets")
    (assets / "tokenizer.json").write_text("{}")
    optstate.convert(assets, tmp_path / "base", to="dcp")
    optstate.convert(tmp_path / "adapter", tmp_path / "merged", merge_lora=tmp_path / "base", assets=assets, to="hf")
    assert_merged(tmp_path, simple[1])
    assert (tmp_path / "merged/tokenizer.json").exists()
    assert not list(tmp_path.glob("merged/adapter*"))


def test_the_adapters_tokenizer_is_taken_before_the_bases(tmp_path, simple):
    for name in "base", "adapter":
        (tmp_path / name / "tokenizer.json").write_text(json.dumps({"of": name}))
    merge(tmp_path)
    assert json.loads((tmp_path / "merged/tokenizer.json").read_text()) == {"of": "adapter"}
    assert (tmp_path / "merged/config.json").read_text() == (tmp_path / "base/config.json").read_text()


def test_another_dtype_is_rounded_once(tmp_path, simple):
    merge(tmp_path, "--dtype", "bf16")
    assert_merged(tmp_path, simple[1].bfloat16())


def test_adapters_are_averaged_and_then_merged(tmp_path, simple):
    shutil.copytree(tmp_path / "adapter", tmp_path / "second")
    optstate.average(
        [tmp_path / "adapter", tmp_path / "second"], tmp_path / "merged", merge_lora=tmp_path / "base", to="hf"
    )
    assert_merged(tmp_path, simple[1])


def test_untouched_weights_keep_their_bits_in_one_file(tmp_path, simple):
    optstate.convert(tmp_path / "adapter", tmp_path / "one.safetensors", merge_lora=tmp_path / "base")
    found = optstate.torch.read(tmp_path / "one.safetensors")["model"]
    for name, tensor in load_file(tmp_path / "base/model.safetensors").items():
        if "mlp" in name:
            assert_same_bits(found[name], tensor, name)


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"use_dora": True}, "use_dora"),
        ({"init_lora_weights": "pissa"}, "pissa"),
        ({"trainable_token_indices": [1]}, "trainable_token_indices"),
        ({"layer_replication": [[0, 2], [0, 1]]}, "layer_replication"),
        ({"a_newer_variant": True}, "a_newer_variant"),
        ({"r": 3}, "rank 3"),
        ({"r": "8"}, "no number"),
        ({"lora_alpha": "many"}, "lora_alpha"),
        ({"rank_pattern": {"(": 1}}, "adapter_config.json"),
    ],
)
def test_what_cannot_be_merged_is_refused_by_name(tmp_path, simple, settings, words):
    config = tmp_path / "adapter/adapter_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | settings))
    assert words in merge(tmp_path, status=2)
    assert not (tmp_path / "merged").exists()


def test_another_method_is_refused_by_name(tmp_path, simple):
    from peft import LoHaConfig, get_peft_model

    get_peft_model(simple[1], LoHaConfig(target_modules=ATTENTION)).save_pretrained(tmp_path / "loha")
    assert "LOHA" in merge(tmp_path, source="loha", status=2)


@pytest.mark.parametrize(
    ("replacement", "words"),
    [(None, "no such weight"), (torch.ones(32, 16), "[32, 16]"), (torch.ones(32, 32).char(), "quantized")],
)
def test_another_base_is_refused(tmp_path, simple, replacement, words):
    file, name = tmp_path / "base/model.safetensors", "model.layers.1.self_attn.q_proj.weight"
    weights = {key: tensor.clone() for key, tensor in load_file(file).items() if key != name}
    save_file(weights | ({} if replacement is None else {name: replacement}), file)
    said = merge(tmp_path, status=2)
    assert words in said and "layers.1.self_attn.q_proj" in said


def test_the_base_is_not_written_over_and_the_two_are_not_swapped(tmp_path, simple):
    base, adapter = tmp_path / "base", tmp_path / "adapter"
    tool("convert", adapter, base, "--merge-lora", base, "--to", "hf", "--force", status=2)
    assert (
        "The source is the adapter" in tool("convert", base, tmp_path / "x", "--merge-lora", adapter, status=2).stderr
    )
