"""compress=True and --compress: every bit comes back, on any layout."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard

import optstate
import optstate.torch as ost
from support.cli import inspect
from support.cli import optstate as tool
from support.paths import case_path
from support.ranks import run_ranks
from support.runs import manage, statuses
from support.tensors import assert_same_bits
from support.training import assert_same_state, whole_state

pytestmark = pytest.mark.filterwarnings("error::optstate.CheckpointWarning")
WIDTH = 384
STATE_BYTES = 14 * 2 * WIDTH * (WIDTH + 1)


def bytes_in(folder):
    return sum(file.stat().st_size for file in folder.iterdir())


def mixed_state(steps=3, seed=0, dtype=torch.bfloat16, wrap=lambda model: model, **options):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)).to(dtype)
    for parameter in model.parameters():
        nn.init.normal_(parameter, std=0.02)
    optimizer = ost.AdamW(wrap(model).parameters(), **options)
    for _ in range(steps):
        optimizer.zero_grad()
        model(torch.randn(32, WIDTH, dtype=dtype)).float().square().sum().backward()
        optimizer.step()
    return {"model": model, "optimizer": optimizer}


def assert_loads(folder, expected, **options):
    ost.load(state := mixed_state(0, seed=1, **options), folder)
    assert_same_state(whole_state(**state), expected)


def test_every_bit_pattern_comes_back(tmp_path):
    halves = torch.arange(2**16, dtype=torch.int32)
    # Each is among many usual numbers, so that its block is coded and not stored raw.
    usual = (torch.randn(2**16, 7) / 50).view(torch.int32)
    words = torch.cat([(halves << 16 | halves.flip(0))[:, None], usual], 1).view(-1)
    state = {"f32": words.view(torch.float32), "positive": (words & 0x7FFFFFFF).view(torch.float32)}
    state |= {str(dtype): (words >> 16).short().view(dtype) for dtype in (torch.bfloat16, torch.float16, torch.int16)}
    for dtype in torch.float64, torch.complex64, torch.int64, torch.uint8, torch.float8_e4m3fn:
        state[str(dtype)] = words[:100_002].clone().view(dtype)
    state |= {"zeros": torch.zeros(40_000), "minus zeros": -torch.zeros(40_000), "none": torch.ones(0)}
    state |= {"one": torch.tensor(1.5), "mask": torch.rand(70_001) > 0.5, "turned": torch.randn(300, 500).t()}
    ost.save(state, tmp_path, compress=True)
    for name, found in ost.read(tmp_path).items():
        assert_same_bits(found, state.pop(name), name)
    assert not state


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("how", ["save", "eager", "lazy", "manager"])
def test_mixed_precision_state_shrinks_by_its_weights_and_its_exponents(tmp_path, how, dtype):
    state = mixed_state(dtype=dtype)
    if how == "save":
        ost.save(state, folder := tmp_path, compress=True)
    elif how == "manager":
        manage(tmp_path, compress=True).save(state, 1).result()
        folder = tmp_path / "step-00000001"
        assert statuses(tmp_path) == {1: "whole"}
    else:
        ost.async_save(state, folder := tmp_path, compress=True, snapshot=how).result()
    assert bytes_in(folder) <= 0.72 * STATE_BYTES
    assert_loads(folder, whole_state(**state), dtype=dtype)
    tool("verify", folder)


def test_state_on_an_ssd_is_compressed(tmp_path):
    state = mixed_state(offload="nvme", offload_dir=tmp_path / "ssd")
    ost.save(state, tmp_path / "saved", compress=True)
    assert bytes_in(tmp_path / "saved") <= 0.72 * STATE_BYTES
    assert_loads(tmp_path / "saved", whole_state(**state), offload="nvme", offload_dir=tmp_path / "other")


@pytest.mark.parametrize("at", [0, 100_003, -1])
def test_a_weight_that_is_one_bit_from_its_masters_rounding_is_stored(tmp_path, at):
    master = torch.randn(500, 500)
    state = {"master": master, "near": master.bfloat16(), "exact": master.bfloat16(), "half": master.half()}
    state["near"].view(torch.int16).view(-1)[at] ^= 1
    ost.save(state, tmp_path, compress=True)
    for name, found in ost.read(tmp_path).items():
        assert_same_bits(found, state[name], name)


def test_a_weight_that_was_left_out_is_read_as_the_rounding_in_any_dtype(tmp_path):
    master = torch.randn(500, 500)
    ost.save({"master": master, "weight": master.bfloat16()}, tmp_path / "small", compress=True)
    assert bytes_in(tmp_path / "small") < master.nbytes
    for dtype in torch.float32, torch.float64:
        ost.load(state := {"weight": torch.empty(500, 500, dtype=dtype)}, tmp_path / "small", include="weight")
        assert_same_bits(state["weight"], master.bfloat16().to(dtype))
    tool("convert", tmp_path / "small", tmp_path / "wide.safetensors", "--dtype", "fp32")
    assert torch.equal(ost.read(tmp_path / "wide.safetensors")["weight"].float(), master.bfloat16().float())


def test_a_nan_in_a_weight_keeps_its_payload_beside_its_master(tmp_path):
    master = torch.randn(500, 500)
    master.view(torch.int32)[3, 3] = 0x7FA5_0000
    state = {"master": master, "weight": master.bfloat16()}
    ost.save(state, tmp_path, compress=True)
    assert_same_bits(ost.read(tmp_path)["weight"], state["weight"])


LAYOUTS = {"replicated": {}, "zero1": {"shard": True}, "fsdp": {"wrap": fully_shard}}


def _save_each_layout(folder):
    expected = {}
    for name, options in LAYOUTS.items():
        ost.save(state := mixed_state(**options), folder / name, compress=True)
        expected[name] = whole_state(**state)
    return expected


def _load_each_layout(folder, expected):
    for name in LAYOUTS:
        for options in LAYOUTS.values():
            assert_loads(folder / name, expected[name], **options)


def test_ranks_leave_out_their_weights_and_other_ranks_load_them(tmp_path):
    expected = run_ranks(3, _save_each_layout, tmp_path)[0]
    assert {name for name in LAYOUTS if bytes_in(tmp_path / name) > 0.72 * STATE_BYTES} == set()
    run_ranks(2, _load_each_layout, tmp_path, expected)


def _disagree(folder):
    with pytest.raises(optstate.Error, match="compress"):
        ost.save({"x": torch.ones(3)}, folder, compress=dist.get_rank() == 1)


def test_ranks_that_disagree_are_told(tmp_path):
    run_ranks(2, _disagree, tmp_path)


def bytes_read():
    with open("/proc/self/io") as counters:
        return int(counters.readline().split()[1])


def test_a_slice_reads_only_its_blocks(tmp_path):
    ost.save({"x": (whole := torch.randn(4096, 1024))}, tmp_path, compress=True)
    rows = ost.mark_shard(torch.empty(256, 1024), whole.shape, (1000, 0))
    ost.load({"x": rows}, tmp_path)
    before = bytes_read()
    ost.load({"x": rows}, tmp_path)
    assert 0.7 * rows.nbytes < bytes_read() - before < rows.nbytes
    assert torch.equal(rows, whole[1000:1256])


@pytest.mark.parametrize("case", ["deepspeed-zero3-bf16-dp4", "deepspeed-zero2-fp16-offload-dp2", "megatron-tp2-dp2"])
def test_convert_compresses_and_expands(tmp_path, case):
    tool("convert", case_path(case), tmp_path / "small", "--compress")
    tool("convert", tmp_path / "small", tmp_path / "plain")
    for name in "small", "plain":
        tool("diff", case_path(case), tmp_path / name)
    assert bytes_in(tmp_path / "small") < bytes_in(tmp_path / "plain")
    assert inspect(tmp_path / "small")["tensors"].keys() == inspect(tmp_path / "plain")["tensors"].keys()
    assert not list(tmp_path.glob("small/*.safetensors"))


def test_parts_of_a_job_compress(tmp_path):
    ost.save(mixed_state(), tmp_path / "plain")
    for part in range(2):
        tool("convert", tmp_path / "plain", tmp_path / "small", "--compress", "--job", "j", "--part", f"{part}/2")
    tool("diff", tmp_path / "plain", tmp_path / "small")
    assert bytes_in(tmp_path / "small") <= 0.72 * STATE_BYTES


def test_other_formats_are_not_compressed(tmp_path):
    said = tool("convert", case_path("hf-sharded"), tmp_path / "out", "--to", "dcp", "--compress", status=2).stderr
    assert "--compress" in said and "native" in said


def test_a_table_is_compressed(tmp_path):
    table, again = (ost.KVEmbeddingBag(dim=16, optimizer="adam", lr=0.1, mode="sum") for _ in range(2))
    ids = torch.arange(20_000) * 7919
    table(ids, torch.arange(20_000)).square().sum().backward()
    ost.save({"table": table}, tmp_path / "plain")
    ost.save({"table": table}, tmp_path / "small", compress=True)
    assert bytes_in(tmp_path / "small") < 0.9 * bytes_in(tmp_path / "plain")
    ost.load({"table": again}, tmp_path / "small")
    assert_same_bits(again.eval()(ids, torch.arange(20_000)), table.eval()(ids, torch.arange(20_000)))
