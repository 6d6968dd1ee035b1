"""Writes Megatron's checkpoints without Megatron, by the facts of its source and Transformer Engine's.

It serves where the real trainer cannot run on a CPU, for damage, and for sizes that would take it too long.
"""

import argparse
import io
import itertools
import json
import math
import pickle
import zlib
from collections import defaultdict
from dataclasses import dataclass

import torch
from torch.distributed.checkpoint import metadata as dcp
from torch.distributed.checkpoint.filesystem import _StorageInfo
from torch.distributed.checkpoint.planner import SavePlan, TensorWriteData, WriteItem, WriteItemType

KINDS = {"param": "master", "exp_avg": "exp_avg", "exp_avg_sq": "exp_avg_sq"}
EMBEDDING = "embedding.word_embeddings.weight"
ROWS, COLUMNS, HALVES = "rows", "columns", "halves"
ARGS = {
    "num_layers": 2, "hidden_size": 12, "num_attention_heads": 4, "num_query_groups": 2, "kv_channels": 6,
    "group_query_attention": True, "ffn_hidden_size": 20, "swiglu": True, "normalization": "RMSNorm",
    "layernorm_epsilon": 1e-5, "position_embedding_type": "rope", "max_position_embeddings": 32, "vocab_size": 32,
    "padded_vocab_size": 32, "untie_embeddings_and_output_weights": True, "add_bias_linear": False,
    "qk_layernorm": False, "num_experts": None, "moe_router_topk": 2, "moe_layer_freq": 1, "moe_grouped_gemm": False,
    "moe_shared_expert_intermediate_size": None, "transformer_impl": "transformer_engine", "optimizer": "adam",
    "tensor_model_parallel_size": 1, "pipeline_model_parallel_size": 1, "virtual_pipeline_model_parallel_size": None,
    "expert_model_parallel_size": 1, "expert_tensor_parallel_size": 1, "data_parallel_size": 2,
    "consumed_train_samples": 28,
}  # fmt: skip


class Files:
    """A distributed checkpoint, chunk by chunk."""

    def __init__(self, folder):
        self.folder, self.items, self.places, self.plans, self.files = folder, {}, {}, defaultdict(list), {}
        folder.mkdir(parents=True)

    def add(self, key, value, rank=0, shape=None, offset=None):
        """A value, or with `shape` a chunk of a tensor."""
        name, blob = f"__{rank}_0.distcp", io.BytesIO()
        file = self.files[name] = self.files.get(name) or (self.folder / name).open("wb")
        index = dcp.MetadataIndex(key, None if shape is None else torch.Size(offset))
        torch.save(value if shape is None else value.clone(), blob)
        self.places[index] = _StorageInfo(name, file.tell(), file.write(blob.getbuffer()))
        if shape is None:
            self.items[key] = dcp.BytesStorageMetadata()
            self.plans[rank].append(WriteItem(index, WriteItemType.BYTE_IO))
            return
        chunk, properties = dcp.ChunkStorageMetadata(index.offset, value.shape), dcp.TensorProperties(value.dtype)
        self.items.setdefault(key, dcp.TensorStorageMetadata(properties, torch.Size(shape), [])).chunks.append(chunk)
        data = TensorWriteData(dcp.ChunkStorageMetadata(index.offset, value.shape), properties, torch.Size(shape))
        self.plans[rank].append(WriteItem(dcp.MetadataIndex(key, offset), WriteItemType.SHARD, tensor_data=data))

    def close(self):
        for file in self.files.values():
            file.close()
        metadata = dcp.Metadata(self.items, storage_data=self.places)
        metadata.all_local_plans = [SavePlan(items) for items in self.plans.values()]
        (self.folder / ".metadata").write_bytes(pickle.dumps(metadata))
        marker = {"sharded_backend": "torch_dist", "sharded_backend_version": 1}
        (self.folder / "metadata.json").write_text(json.dumps(marker))


@dataclass(frozen=True)
class Parameter:
    key: str
    shape: tuple
    cut: str | None = None
    index: tuple = ()  # on the stacked axes
    stack: tuple = ()  # their lengths

    @property
    def is_expert(self):
        return ".experts." in self.key

    def boxes(self, rank, ranks):
        """The (axis, start, length) of what a rank holds, in the order of its memory."""
        if self.cut is None:
            return [(0, 0, self.shape[0])]
        axis, parts = int(self.cut == COLUMNS), 2 if self.cut == HALVES else 1
        length = self.shape[axis] // (ranks * parts)
        return [(axis, (part * ranks + rank) * length, length) for part in range(parts)]


