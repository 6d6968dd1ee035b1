"""A name from a file reaches the terminal as text, whichever way Python shows it."""

import pickle

import pytest
import torch
import torch.distributed.checkpoint as dcp

import optstate
import optstate.torch as ost

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")


@pytest.mark.parametrize(
    ("control", "shown"),
    [("\x1b", r"\x1b"), ("\r", r"\x0d"), ("\x9b", r"\x9b"), ("\u202e", r"\u202e"), ("\u2066", r"\u2066")],
)
def test_errors_warnings_and_reprs_escape_it(control, shown, tmp_path):
    path, name, model = tmp_path / "download.pt", f"é{control}x", torch.nn.Linear(1, 1)
    torch.save({name: {"b": 1}, f"{name}.b": 2, "model": {**model.state_dict(), name: torch.ones(1)}}, path)
    with pytest.raises(optstate.MismatchError) as misfit:
        ost.load({"absent": 0}, path)
    with pytest.warns(optstate.CheckpointWarning) as narrowed:
        report = ost.load({"model": {name: torch.ones(1).half()}}, path, strict=False)
    with pytest.raises(optstate.ArgumentError) as clash:
        ost.StorageReader(path).read_metadata()
    texts = [misfit.value, misfit.value.args[0], pickle.loads(pickle.dumps(misfit.value)), clash.value]
    for text in map(str, [*texts, narrowed[0].message, report.warnings[0]]):
        assert f"é{shown}x" in text
        assert control not in text
    with optstate.open(path) as checkpoint, pytest.raises(KeyError) as absent:
        assert control not in repr([checkpoint, checkpoint[f"model/{name}"], report])
        checkpoint["é"]
    assert control not in str(absent.value)


def test_a_name_cannot_forge_a_line(tmp_path):
    torch.save({"a\nAll is well": 1}, tmp_path / "download.pt")
    with pytest.raises(optstate.MismatchError, match=r"a\\x0aAll is well"):
        ost.load({"absent": 0}, tmp_path / "download.pt")


def test_the_name_of_a_pickled_class_is_escaped(tmp_path):
    ost.save({"x": optstate.InertObject(module="m", name="\x1b[2J", call="reduce", args=())}, tmp_path)
    with pytest.raises(dcp.CheckpointException, match=r"m\.\\x1b\[2J"):
        dcp.load({"x": None}, storage_reader=ost.StorageReader(tmp_path))
