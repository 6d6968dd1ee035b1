"""Accelerate's, DeepSpeed's and transformers' objects in a state: saved and loaded correctly, or refused by name."""

import os

import pytest
import torch

import optstate
import optstate.torch as ost
from support.ranks import run_ranks
from support.training import Net, assert_same_state, fresh, train, trained, two_groups, whole_state


def through_accelerate(path):
    from accelerate import Accelerator

    accelerator = Accelerator(cpu=True)

    def prepared(seed, make, **options):
        model = Net(seed)
        optimizer = make(two_groups(model), lr=0.01, **options)
        parts = accelerator.prepare(model, optimizer, torch.optim.lr_scheduler.StepLR(optimizer, 10))
        return dict(zip(("model", "optimizer", "scheduler"), parts, strict=True))

    saved, stock, loaded = prepared(0, torch.optim.AdamW), fresh(), prepared(9, ost.AdamW, shard=True)
    assert type(saved["optimizer"]).__name__ == "AcceleratedOptimizer"
    assert type(saved["model"]).__name__ == "DistributedDataParallel"
    train(saved["model"], saved["optimizer"])
    saved["scheduler"].step()
    expected = whole_state(saved["model"].module, saved["optimizer"])
    ost.save(saved, path)
    assert ost.load(loaded, path) == ost.LoadReport()
    assert loaded["scheduler"].scheduler.last_epoch == saved["scheduler"].scheduler.last_epoch > 0
    ost.save(loaded, path)
    ost.load(stock, path)
    assert_same_state(whole_state(**stock), expected)


def test_accelerates_wrappers_are_seen_through(tmp_path):
    run_ranks(2, through_accelerate, tmp_path)


def under_deepspeed(path):
    os.environ["DS_ACCELERATOR"] = "cpu"
    import deepspeed
    from accelerate import Accelerator
    from accelerate.utils import DeepSpeedOptimizerWrapper

    Accelerator(cpu=True)
    for stage, wrapper in [(1, "DeepSpeedZeroOptimizer"), (3, "DeepSpeedZeroOptimizer_Stage3")]:
        model = Net()
        inner = torch.optim.AdamW(model.parameters())
        config = {"train_micro_batch_size_per_gpu": 1, "zero_optimization": {"stage": stage}}
        engine, optimizer, _, _ = deepspeed.initialize(model=model, optimizer=inner, config=config)
        engine.backward(engine(torch.arange(11)).square().mean())
        engine.step()
        refused = [
            ({"model": engine}, "DeepSpeedEngine"),
            ({"optimizer": optimizer}, wrapper),
            ({"optimizer": DeepSpeedOptimizerWrapper(optimizer)}, wrapper),
            ({"model": model, "optimizer": inner}, "DeepSpeed"),
        ]
        if stage == 1:
            refused.append(({"optimizer": inner}, "differ between ranks"))
        else:
            refused.append(({"weight": model.up.weight}, "ZeRO-3"))
        for state, message in refused:
            with pytest.raises(optstate.Error, match=message):
                ost.save(state, path)
    assert not path.exists()


def test_deepspeeds_objects_are_refused_by_name(tmp_path):
    run_ranks(2, under_deepspeed, tmp_path / "saved")


def save_from_fsdp1(path):
    from torch.distributed.checkpoint.state_dict import get_state_dict
    from torch.distributed.fsdp import FullyShardedDataParallel

    model = FullyShardedDataParallel(Net(), device_id=torch.device("cpu"), use_orig_params=True)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    train(model, optimizer)
    ost.save(dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True)), path)


def test_fsdp1_is_saved_through_get_state_dict(tmp_path):
    run_ranks(2, save_from_fsdp1, tmp_path)
    reference, loaded = (
        {"model": model, "optimizer": torch.optim.AdamW(model.parameters(), lr=0.01)} for model in (Net(), Net(9))
    )
    train(**reference)
    ost.load(loaded, tmp_path)
    torch.testing.assert_close(whole_state(**loaded), whole_state(**reference))


def test_a_trainer_checkpoint_resumes_by_position(tmp_path):
    import transformers

    def trainer(seed):
        torch.manual_seed(seed)
        config = transformers.GPT2Config(vocab_size=31, n_positions=8, n_embd=8, n_layer=2, n_head=2)
        arguments = transformers.TrainingArguments(
            tmp_path, max_steps=3, save_steps=3, weight_decay=0.1, use_cpu=True, report_to=[]
        )
        rows = [{"input_ids": row, "labels": row} for row in torch.randint(31, (24, 8))]
        return transformers.Trainer(transformers.GPT2LMHeadModel(config), arguments, train_dataset=rows)

    saved, loaded = trainer(0), trainer(1)
    saved.train()
    loaded.create_optimizer_and_scheduler(3)
    state = {"model": loaded.model, "optimizer": loaded.optimizer, "lr_scheduler": loaded.lr_scheduler}
    ost.load(state, tmp_path / "checkpoint-3")
    assert_same_state(whole_state(**state), whole_state(saved.model, saved.optimizer))
    assert loaded.lr_scheduler.last_epoch == 3


def test_pytorchs_distributed_checkpoint_of_a_stateful_wrapper(tmp_path):
    import torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

    class App:
        def __init__(self, state):
            self.parts = state["model"], state["optimizer"]

        def state_dict(self):
            return dict(zip(("model", "optim"), get_state_dict(*self.parts), strict=True))

        def load_state_dict(self, state):
            set_state_dict(*self.parts, model_state_dict=state["model"], optim_state_dict=state["optim"])

    saved = trained()
    dcp.save({"app": App(saved)}, checkpoint_id=tmp_path / "dcp")
    ost.save({"app": App(saved)}, tmp_path / "native")
    for folder in ("dcp", "native"):
        wrapped, direct = fresh(), fresh()
        assert ost.load({"app": App(wrapped)}, tmp_path / folder) == ost.LoadReport()
        ost.load({"app": {"model": direct["model"], "optim": direct["optimizer"]}}, tmp_path / folder)
        for loaded in (wrapped, direct):
            assert_same_state(whole_state(**loaded), whole_state(**saved))
            assert loaded["optimizer"].param_groups[0]["lr"] == 0.01
