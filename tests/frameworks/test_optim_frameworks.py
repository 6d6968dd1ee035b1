"""The optimizers inside real DeepSpeed ZeRO-Offload, transformers' Trainer and FSDP2."""

import os
import re
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.testing import assert_close

import optstate
import optstate.torch as ost
from support.ranks import run_ranks


def make_model():
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Linear(9, 33), torch.nn.Tanh(), torch.nn.Linear(33, 3))


def batch(step):
    return torch.randn(4, 9, generator=torch.Generator().manual_seed(100 * step + dist.get_rank()))


def start_engine(kind, stage, config_keys=(), **options):
    import deepspeed

    model = make_model()
    groups = [
        {"params": [model[0].weight, model[2].weight]},
        {"params": [model[0].bias, model[2].bias], "weight_decay": 0.0},
    ]
    config = {
        "train_micro_batch_size_per_gpu": 4,
        "gradient_clipping": 0.5,
        **dict(config_keys),
        "zero_optimization": {
            "stage": stage,
            "offload_optimizer": {"device": "cpu", "pin_memory": False},
            "reduce_bucket_size": 1000,
            "allgather_bucket_size": 1000,
        },
    }
    optimizer = kind(groups, lr=0.01, weight_decay=0.1, **options)
    return deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0]


def train_engine(engine, steps):
    """Returns this rank's partitions of the weights, each with its state."""
    for step in steps:
        engine.backward(engine(batch(step)).square().mean())
        engine.step()
    state = engine.basic_optimizer.state
    assert len(state) == 2
    return [{"weight": partition.detach(), **entry} for partition, entry in state.items()]


def swap_into_zero_offload(folder):
    os.environ["DS_ACCELERATOR"] = "cpu"
    from deepspeed.ops.adam import DeepSpeedCPUAdam as Theirs

    from optstate.deepspeed import DeepSpeedCPUAdam as Ours

    for stage, adamw_mode in ((1, True), (2, False), (3, True)):
        expected = train_engine(start_engine(Theirs, stage, adamw_mode=adamw_mode), range(9))
        assert_close(train_engine(start_engine(Ours, stage, adamw_mode=adamw_mode), range(9)), expected)
        for turn, kind in enumerate((Ours, Theirs, Ours)):
            engine = start_engine(kind, stage, adamw_mode=adamw_mode)
            if turn:
                engine.load_checkpoint(folder / str(stage))
            found = train_engine(engine, range(3 * turn, 3 * turn + 3))
            engine.save_checkpoint(folder / str(stage))
        assert_close(found, expected)

    any_optimizer = {"zero_force_ds_cpu_optimizer": False, "zero_allow_untested_optimizer": True}
    found = train_engine(start_engine(ost.AdamW, 3, any_optimizer), range(9))
    assert_close([entry["weight"] for entry in found], [entry["weight"] for entry in expected])
    with pytest.raises(optstate.UnsupportedError, match="framework's own clipping"):
        train_engine(start_engine(ost.AdamW, 2, any_optimizer, max_grad_norm=1.0), range(1))


def test_drop_in_for_deepspeed_cpu_adam(tmp_path):
    run_ranks(2, swap_into_zero_offload, tmp_path, timeout=600, collective_timeout=400)


@pytest.mark.parametrize("offload", ["cpu", "nvme"])
def test_trainer_trains_and_resumes(offload, tmp_path):
    import transformers

    def run(kind, options, resume=None):
        torch.manual_seed(0)
        sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
        model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=50, **sizes))
        arguments = transformers.TrainingArguments(
            tmp_path / kind.__module__,
            max_steps=6,
            save_steps=3,
            per_device_train_batch_size=2,
            use_cpu=True,
            report_to=[],
        )
        data = [{"input_ids": row, "labels": row} for row in torch.randint(50, (12, 8))]
        chosen = (kind, {"lr": 0.01, "eps": 1e-4, **options})
        transformers.Trainer(model, arguments, train_dataset=data, optimizer_cls_and_kwargs=chosen).train(resume)
        return model.state_dict()

    options = {"offload": offload, "offload_dir": tmp_path if offload == "nvme" else None}
    ours = run(ost.AdamW, options)
    assert_close(ours, run(torch.optim.AdamW, {}))
    assert_close(run(ost.AdamW, options, str(tmp_path / ost.AdamW.__module__ / "checkpoint-3")), ours, rtol=0, atol=0)


def step_under_fsdp2(folder):
    import torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict, set_optimizer_state_dict
    from torch.distributed.fsdp import fully_shard

    def run(model, optimizer, steps):
        for step in steps:
            optimizer.zero_grad()
            model(batch(step)).square().mean().backward()
            if isinstance(optimizer, torch.optim.AdamW):
                torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            optimizer.step()
        return [parameter.full_tensor() for parameter in model.parameters()]

    model = fully_shard(make_model())
    expected = run(model, torch.optim.AdamW(model.parameters(), 0.01), range(6))
    model = fully_shard(make_model())
    optimizer = ost.AdamW(model.parameters(), 0.01, max_grad_norm=0.1)
    run(model, optimizer, range(3))
    dcp.save(get_optimizer_state_dict(model, optimizer), checkpoint_id=folder)

    optimizer = ost.AdamW(model.parameters(), max_grad_norm=0.1)
    optimizer.zero_grad()
    saved = get_optimizer_state_dict(model, optimizer)
    dcp.load(saved, checkpoint_id=folder)
    set_optimizer_state_dict(model, optimizer, saved)
    assert_close(run(model, optimizer, range(3, 6)), expected)


def test_fsdp2_with_pytorchs_own_checkpoints(tmp_path):
    run_ranks(2, step_under_fsdp2, tmp_path)


def clip_under_fsdp1():
    from torch.distributed.fsdp import FullyShardedDataParallel

    for use_orig_params in (False, True):
        model = FullyShardedDataParallel(make_model(), device_id=torch.device("cpu"), use_orig_params=use_orig_params)
        model(batch(0)).sum().backward()
        ost.AdamW(model.parameters()).step()
        with pytest.raises(optstate.UnsupportedError, match="framework's own clipping"):
            ost.AdamW(model.parameters(), max_grad_norm=1.0).step()


def test_fsdp1_steps_but_is_not_clipped_by_one_ranks_norm():
    run_ranks(2, clip_under_fsdp1)


def peak_mib():
    return int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 1024


def step_save_and_load_on_an_ssd(folder):
    model = torch.nn.ParameterList([torch.ones(40_000_000, dtype=torch.bfloat16)])
    model[0].grad = torch.ones_like(model[0])
    before = peak_mib()
    optimizer = ost.AdamW(model.parameters(), offload="nvme", offload_dir=folder, offload_buffer_bytes=8 << 20)
    optimizer.step()
    ost.save({"model": model, "optimizer": optimizer}, folder / "checkpoint")
    ost.load({"model": model, "optimizer": optimizer}, folder / "checkpoint")
    optimizer.step()
    return peak_mib() - before


def test_480_mb_of_state_on_an_ssd_is_stepped_saved_and_loaded_within_the_buffers(tmp_path):
    (grown_mib,) = run_ranks(1, step_save_and_load_on_an_ssd, tmp_path)
    assert grown_mib < 8 + 64 + 32  # the optimizer's buffer, a save's, and code
