"""DeepSpeed judges what we take a config to mean: its defaults, and the spellings that it converts."""

import inspect
import json

import torch

from support.cli import inspect as inspect_checkpoint
from support.cli import optstate
from support.paths import case_path
from support.ranks import run_ranks
from support.zero_engine import prepare_deepspeed
from support.zero_files import load

BATCH = {"train_batch_size": 1}
ENGINES = [
    {},
    {"zero_optimization": True, "gradient_clipping": 0, "bfloat16": {"enabled": "yes"}},
    {"zero_optimization": {"stage": "3", "sub_group_size": "auto"}, "fp16": {"enabled": 1, "hysteresis": "auto"}},
    {"zero_optimization": {"stage": 3.0, "sub_group_size": "500"}, "fp16": {"enabled": "on", "hysteresis": "5"}},
    {"zero_optimization": {"stage": 2, "cpu_offload": "true"}, "gradient_clipping": 0.5, "bf16": {"enabled": "off"}},
]
OPTIMIZERS = [
    {"type": "Adam", "params": {"torch_adam": True}},
    {"type": "Adam", "params": {"torch_adam": True, "adam_w_mode": False}},
    *({"type": name} for name in ("Adagrad", "SGD", "RMSprop", "Adadelta", "Adamax", "NAdam", "RAdam", "ASGD")),
]
SETTINGS = ("lr", "betas", "eps", "weight_decay")


def _engine_settings():
    deepspeed = prepare_deepspeed()
    found = []
    for engine in ENGINES:
        config = deepspeed.DeepSpeedConfig(BATCH | engine)
        zero, fp16 = config.zero_config, config.float16_config
        found.append(
            {
                "stage": int(zero.stage),
                "offload": zero.offload_optimizer.device if zero.offload_optimizer else "none",
                "clipping": config.gradient_clipping,
                "dtype": "F16" if fp16.enabled else "BF16" if config.bfloat16_config.enabled else "F32",
                "scaler": fp16.dynamic_loss_scale_args() if fp16.enabled else None,
                "sub_group_size": zero.sub_group_size,
            }
        )
    return json.loads(json.dumps(found))


def _optimizer_settings():
    """Classes that need a device or a compiler to start are asked for their signature."""
    deepspeed = prepare_deepspeed()
    found = []
    for block in OPTIMIZERS:
        model = torch.nn.Linear(2, 2)
        config = BATCH | {"optimizer": block}
        made = deepspeed.initialize(model=model, model_parameters=model.parameters(), config=config)[1]
        found.append((block, type(made).__name__.lower(), made.defaults))
    ops = deepspeed.ops
    for name, classes in {
        "AdamW": (ops.adam.FusedAdam, ops.adam.DeepSpeedCPUAdam),
        "Lion": (ops.lion.FusedLion, ops.lion.DeepSpeedCPULion),
        "Adagrad": (ops.adagrad.DeepSpeedCPUAdagrad,),
        "Lamb": (ops.lamb.FusedLamb,),
    }.items():
        for class_ in classes:
            defaults = {key: given.default for key, given in inspect.signature(class_).parameters.items()}
            found.append(({"type": name}, name.lower(), defaults))
    return json.loads(json.dumps([(block, name, [of.get(key) for key in SETTINGS]) for block, name, of in found]))


def answer(config, path):
    path.write_text(json.dumps(BATCH | config))
    return json.loads(optstate("config", path, "--json").stdout)


def test_the_engine_settings_are_deepspeeds(tmp_path):
    for number, (engine, judged) in enumerate(zip(ENGINES, run_ranks(1, _engine_settings)[0], strict=True)):
        path, out = tmp_path / "ds.json", tmp_path / str(number)
        ours = answer(engine, path)
        assert (ours["zero_stage"], ours["offload"]) == (judged["stage"], judged["offload"])
        assert (ours["max_grad_norm"] or 0) == judged["clipping"]

        optstate("convert", case_path("dcp-fsdp2-dp3"), out, "--to", "deepspeed", "--dp", 1, "--config", path)
        written = inspect_checkpoint(out)
        assert written["layout"]["zero_stage"] == judged["stage"]
        assert written["tensors"]["model/embed.weight"]["dtype"] == judged["dtype"]
        if judged["scaler"]:
            saved = load(next(out.glob("*/*optim_states.pt")))
            scaler = vars(saved["optimizer_state_dict"]["loss_scaler"])
            assert {key: scaler[key.replace("init_", "cur_")] for key in judged["scaler"]} == judged["scaler"]
            assert saved["ds_config"]["zero_optimization"]["sub_group_size"] == judged["sub_group_size"]


def test_the_optimizers_defaults_are_deepspeeds(tmp_path):
    for block, name, settings in run_ranks(1, _optimizer_settings)[0]:
        ours = answer({"optimizer": block}, tmp_path / "ds.json")
        assert (ours["optimizer"], [ours[key] for key in SETTINGS]) == (name, settings)