class Run:
    """`chunk_layers` has each model chunk's count of layers, where they are uneven. The rest are Megatron's args."""

    def __init__(self, chunk_layers=None, bucket_size=None, **args):
        self.args = args = argparse.Namespace(**ARGS | args)
        self.tp, self.pp = args.tensor_model_parallel_size, args.pipeline_model_parallel_size
        self.ep, self.etp = args.expert_model_parallel_size, args.expert_tensor_parallel_size
        self.vpp, self.bucket_size = args.virtual_pipeline_model_parallel_size or 1, bucket_size
        counts = chunk_layers or [args.num_layers // (self.pp * self.vpp)] * (self.pp * self.vpp)
        self.first_layers = [0, *itertools.accumulate(counts)]
        self.pool = torch.randn(2**21, generator=torch.Generator().manual_seed(0))

    def state(self, parameter, kind):
        """Of all tensor-parallel ranks together."""
        start = zlib.crc32(f"{parameter.key}{parameter.index}{kind}".encode()) % 2**20
        values = self.pool[start : start + math.prod(parameter.shape)].view(parameter.shape)
        return values.abs() if kind == "exp_avg_sq" else values

    def weight(self, parameter):
        return self.state(parameter, "param").bfloat16()

    def norm(self, prefix, size):
        parts = ["weight", "bias"] if self.args.normalization == "LayerNorm" else ["weight"]
        return [(prefix + part, (size,), None) for part in parts]

    def linear(self, module, rows, columns, cut):
        bias = [(f"{module}.bias", (rows,), None if cut == COLUMNS else cut)] if self.args.add_bias_linear else []
        return [(f"{module}.weight", (rows, columns), cut), *bias]

    def mlp(self, module, size):
        hidden, (parts, cut) = self.args.hidden_size, (2, HALVES) if self.args.swiglu else (1, ROWS)
        first = self.linear(f"{module}.linear_fc1", parts * size, hidden, cut)
        return first, self.linear(f"{module}.linear_fc2", hidden, size, COLUMNS)

    def attention(self):
        args, hidden, head = self.args, self.args.hidden_size, self.args.kv_channels
        norm = self.norm("self_attention.linear_qkv.layer_norm_", hidden)
        projection = self.linear("self_attention.linear_proj", hidden, args.num_attention_heads * head, COLUMNS)
        rows = (args.num_attention_heads + 2 * args.num_query_groups) * head
        found = norm + projection if args.transformer_impl == "local" else projection + norm
        found += self.linear("self_attention.linear_qkv", rows, hidden, ROWS)
        for name in "qk" if args.qk_layernorm else "":
            found += self.norm(f"self_attention.{name}_layernorm.", head)
        return found

    def layer(self, layer, experts):
        args, hidden = self.args, self.args.hidden_size
        is_stacked = args.moe_layer_freq == 1
        prefix = "decoder.layers." if is_stacked else f"decoder.layers.{layer}."
        index, stack = ((layer,), (args.num_layers,)) if is_stacked else ((), ())

        def own(rows, *expert):
            counts = (*stack, *[args.num_experts] * len(expert))
            return [Parameter(prefix + name, shape, cut, index + expert, counts) for name, shape, cut in rows]

        found, norm = own(self.attention()), "mlp.linear_fc1.layer_norm_"
        if not args.num_experts or layer % args.moe_layer_freq:
            return found + own(itertools.chain(self.norm(norm, hidden), *self.mlp("mlp", args.ffn_hidden_size)))
        found += own(self.norm(norm if args.transformer_impl == "local" else "pre_mlp_layernorm.", hidden))
        found += own([("mlp.router.weight", (args.num_experts, hidden), None)])
        first, second = self.mlp("mlp.experts.experts", args.ffn_hidden_size)
        for rows in [first, second] if args.moe_grouped_gemm else [first + second]:
            found += [parameter for expert in experts for parameter in own(rows, expert)]
        if size := args.moe_shared_expert_intermediate_size:
            gate = [("mlp.shared_experts.gate_weight", (1, hidden), None)]
            found += own(itertools.chain(gate, *self.mlp("mlp.shared_experts", size)))
        return found

    def parameters(self, chunk, ep_rank=None):
        """Of a model chunk, in its order. With no `ep_rank`, it has all experts."""
        args, count = self.args, self.args.num_experts or 0
        experts = range(count) if ep_rank is None else range(count)[ep_rank * count // self.ep :][: count // self.ep]
        table = (args.padded_vocab_size, args.hidden_size)
        found = [Parameter(EMBEDDING, table, ROWS)] if chunk == 0 else []
        for layer in range(*self.first_layers[chunk : chunk + 2]):
            found += self.layer(layer, experts)
        if chunk == self.pp * self.vpp - 1:
            found += [Parameter(*row) for row in self.norm("decoder.final_layernorm.", args.hidden_size)]
            if args.untie_embeddings_and_output_weights or chunk:
                head = "output_layer.weight" if args.untie_embeddings_and_output_weights else EMBEDDING
                found.append(Parameter(head, table, ROWS))
        return found

    def all_parameters(self):
        return list(dict.fromkeys(itertools.chain(*map(self.parameters, range(self.pp * self.vpp)))))

    def expected(self):
        """The tensors of the run, under our names."""
        tensors = {}
        for parameter in self.all_parameters():
            parts = {f"optimizer/state/{parameter.key}/{name}": self.state(parameter, k) for k, name in KINDS.items()}
            for name, part in (parts | {f"model/{parameter.key}": self.weight(parameter)}).items():
                whole = tensors.setdefault(name, part.new_zeros(parameter.stack + parameter.shape))
                whole[parameter.index] = part
        return tensors

    def groups(self, is_expert):
        fields = {"lr": 0.01, "betas": (0.9, 0.95), "eps": 1e-8, "bias_correction": True, "step": 7, "lr_mult": 1.0}
        fields |= {"is_expert_parallel": is_expert, "is_decoupled_lr": False}
        multipliers = [1.0] if is_expert and not self.args.add_bias_linear else [1.0, 0.0]
        return [fields | {"wd_mult": each, "weight_decay": 0.1 * each} for each in multipliers]

    def rank_of(self, parameter):
        return parameter.index[-1] * self.ep // self.args.num_experts if parameter.is_expert else 0

    def write_named(self, files, key, parameter, tensor):
        ranks = 1 if parameter.cut is None else self.etp if parameter.is_expert else self.tp
        for axis, start, length in itertools.chain(*(parameter.boxes(rank, ranks) for rank in range(ranks))):
            offset = (*parameter.index, *(start * (own == axis) for own in range(tensor.ndim)))
            chunk = tensor.narrow(axis, start, length)[(None,) * len(parameter.index)]
            files.add(key, chunk, self.rank_of(parameter), parameter.stack + parameter.shape, offset)

    def write_buffer(self, files, prefix, parameters, rank, ranks, first_rank):
        buckets, dp = [[]], self.args.data_parallel_size
        for parameter in reversed(parameters):
            if self.bucket_size and buckets[-1] and buckets[-1][-1][2] >= self.bucket_size:
                buckets.append([])
            start = -(-buckets[-1][-1][2] // 64) * 64 if buckets[-1] else 0
            size = math.prod(parameter.shape) // (ranks if parameter.cut else 1)
            buckets[-1].append((parameter, start, start + size))
        for (number, bucket), kind in itertools.product(enumerate(buckets), KINDS):
            length, multiple = bucket[-1][2], math.lcm(dp, 128)
            share, flat = -(-length // multiple) * multiple // dp, torch.full((length,), math.nan)
            for parameter, start, end in bucket:
                parts = [self.state(parameter, kind).narrow(*box).flatten() for box in parameter.boxes(rank, ranks)]
                flat[start:end] = torch.cat(parts)
            borders = sorted({*range(0, length, share), *(border for _, *own in bucket for border in own)})
            key = f"{prefix}.dtype_(torch.bfloat16, torch.float32).bucket_idx_{number}.{kind}"
            for start, end in itertools.pairwise(borders):
                files.add(key, flat[start:end], first_rank * dp + start // share, (length,), (start,))

    def write_flat(self, files, prefix, is_expert):
        tp, ep = (self.etp, self.ep) if is_expert else (self.tp, 1)
        for group, (stage, ep_rank, rank) in enumerate(itertools.product(range(self.pp), range(ep), range(tp))):
            own = f"{prefix}optimizer.distributed.dp_group_idx_{group}"
            files.add(f"{own}.optimizer/shard_0_1", [{"param_groups": self.groups(is_expert)}])
            chunks = [self.parameters(chunk * self.pp + stage, ep_rank) for chunk in range(self.vpp)]
            chunks = [[each for each in chunk if self.ep == 1 or each.is_expert == is_expert] for chunk in chunks]
            for number, parameters in enumerate(filter(None, chunks)):
                self.write_buffer(files, f"{own}.gbuf_idx_{number}", parameters, rank, tp, group)

    def write(self, folder, form="dp_reshardable", iteration=7, **recorded):
        """A run's folder. A `form` of None has no optimizer. `recorded` overrides what the saved args say."""
        files = Files(folder / f"iter_{iteration:07d}")
        common = {"args": argparse.Namespace(**vars(self.args) | recorded), "iteration": iteration}
        for parameter in self.all_parameters():
            self.write_named(files, parameter.key, parameter, self.weight(parameter))
            for kind in KINDS if form == "fully_reshardable" else ():
                self.write_named(
                    files, f"optimizer.state.{kind}.{parameter.key}", parameter, self.state(parameter, kind)
                )
            if "linear_" in parameter.key and parameter.key.endswith(".weight"):
                place = "_".join(".".join(map(str, each)) for each in (parameter.index or [0], parameter.stack or [1]))
                key = f"{parameter.key.removesuffix('weight')}_extra_state/shard_{place}"
                files.add(key, [torch.empty(0, dtype=torch.uint8)], self.rank_of(parameter))
        if form == "fully_reshardable":
            groups = self.groups(False) + (self.groups(True) if self.ep > 1 else [])
            common["optimizer"] = {"optimizer": {"param_groups": groups}}
        elif form:
            for is_expert in (False, True) if self.ep > 1 else (False,):
                self.write_flat(files, f"chained_{int(is_expert)}." if self.ep > 1 else "", is_expert)
        files.add("common_state/shard_0_1", [common])
        self.finish(files)
        (folder / "latest_checkpointed_iteration.txt").write_text(str(iteration))
        return folder

    def finish(self, files):
        files.close()
