"""`optstate config`: which optimizer a config selects, however the file was saved."""

import json

import pytest

from support.cli import optstate

ANSWER_KEYS = ("optimizer", "implementation", "offload", "zero_stage", "lr", "betas", "eps", "weight_decay")
OFFLOAD = {"stage": 2, "offload_optimizer": {"device": "cpu"}}
PARAMS = {"lr": 3e-5, "betas": [0.8, 0.95], "eps": 1e-6, "weight_decay": 0.05}
JSON_TEXT = json.dumps({"optimizer": {"type": "AdamW", "params": PARAMS}, "zero_optimization": OFFLOAD}, indent=2)
YAML_TEXT = """\
type: sft
optimizer:
  learning_rate: 3e-5
  betas:
    - 0.8
    - 0.95
  eps: 1.0e-6
  weight_decay: 0.05
deepspeed:
  zero_optimization:
    stage: 2
    offload_optimizer:
      device: cpu
checkpoint:
  - type: huggingface
    output_dir: out
"""
ANSWER = ("adamw", "cpu", "cpu", 2, 3e-5, [0.8, 0.95], 1e-6, 0.05)


@pytest.fixture
def run(tmp_path):
    def run_on(content, *flags, name=None, status=0):
        is_yaml = isinstance(content, str) and not content.startswith("{")
        path = tmp_path / (name or ("run.yaml" if is_yaml else "ds.json"))
        text = json.dumps(content) if isinstance(content, dict) else content
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        return optstate("config", path, *flags, status=status)

    return run_on


@pytest.fixture
def choose(run):
    return lambda content, **options: json.loads(run(content, "--json", **options).stdout)


def answer(choice):
    return tuple(choice[key] for key in ANSWER_KEYS)


def warned(choice, *words):
    return any(all(word in warning for word in words) for warning in choice["warnings"])


@pytest.mark.parametrize(
    ("block", "device", "expected"),
    [
        ({"type": "Adam"}, "none", ("adamw", "device")),
        ({"type": "Adam"}, "cpu", ("adamw", "cpu")),
        ({"type": "ADAMW"}, "nvme", ("adamw", "cpu")),
        ({"type": "adam", "params": {"adam_w_mode": False}}, "cpu", ("adam", "cpu")),
        ({"type": "AdamW", "params": {"adam_w_mode": False}}, "none", ("adamw", "device")),
        ({"params": {"lr": 0.1}}, "nvme", ("adamw", "cpu")),
        ({"type": "cpu_adam"}, "none", ("adamw", "cpu")),
        ({"type": "FusedAdam"}, "none", ("adamw", "device")),
        ({"type": "Adagrad"}, "cpu", ("adagrad", "cpu")),
        ({"type": "Lion"}, "none", ("lion", "device")),
        ({"type": "sgd"}, "cpu", ("sgd", "cpu")),
        ({"type": "Lamb"}, "cpu", ("lamb", "device")),
    ],
)
def test_type_and_offload_select_the_optimizer(choose, block, device, expected):
    choice = choose({"optimizer": block, "zero_optimization": {"stage": 3, "offload_optimizer": {"device": device}}})
    assert answer(choice)[:3] == (*expected, device)


@pytest.mark.parametrize("device", ["cpu", "nvme"])
@pytest.mark.parametrize("type_", ["fused_adam", "fusedadam", "Fused_Adam_MoE"])
def test_device_only_type_with_offload_names_both_keys_and_both_ways_out(run, type_, device):
    text = YAML_TEXT.replace("optimizer:\n  l", f"optimizer:\n  type: {type_}\n  l").replace("cpu", device)
    message = run(text, status=2).stderr
    for part in ("optimizer.type", "deepspeed.zero_optimization.offload_optimizer.device", "cpu_adam", "remove"):
        assert part in message


