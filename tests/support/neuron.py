"""optimum-neuron's files in plain PyTorch: a loader, and layouts that the corpus lacks, built from whole tensors."""

import json
import pickle
import types

import torch

HEADS, KV_HEADS, HEAD, HIDDEN, WIDE = 12, 3, 2, 5, 12
# Where optimum-neuron puts the query heads when each of the 3 key/value heads is there twice.
QUERY_ORDER = [0, 1, 4, 5, 8, 9, 2, 3, 6, 7, 10, 11]
STATES = ("exp_avg", "exp_avg_sq", "master")


class TensorReference:
    pass


class _Unpickler(pickle.Unpickler):
    def find_class(self, module, name):
        if (module, name) == ("torch_xla.utils.serialization", "TensorReference"):
            return TensorReference
        return super().find_class(module, name)


def load_raw(path):
    module = types.SimpleNamespace(Unpickler=_Unpickler, __name__="pickle")
    return torch.load(path, weights_only=False, pickle_module=module)


def comparable(value):
    """Keeps order and types, and gives tensors as their bytes."""
    if isinstance(value, torch.Tensor):
        return (value.dtype, tuple(value.shape), value.reshape(-1).contiguous().view(torch.uint8).numpy().tobytes())
    if isinstance(value, TensorReference):
        return ("reference", value.tid)
    if isinstance(value, dict):
        return [(key, comparable(item)) for key, item in value.items()]
    if isinstance(value, (list, tuple)):
        return (type(value), [comparable(item) for item in value])
    return value


def folder_contents(folder):
    def content(path):
        if path.suffix == ".pt":
            return comparable(load_raw(path))
        return comparable(json.loads(path.read_text())) if path.suffix == ".json" else path.read_bytes()

    return {str(path.relative_to(folder)): content(path) for path in sorted(folder.rglob("*")) if path.is_file()}


def whole_layer(layer):
    shapes = {
        "attn.q_proj.weight": (HEADS * HEAD, HIDDEN),
        "attn.k_proj.weight": (KV_HEADS * HEAD, HIDDEN),
        "attn.v_proj.weight": (KV_HEADS * HEAD, HIDDEN),
        "attn.q_proj.bias": (HEADS * HEAD,),
        "attn.k_proj.bias": (KV_HEADS * HEAD,),
        "attn.v_proj.bias": (KV_HEADS * HEAD,),
        "attn.o_proj.weight": (HIDDEN, HEADS * HEAD),
        "mlp.gate_proj.weight": (WIDE, HIDDEN),
        "mlp.up_proj.weight": (WIDE, HIDDEN),
        "norm.weight": (HIDDEN,),
    }
    return {f"layers.{layer}.{name}": torch.randn(shape) for name, shape in shapes.items()}


def local_layer(whole, layer, rank, tp, fuse_qkv):
    """What one rank stores, at a tp of 2 or 6."""

    def share(name, axis=0):
        tensor = whole[f"layers.{layer}.{name}"]
        if "q_proj" in name or "o_proj" in name:
            heads = tensor.chunk(HEADS, axis)
            tensor = torch.cat([heads[head] for head in QUERY_ORDER], axis)
        if "k_proj" in name or "v_proj" in name:
            tensor = torch.cat([tensor, tensor])
        return tensor.chunk(tp, axis)[rank].clone()

    local = {}
    for leaf in ("weight", "bias"):
        parts = {f"attn.qkv_proj.{leaf}_{part}": share(f"attn.{part}_proj.{leaf}") for part in "qkv"}
        local |= {f"attn.qkv_proj.{leaf}_qkv": torch.cat(list(parts.values()))} if fuse_qkv else parts
    local["attn.o_proj.weight"] = share("attn.o_proj.weight", 1)
    local["mlp.gate_up_proj.weight"] = torch.cat([share("mlp.gate_proj.weight"), share("mlp.up_proj.weight")])
    local["norm.weight"] = whole[f"layers.{layer}.norm.weight"]
    return {f"layers.{layer}.{name}": tensor for name, tensor in local.items()}


