"""Text that the command reads and prints: encodings, the syntax of plans and names files, and strict JSON."""

import json
import math
import shutil

import pytest
import torch

from support.cli import inspect, optstate
from support.paths import case_facts, case_path

PADDLE, INDEXED = case_path("paddle-tp2"), case_path("torch-save-legacy")
NAMES = case_facts("torch-save-legacy")["values"]["param_names"]
NEW_NAME = "\u0441\u043b\u043e\u0439\U0001f600"
PLAN = json.dumps({"rename": {"up.*": f"{NEW_NAME}.*"}}, ensure_ascii=False, indent=1)
MARKED = ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"]


def marked(text, encoding):
    return ("\ufeff" + text.replace("\n", "\r\n")).encode(encoding)


def with_plan(folder, content, name="plan.json", status=0):
    (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return optstate("inspect", PADDLE, "--plan", folder / name, status=status)


@pytest.mark.parametrize("encoding", MARKED)
def test_a_byte_order_mark_declares_the_encoding(tmp_path, encoding):
    assert f"model/{NEW_NAME}.weight" in with_plan(tmp_path, marked(PLAN, encoding)).stdout


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (PLAN.encode("cp1251", "ignore"), "line 3: this is not UTF-8"),
        (PLAN.encode("shift_jis", "ignore"), "line 3: this is not UTF-8"),
        (b"# \xed\xa0\x80\n{}", "line 1: this is not UTF-8"),
        (PLAN.encode("utf-16-le"), "without a byte order mark"),
        (marked(PLAN, "utf-16-le")[:-1], "this is not UTF-16LE"),
        (b"\xfe\xff\xd8\x00\x00{\x00}", "line 1: this is not UTF-16BE"),
    ],
    ids=["cp1251", "shift-jis", "surrogate", "unmarked", "cut", "half a pair"],
)
def test_any_other_encoding_is_refused_by_name(tmp_path, content, words):
    path = tmp_path / "typed.json"
    path.write_bytes(content)
    for command in (
        ["config", path],
        ["convert", PADDLE, tmp_path / "out", "--to", "deepspeed", "--dp", 2, "--config", path],
        ["inspect", PADDLE, "--plan", path],
        ["inspect", INDEXED, "--names", path],
    ):
        message = optstate(*command, status=2).stderr
        assert words in message
        assert str(path) in message


@pytest.mark.parametrize(("case", "name"), [("deepspeed-zero2-bf16-dp3", "latest"), ("hf-sharded", "*.index.json")])
def test_a_checkpoints_text_files_follow_the_same_rule(tmp_path, case, name):
    folder = shutil.copytree(case_path(case), tmp_path / "copy")
    (path,) = folder.glob(name)
    text = path.read_text()
    for encoding in MARKED:
        path.write_bytes(marked(text + "\n", encoding))
        optstate("diff", case_path(case), folder)
    path.write_bytes(text.replace("e", "\xe9", 1).encode("latin-1"))
    message = optstate("inspect", folder, status=2).stderr
    assert str(path) in message
    assert "not UTF-8" in message


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("plan.json", '{\n// why\n"rename": {"up.*": "mlp.*",}, /* more */\n}'),
        ("plan.txt", '# why\n{rename: { // more\n"up.*": "mlp.*"}}'),
        ("plan.yaml", "rename:  # why\n  up.*: mlp.*\n"),
        ("plan", "rename:\n\tup.*: mlp.*\n"),
    ],
)
def test_a_plan_is_written_as_a_config_is(tmp_path, name, text):
    assert "model/mlp.weight" in with_plan(tmp_path, text, name).stdout


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ('{"rename": {"up.*": "a.*",\n"up.*": "b.*"}}', "line 2: duplicate key"),
        ('{"rename": {\n"up.*": mlp.*,\n}}', "straight quotes"),
        ('{"rename": {\n"up.*": mlp.* # why\n}}', "straight quotes"),
        ('{"rename": {\n"up.*": \u201cmlp.*\u201d\n}}', "straight quotes"),
        (f"```json\n{PLAN}\n```", "code fence"),
    ],
)
def test_a_slip_in_a_plan_does_not_become_a_name(tmp_path, text, words):
    assert words in with_plan(tmp_path, text, status=2).stderr


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("names", "[ // by index\n" + "".join(f'"{name}", # {i}\n' for i, name in enumerate(NAMES)) + "]"),
        ("names.yml", "".join(f"- {name}  # {i}\n" for i, name in enumerate(NAMES))),
    ],
    ids=["json", "yaml"],
)
def test_a_names_file_takes_comments(tmp_path, name, text):
    (tmp_path / name).write_text(text)
    tensors = inspect(INDEXED, "--names", tmp_path / name)["tensors"]
    assert all(any(key.startswith(f"optimizer/state/{name}/") for key in tensors) for name in NAMES)