def test_each_dialect_keeps_its_defaults(choose):
    deepspeed = choose({"train_batch_size": 8})
    arctic = choose("type: sft\nmodel:\n  name_or_path: x\n")
    assert answer(deepspeed) == ("adamw", "device", "none", 0, 1e-3, [0.9, 0.999], 1e-8, 0)
    assert answer(arctic) == ("adamw", "device", "none", 2, 5e-4, [0.9, 0.999], 1e-8, 0.1)
    assert (deepspeed["max_grad_norm"], arctic["max_grad_norm"]) == (1, 1)
    assert warned(deepspeed, "no optimizer block", "AdamW")
    assert warned(arctic, "no optimizer block", "AdamW")
    assert choose("deepspeed:\n  zero_optimization:\n    overlap_comm: true\n")["zero_stage"] == 0
    assert choose({"zero_optimization": True})["zero_stage"] == 1
    assert choose({"optimizer": {"type": "AdamW", "params": {"torch_adam": True}}})["weight_decay"] == 0.01


def test_deprecated_cpu_offload_works_with_a_warning(choose, run):
    choice = choose({"zero_optimization": {"stage": 2, "cpu_offload": True}})
    assert answer(choice)[1:3] == ("cpu", "cpu")
    assert warned(choice, "cpu_offload", "deprecated", "offload_optimizer")
    assert "both set" in run({"zero_optimization": {**OFFLOAD, "cpu_offload": False}}, status=2).stderr


@pytest.mark.parametrize(
    "content",
    [
        {"cpu_offload": True, "zero_optimization": {"stage": 2}},
        {"offload_optimizer": {"device": "cpu"}, "zero_optimization": {"stage": 2}},
        {"optimizer": {"type": "Adam", "cpu_offload": True}},
        "optimizer:\n  type: fused_adam\ndeepspeed:\n  cpu_offload:\n    device: cpu\n",
    ],
)
def test_offload_at_an_ignored_level_names_the_real_key(choose, content):
    choice = choose(content)
    assert answer(choice)[1:3] == ("device", "none")
    assert warned(choice, "no effect", "zero_optimization.offload_optimizer.device")


def test_auto_stays_auto(choose):
    params = dict.fromkeys(PARAMS, "auto")
    choice = choose({"optimizer": {"type": "AdamW", "params": params}, "zero_optimization": {"stage": "auto"}})
    assert answer(choice)[3:] == ("auto",) * 5


def test_what_is_not_honoured_is_listed(choose, run):
    zero = {"stage": 3, "offload_optimizer": {"device": "cpu", "ratio": 0.7}, "offload_param": {"device": "cpu"}}
    content = {"optimizer": {"type": "Adam", "params": {"fused": 1}}, "zero_optimization": zero, "steps_per_print": 1}
    choice = choose(content)
    assert sorted(choice["not_honoured"]) == [
        "optimizer.params.fused",
        "steps_per_print",
        "zero_optimization.offload_optimizer.ratio",
        "zero_optimization.offload_param",
    ]
    assert all(warned(choice, key, "not honoured") for key in ("ratio", "offload_param", "params.fused"))
    text = run(content).stdout
    assert "steps_per_print" in text
    assert "offload_optimizer.device offloads the optimizer to cpu" in text


@pytest.mark.parametrize(
    ("right", "typed"),
    [
        ("zero_optimization", "zero_optimisation"),
        ("offload_optimizer", "ofload_optimiser"),
        ("weight_decay", "weigth_decay"),
        ("stage", "Stage"),
        ("device", "devcie"),
        ("params", "param"),
        ("lr", "learning_rate"),
    ],
)
def test_a_likely_typo_gets_a_suggestion(choose, right, typed):
    assert choose(JSON_TEXT)["warnings"] == []
    assert warned(choose(JSON_TEXT.replace(f'"{right}"', f'"{typed}"')), typed, "did you mean", f"{right}?")


SAVED_AS = {
    "plain": lambda text: text.encode(),
    "bom": lambda text: text.encode("utf-8-sig"),
    "utf-16 with crlf": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "utf-16-be": lambda text: ("\ufeff" + text).encode("utf-16-be"),
    "utf-32": lambda text: text.encode("utf-32"),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "tabs": lambda text: text.replace("  ", "\t").encode(),
    "no-break spaces": lambda text: text.replace(" ", "\xa0").encode(),
    "comment": lambda text: ("# caf\xe9\n" + text).encode(),
}


