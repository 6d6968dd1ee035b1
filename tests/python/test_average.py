"""optstate average, against PyTorch."""

import pytest
import torch
from safetensors.torch import load_file, save_file

import optstate
import optstate.torch as ost
from support.cli import optstate as tool
from support.memory import measure
from support.paths import case_path
from support.tensors import assert_same_bits
from support.tiers import flip
from support.training import trained, whole_state

FLOATS = [torch.float32, torch.bfloat16, torch.float16, torch.float64]


def mean_of(tensors, coefficients=None):
    coefficients = coefficients or [1] * len(tensors)
    return sum(each * tensor.double() for each, tensor in zip(coefficients, tensors, strict=True)) / sum(coefficients)


def files_of(folder, *weights):
    for number, each in enumerate(weights):
        save_file(each, folder / f"{number}.safetensors")
    return [folder / f"{number}.safetensors" for number in range(len(weights))]


@pytest.mark.parametrize("coefficients", [None, [0.2, 0.3, 0.5], [1, 2, 5], [-1, 0, 3]], ids=str)
def test_the_mean_is_rounded_once(tmp_path, coefficients):
    shapes = {"matrix": (300, 331), "scalar": (), "empty": (0, 3)}
    sources = [
        {f"{name}.{dtype}": torch.randn(shape).to(dtype) for name, shape in shapes.items() for dtype in FLOATS}
        | {"count": torch.tensor([number]), "mask": torch.rand(9) > 0.5}
        for number in range(3)
    ]
    options = ["--coefficients=" + ",".join(map(str, coefficients))] if coefficients else []
    tool("average", *files_of(tmp_path, *sources), tmp_path / "mean.safetensors", *options)
    found = load_file(tmp_path / "mean.safetensors")
    assert found.keys() == sources[0].keys()
    for name, last in sources[-1].items():
        mean = mean_of([source[name] for source in sources], coefficients)
        assert_same_bits(found[name], mean.to(last.dtype) if last.is_floating_point() else last, name)


def test_copies_of_one_checkpoint_average_to_it(tmp_path):
    weights = {"w": torch.randn(1000), "large": torch.full([3], 3e38), "half": torch.full([3], 6e4).half()}
    tool("average", *files_of(tmp_path, *[weights] * 7), tmp_path / "mean.safetensors")
    tool("diff", tmp_path / "0.safetensors", tmp_path / "mean.safetensors")


@pytest.fixture
def steps(tmp_path):
    """Three formats of a run with masters, and each step's tensors."""
    paths, tensors = [tmp_path / "native", tmp_path / "dcp", tmp_path / "deepspeed"], []
    for count, path in enumerate(paths, 1):
        ost.save(state := trained(ost.AdamW, torch.bfloat16, steps=count), tmp_path / "saved", compress=True)
        tool("convert", tmp_path / "saved", path, "--to", path.name, *["--dp", 3, "--stage", 2] * (count == 3))
        tensors.append(whole_state(**state))
    return paths, tensors


@pytest.mark.parametrize(
    ("options", "dtype"),
    [([], torch.bfloat16), (["--dtype", "fp32"], torch.float32), (["--weights", "master"], torch.float32)],
)
def test_masters_are_averaged_where_there_are_some(tmp_path, steps, options, dtype):
    paths, tensors = steps
    assert "optimizer" in tool("average", *paths, tmp_path / "mean", *options).stderr
    found = ost.read(tmp_path / "mean")
    assert found.keys() == {"model"}
    assert found["model"].pop("calls") == 3
    assert len(found["model"]) == 9
    for name, weight in found["model"].items():
        masters = [each[f"optimizer/state/{name}/master"] for each in tensors]
        assert_same_bits(weight, mean_of(masters).float().to(dtype), name)