def strictly(text):
    """Parses as JavaScript, Go and Rust do between them."""

    def pairs(items):
        assert len(dict(items)) == len(items), items
        return dict(items)

    def finite(digits):
        assert math.isfinite(float(digits))
        return int(digits)

    found = json.loads(text, object_pairs_hook=pairs, parse_int=finite, parse_constant=pytest.fail)
    json.dumps(found, ensure_ascii=False).encode()
    assert "\ufffd" not in text
    return found


def test_inspect_prints_strict_json(tmp_path):
    state = {
        "w": torch.tensor([1e308, -1e308, 1e308, 1e308, math.nan], dtype=torch.float64),
        "losses": [math.inf, (-math.inf, math.nan)],
        "huge": 10**400,
        "\udc80": "\ud800",
        chr(0xDC81): 1,
        "\\udc80": 2,
        "rlo\u202e\x9b": 3,
    }
    torch.save(state, tmp_path / "state.pt")
    text = optstate("inspect", tmp_path / "state.pt", "--json", "--stats").stdout
    found = strictly(text)
    assert text.isascii()
    assert found["values"] == {
        "losses": ["Infinity", ["-Infinity", "NaN"]],
        "huge": str(10**400),
        "\\udc80": "\\ud800",
        "\\udc81": 1,
        "\\\\udc80": 2,
        "rlo\u202e\x9b": 3,
    }
    assert found["stats"]["w"]["norm"] == "Infinity"


def test_a_config_json_keeps_pythons_spelling_of_infinity(tmp_path):
    folder = shutil.copytree(case_path("hf-sharded"), tmp_path / "source")
    config = json.loads((folder / "config.json").read_text()) | {"dtype": "float64", "time_step_limit": [0, math.inf]}
    (folder / "config.json").write_text(json.dumps(config))
    optstate("convert", folder, tmp_path / "out", "--to", "hf", "--dtype", "fp32")
    written = json.loads((tmp_path / "out/config.json").read_text())
    assert (written["dtype"], written["time_step_limit"]) == ("float32", [0, math.inf])


def test_config_prints_strict_json(tmp_path):
    (tmp_path / "ds.yaml").write_text("optimizer: {type: Lamb, params: {max_coeff: .inf, odd: [-.inf, .nan]}}")
    found = strictly(optstate("config", tmp_path / "ds.yaml", "--json").stdout)
    assert found["options"] == {"max_coeff": "Infinity", "odd": ["-Infinity", "NaN"]}


@pytest.mark.parametrize("control", ["\x1b", "\x9b", "\u061c", "\u200f", "\u202e", "\u2067"])
def test_no_control_from_a_config_or_a_plan_is_printed(tmp_path, control):
    odd = f"a{control}b"
    offload = {"device": "nvme", "nvme_path": odd}
    config = {odd: 1, "optimizer": {"type": "Lamb", odd: 1, "params": {odd: odd}}}
    (tmp_path / "ds.json").write_text(json.dumps(config | {"zero_optimization": {"offload_optimizer": offload}}))
    (tmp_path / "bad.json").write_text(json.dumps({"optimizer": {"type": odd}}))
    for done in (
        optstate("config", tmp_path / "ds.json"),
        optstate("config", tmp_path / "ds.json", "--json"),
        optstate("config", tmp_path / "bad.json", status=2),
        with_plan(tmp_path, json.dumps({"rename": {"up.*": f"{odd}.*", odd: "x"}})),
    ):
        assert done.stdout + done.stderr
        assert control not in done.stdout + done.stderr