def layer_metadata(names, layer, tp, fuse_qkv):
    def parameter(name):
        if "norm" in name or name.endswith("_qkv"):
            return {"tensor_model_parallel": False}
        cut = {"partition_dim": int("o_proj" in name), "partition_stride": 1 + ("gate_up" in name)}
        return {"tensor_model_parallel": True, **cut, "num_partitions": tp}

    attention = {
        "gqa_qkv_projection_name": "qkv_proj",
        **{f"{part}_projection_name": f"{part[0]}_proj" for part in ("query", "key", "value", "output")},
        "num_attention_heads": HEADS,
        "num_key_value_heads": KV_HEADS,
        "kv_size_multiplier": 2,
        "q_output_size_per_partition": HEADS * HEAD // tp,
        "kv_output_size_per_partition": 2 * KV_HEADS * HEAD // tp,
        "fuse_qkv": fuse_qkv,
        "bias": True,
    }
    fused = {
        "fused_linear_name": "gate_up_proj",
        "linear_names": ["gate_proj", "up_proj"],
        "bias": False,
        "fuse_axis": 0,
        "original_dims": [WIDE, WIDE],
    }
    specs = {"attn": ("GQAQKVColumnParallelLinearSpec", attention), "mlp": ("FusedLinearsSpec", fused)}
    return {
        "parameters": {name: parameter(name) for name in names},
        "model_weight_transformation_specs": [
            {
                "module_fully_qualified_name": f"layers.{layer}.{module}",
                "specs": [[kind, fields | {"tp_size": tp, "peft_type": None}]],
            }
            for module, (kind, fields) in specs.items()
        ],
    }


def zero_file(local_states, dp_rank, dp):
    def rows(tensor):
        padding = tensor.new_zeros((-len(tensor) % dp, *tensor.shape[1:]))
        return torch.cat([tensor, padding]).chunk(dp)[dp_rank].clone()

    order = sorted(local_states["master"], key=lambda name: "bias" in name or "norm" in name)
    decayed = sum("bias" not in name and "norm" not in name for name in order)
    indices = list(range(len(order)))
    return {
        "state": {},
        "param_groups": [
            {"lr": 0.1, "weight_decay": 0.1, "params": indices[:decayed]},
            {"lr": 0.1, "weight_decay": 0.0, "params": indices[decayed:]},
        ],
        "base_state": {
            index: {"step": torch.tensor(7.0), **{key: rows(local_states[key][name]) for key in STATES[:2]}}
            for index, name in enumerate(order)
        },
        "shape_info": {index: list(local_states["master"][name].shape) for index, name in enumerate(order)},
        "sharded_master_weights": {index: rows(local_states["master"][name]) for index, name in enumerate(order)},
    }


def write_pipeline(folder, tp, dp, fuse_qkv):
    """Two stages of one layer each, without xser. Returns the whole tensors by their full names, the same each time."""
    torch.manual_seed(0)
    shards = folder / "shards"
    expected = {}
    for part in ("model", "optim"):
        (shards / part).mkdir(parents=True)
    for stage in range(2):
        whole = {key: whole_layer(stage) for key in STATES}
        # As far from its master as a weight may be, so that a mix-up of the two shows.
        whole["weight"] = {name: master.nextafter(master + 1) for name, master in whole["master"].items()}
        for name in whole["weight"]:
            expected[f"model/{name}"] = whole["weight"][name]
            expected[f"optimizer/state/{name}/step"] = torch.tensor(7.0)
            expected |= {f"optimizer/state/{name}/{key}": whole[key][name] for key in STATES}
        for rank in range(tp):
            local = {key: local_layer(tensors, stage, rank, tp, fuse_qkv) for key, tensors in whole.items()}
            suffix = f"tp_rank_{rank:02}_pp_rank_{stage:02}.pt"
            torch.save(local["weight"], shards / "model" / f"dp_rank_00_{suffix}")
            for dp_rank in range(dp):
                torch.save(zero_file(local, dp_rank, dp), shards / "optim" / f"dp_rank_{dp_rank:02}_{suffix}")
        metadata = layer_metadata(local["weight"], stage, tp, fuse_qkv)
        (shards / f"mp_metadata_pp_rank_{stage}.json").write_text(json.dumps(metadata))
    for marker in ("checkpoint", "done"):
        (shards / marker).write_text("1")
    config = {"tensor_parallel_size": tp, "pipeline_parallel_size": 2, "use_xser": False}
    (folder / "trn_config.json").write_text(json.dumps(config))
    return expected