def test_a_model_folder_keeps_its_config_and_its_ties(tmp_path):
    source = case_path("hf-sharded")
    tool("average", source, source, tmp_path / "mean", "--to", "hf")
    tool("diff", source, tmp_path / "mean")
    assert (tmp_path / "mean/config.json").read_text() == (source / "config.json").read_text()


@pytest.mark.parametrize("tied", [(True, True), (False, True), (True, False)], ids=str)
def test_weights_stay_tied_only_where_every_source_ties_them(tmp_path, tied):
    models = [torch.nn.Sequential(torch.nn.Embedding(5, 4), torch.nn.Linear(4, 5)) for _ in tied]
    for number, model in enumerate(models):
        model[1].weight = model[0].weight if tied[number] else model[1].weight
        ost.save({"model": model}, tmp_path / str(number))
    optstate.average([tmp_path / "0", tmp_path / "1"], tmp_path / "mean.pt")
    found = torch.load(tmp_path / "mean.pt")["model"]
    assert (found["0.weight"].data_ptr() == found["1.weight"].data_ptr()) == all(tied)
    for name, weight in found.items():
        assert_same_bits(weight, mean_of([model.state_dict()[name] for model in models]).float(), name)


@pytest.mark.parametrize(
    ("other", "words"),
    [
        ({"a": torch.ones(2)}, "lacks: b"),
        ({"a": torch.ones(2), "b": torch.ones(2), "c": torch.ones(2)}, "lacks: c"),
        ({"a": torch.ones(2), "b": torch.ones(1, 2)}, "[1, 2]"),
        ({"a": torch.ones(2), "b": torch.ones(2).long()}, "b is"),
    ],
)
def test_sources_that_differ_are_an_error(tmp_path, other, words):
    sources = files_of(tmp_path, other, {"a": torch.ones(2), "b": torch.ones(2)})
    said = tool("average", *sources, tmp_path / "mean", status=2).stderr
    assert words in said and all(path.name in said for path in sources)
    assert not (tmp_path / "mean").exists()
    tool("average", *sources, tmp_path / "mean", "--include", "a")


def test_quantized_weights_have_no_mean(tmp_path):
    sources = files_of(tmp_path, *({"q.weight": torch.full([4], n).char(), "q.scale": torch.ones(1)} for n in (1, 3)))
    assert "q.weight differs" in tool("average", *sources, tmp_path / "mean", status=2).stderr
    tool("average", sources[0], sources[0], tmp_path / "mean")


@pytest.mark.parametrize("text", ["1", "1,2,3", "1,", "a,b", "1,nan", "1,-1", "0,0", "1;2"])
def test_bad_coefficients_are_refused(tmp_path, text):
    sources = files_of(tmp_path, *[{"w": torch.ones(2)}] * 2)
    assert "--coefficients" in tool("average", *sources, tmp_path / "mean", f"--coefficients={text}", status=2).stderr


def test_no_source_is_written_over(tmp_path):
    sources = files_of(tmp_path, *({"w": torch.full([2], float(n))} for n in range(3)))
    before = [path.read_bytes() for path in sources]
    assert "exists" in tool("average", *sources, status=2).stderr
    tool("average", *sources, sources[0], "--force", status=2)
    assert [path.read_bytes() for path in sources] == before


@pytest.mark.parametrize("name", ["native", "state.pt"])
def test_damage_in_an_earlier_source_is_found(tmp_path, name):
    (source,) = files_of(tmp_path, {"w": torch.randn(100_000)})
    tool("convert", source, tmp_path / name)
    flip(next(tmp_path.glob("native/*.safetensors"), tmp_path / name), 200_000)
    assert name in tool("average", tmp_path / name, source, tmp_path / "mean", status=2).stderr
    assert not (tmp_path / "mean").exists()


def test_memory_does_not_follow_a_tensors_size(tmp_path):
    (source,) = files_of(tmp_path, {"w": torch.ones(2**25)})
    peak, _ = measure("average", source, source, source, tmp_path / "mean.safetensors", "--memory", "32M")
    assert peak <= 48
