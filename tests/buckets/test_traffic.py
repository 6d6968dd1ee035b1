"""How many requests and bytes a job takes, counted by a relay."""

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

import optstate
import optstate.torch as ost
from support.buckets import Folder, on_ranks
from support.cli import optstate as tool
from support.relay import Relay

TENSORS, SHAPE = 100, (768, 1024)
STATE_BYTES = TENSORS * SHAPE[0] * SHAPE[1] * 4
LAYOUTS = {"rows": Shard(0), "columns": Shard(1), "replicated": Replicate()}
ZIP_HEADERS = {"copy.pt": 1, "dcp": 2}  # for each tensor. Only they say where its bytes are


def tensor(number):
    return torch.arange(SHAPE[0] * SHAPE[1], dtype=torch.float32).view(SHAPE) * (number + 1)


def laid_out(whole, layout):
    if not dist.is_initialized():
        return whole
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    return distribute_tensor(whole, mesh, [LAYOUTS[layout]], src_data_rank=None)


def save(url, layout=None):
    ost.save({f"t{number}": laid_out(tensor(number), layout) for number in range(TENSORS)}, url)


def load(url, layout=None):
    state = {f"t{number}": laid_out(torch.zeros(SHAPE), layout) for number in range(TENSORS)}
    ost.load(state, url)
    for number, found in enumerate(state.values()):
        expected = laid_out(tensor(number), layout)
        assert torch.equal(*(each.to_local() if layout else each for each in (found, expected))), number


def assert_within(relay, requests, times_the_state):
    listed = "\n".join(map(repr, relay.requests[:60]))
    assert len(relay.requests) <= requests, listed
    assert relay.moved_bytes <= times_the_state * STATE_BYTES, listed


@pytest.fixture(scope="module")
def saved(judge, endpoint):
    """By the number of ranks: the checkpoint's URL, and the relay that its save went through."""
    folder, saves = Folder(judge, "test", "traffic"), {}
    for ranks in (1, 2):
        with Relay(endpoint) as relay, pytest.MonkeyPatch.context() as patch:
            patch.setenv("AWS_ENDPOINT_URL", relay.endpoint)
            url = f"{folder}/{ranks}"
            save(url) if ranks == 1 else on_ranks(ranks, save, url, "rows")
            saves[ranks] = url, relay
    yield saves
    folder.clear()


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_save_takes_few_requests(saved, ranks):
    assert_within(saved[ranks][1], 50, 1.01)
    assert saved[ranks][1].most_in_flight > 1


def test_a_load_in_one_process(saved, relay):
    load(saved[1][0])
    assert_within(relay, 50, 1.05)
    assert relay.most_in_flight > 1


@pytest.mark.parametrize(
    ("saved_on", "ranks", "layout", "times_the_state"),
    [
        (2, 2, "rows", 1.05),
        (1, 3, "rows", 1.05),
        (2, 3, "rows", 1.05),
        (1, 3, "replicated", 1.05),
        (2, 3, "replicated", 1.05),
        (1, 2, "columns", 1.1),
        (2, 3, "columns", 1.1),
    ],
)
def test_a_job_fetches_each_byte_once(saved, relay, saved_on, ranks, layout, times_the_state):
    on_ranks(ranks, load, saved[saved_on][0], layout)
    assert_within(relay, 50, times_the_state)


def test_inspect_reads_only_headers(saved, relay):
    assert "t99" in tool("inspect", saved[2][0]).stdout
    assert_within(relay, 8, 0.001)


def test_one_tensor_is_fetched_alone(saved, relay):
    with optstate.open(saved[1][0]) as checkpoint:
        assert (checkpoint["t50"][:] == tensor(50).numpy()).all()
    assert_within(relay, 8, 1.2 / TENSORS)


@pytest.mark.parametrize("target", ["copy.safetensors", "copy.pt", "dcp", "native"])
def test_a_conversion_moves_each_byte_once_each_way(saved, relay, bucket, target):
    copy = bucket / target
    tool("convert", saved[2][0], copy, *([] if "." in target else ["--to", target]))
    assert_within(relay, 110, 2.05)
    relay.reset()
    load(copy.url)
    assert_within(relay, 50 + ZIP_HEADERS.get(target, 0) * TENSORS, 1.05)
