"""The Hugging Face twin of a live Megatron model, worked out without the library."""

import torch
from transformers import AutoModelForCausalLM

ARCHITECTURES = {"llama": "Llama", "qwen2": "Qwen2", "qwen3": "Qwen3", "mixtral": "Mixtral", "qwen3_moe": "Qwen3Moe"}
PLAIN = {
    "self_attention.linear_qkv.layer_norm_weight": "input_layernorm.weight",
    "self_attention.q_layernorm.weight": "self_attn.q_norm.weight",
    "self_attention.k_layernorm.weight": "self_attn.k_norm.weight",
    "self_attention.linear_proj.weight": "self_attn.o_proj.weight",
    "mlp.linear_fc1.layer_norm_weight": "post_attention_layernorm.weight",
    "mlp.linear_fc2.weight": "mlp.down_proj.weight",
}


def config_of(args):
    """`args` are those of a job's report."""
    if args["num_experts"]:
        family = "qwen3_moe" if args["qk_layernorm"] else "mixtral"
    else:
        family = "qwen3" if args["qk_layernorm"] else "qwen2" if args["add_qkv_bias"] else "llama"
    config = {
        "architectures": [f"{ARCHITECTURES[family]}ForCausalLM"],
        "model_type": family,
        "hidden_act": "silu",
        "dtype": "bfloat16",
        "vocab_size": args["vocab_size"],
        "hidden_size": args["hidden_size"],
        "intermediate_size": args["moe_ffn_hidden_size" if family == "mixtral" else "ffn_hidden_size"],
        "num_hidden_layers": args["num_layers"],
        "num_attention_heads": args["num_attention_heads"],
        "num_key_value_heads": args["num_query_groups"],
        "head_dim": args["kv_channels"],
        "max_position_embeddings": args["max_position_embeddings"],
        "rms_norm_eps": args["layernorm_epsilon"],
        "rope_theta": float(args["rotary_base"]),
        "tie_word_embeddings": not args["untie_embeddings_and_output_weights"],
    }
    if family == "mixtral":
        config |= {"num_local_experts": args["num_experts"], "num_experts_per_tok": args["moe_router_topk"]}
    elif family == "qwen3_moe":
        config |= {"num_experts": args["num_experts"], "num_experts_per_tok": args["moe_router_topk"]}
        config["moe_intermediate_size"] = args["moe_ffn_hidden_size"]
        config["norm_topk_prob"] = not args["moe_router_pre_softmax"]
    return config


def split_layer(name, tensor, config):
    """Yields what one layer's share of a stacked tensor becomes."""
    moe, (gate, up, down) = "mlp", ("gate_proj", "up_proj", "down_proj")
    if config["model_type"] == "mixtral":
        moe, (gate, up, down) = "block_sparse_moe", ("w1", "w3", "w2")
    if name in PLAIN:
        yield PLAIN[name], tensor
    elif name.startswith("self_attention.linear_qkv."):
        heads = tensor.unflatten(0, (config["num_key_value_heads"], -1, config["head_dim"]))
        for letter, part in zip("qkv", (heads[:, :-2], heads[:, -2:-1], heads[:, -1:]), strict=True):
            yield f"self_attn.{letter}_proj.{name.rpartition('.')[2]}", part.flatten(0, 2)
    elif name == "mlp.linear_fc1.weight":
        yield from zip((f"mlp.{gate}.weight", f"mlp.{up}.weight"), tensor.chunk(2), strict=True)
    elif name == "mlp.router.weight":
        yield f"{moe}.gate.weight", tensor
    else:
        modules = {"linear_fc1.weight": (gate, up), "linear_fc2.weight": (down,)}[name.split("experts.experts.")[1]]
        for number, expert in enumerate(tensor):
            for module, part in zip(modules, expert.chunk(len(modules)), strict=True):
                yield f"{moe}.experts.{number}.{module}.weight", part


def split(tensors, config, prefix="model/", suffix=""):
    """The weights among a snapshot's `tensors` as save_pretrained names them; or, by prefix and suffix, one state."""
    twin = {}
    for full_name, tensor in tensors.items():
        if not (full_name.startswith(prefix) and full_name.endswith(suffix)):
            continue
        name = full_name.removeprefix(prefix).removesuffix(suffix)
        if name.startswith("decoder.layers."):
            for number, layer in enumerate(tensor):
                parts = split_layer(name.removeprefix("decoder.layers."), layer, config)
                twin |= {f"model.layers.{number}.{key}": part for key, part in parts}
        elif name == "decoder.final_layernorm.weight":
            twin["model.norm.weight"] = tensor
        else:
            key = {"embedding.word_embeddings.weight": "model.embed_tokens", "output_layer.weight": "lm_head"}[name]
            twin[f"{key}.weight"] = tensor[: config["vocab_size"]]
    return {name: tensor.contiguous().clone() for name, tensor in twin.items()}


def as_live(saved, config):
    """As a live Llama or Mixtral of transformers 5 holds what `split` gave: a layer's experts are two tensors."""
    live = {
        name.replace("block_sparse_moe", "mlp"): tensor for name, tensor in saved.items() if ".experts." not in name
    }
    for layer in range(config["num_hidden_layers"] if "num_local_experts" in config else 0):
        experts = [f"model.layers.{layer}.block_sparse_moe.experts.{n}" for n in range(config["num_local_experts"])]
        gate, up, down = (torch.stack([saved[f"{expert}.w{n}.weight"] for expert in experts]) for n in (1, 3, 2))
        live[f"model.layers.{layer}.mlp.experts.gate_up_proj"] = torch.cat([gate, up], 1)
        live[f"model.layers.{layer}.mlp.experts.down_proj"] = down
    return live


def logits_of(folder, tokens):
    """Of the model in a folder, all of whose weights must be there and be used."""
    model, facts = AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, output_loading_info=True, experts_implementation="eager"
    )
    assert not facts["missing_keys"]
    assert not facts["unexpected_keys"]
    with torch.no_grad():
        return model(tokens).logits