@pytest.mark.parametrize("form", SAVED_AS)
def test_files_as_people_save_them(choose, form):
    for text, name in ((JSON_TEXT, "ds.json"), (YAML_TEXT, "run.yml"), (JSON_TEXT, "a"), (YAML_TEXT, "b.txt")):
        choice = choose(SAVED_AS[form](text), name=name)
        assert (answer(choice), choice["warnings"]) == (ANSWER, []), name


def test_hjson(choose):
    text = """// no outer braces
    optimizer: { type: adamw
      /* a block
         comment */ 'params': {lr: 3E-5, betas: [0.8 # first
         0.95,], "eps": "1e-6", weight_decay: 5e-2,},
    }
    note: '''
      two
      lines
      '''
    zero_optimization: {stage: 2.0, reduce_bucket_size: 5e8, offload_optimizer: {device: "\\u0063pu"}}
    """
    assert answer(choose(text, name="ds.hjson")) == ANSWER


def test_yaml_aliases_and_arctic_numbers(choose):
    text = """
shared: &shared {weight_decay: 5%, lr: 1}
optimizer:
  <<: *shared
  lr: 2^-10
deepspeed: {gradient_clipping: 1_0k}
"""
    choice = choose(text)
    assert (choice["lr"], choice["weight_decay"], choice["max_grad_norm"]) == (2**-10, 0.05, 10_000)


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ('{\n"optimizer": {},\n\n"optimizer": {}}', ("line 4", "duplicate", "optimizer")),
        ("optimizer:\n  lr: 1\n  lr: 2\n", ("line 3", "duplicate", "lr")),
        (JSON_TEXT[:-1], ("line 1", "never closed")),
        ('{"optimizer": {"type": Adam,\n}}', ("optimizer.type", "without quotes")),
        ("optimizer:\n  lr: 1\n\tbetas: [0, 0]\n", ("line 3", "tabs")),
        ("optimizer:\n  lr: 1\n  learning_rate: 2\n", ("one setting",)),
        ("deepspeed: configs/zero2.json\n", ("configs/zero2.json",)),
        ({"optimizer": {"type": "AdamWW"}}, ("did you mean AdamW",)),
        ({"optimizer": {"type": "Adam", "params": {"max_grad_norm": 1}}}, ("gradient_clipping",)),
        ({"optimizer": {"type": "Adam", "params": {"lr": -1}}}, ("optimizer.params.lr", "-1")),
        ({"optimizer": {"type": "Adam", "params": {"betas": [0.9, 1]}}}, ("optimizer.params.betas",)),
        ({"optimizer": {"type": "Adam", "params": {"adam_w_mode": "false"}}}, ("true or false",)),
        ({"zero_optimization": {"stage": 1.5}}, ("zero_optimization.stage",)),
        ({"zero_optimization": {"offload_optimizer": {"device": "gpu"}}}, ("none, cpu or nvme",)),
        ({"optimizer": {"type": "Adam", "params": {"lr": None}}}, ("optimizer.params.lr", "no value")),
        ("optimizer:\n  weight_decay:\n", ("optimizer.weight_decay", "no value")),
        ({"fp16": {"enabled": True}, "bf16": {"enabled": "yes"}}, ("both on",)),
        ({"fp16": {"enabled": "maybe"}}, ("fp16.enabled", "true or false")),
        (f"```json\n{JSON_TEXT}\n```\n".encode(), ("code fence",)),
        (b"", ("is empty",)),
        (b"PK\x03\x04\x00\x00\x00", ("not a text file",)),
    ],
)
def test_a_bad_config_says_where_and_why(run, content, words):
    message = run(content, status=2).stderr
    assert all(word in message for word in words), message
    assert "ds.json" in message or "run.yaml" in message
