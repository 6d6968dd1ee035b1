"""Writes a corpus case with an earlier release of DeepSpeed, from its source tree.

    cd tests && python -m generate.deepspeed_releases DEEPSPEED_0_13_5 corpus/deepspeed-0.13.5-moe-ep2-dp4
    cd tests && python -m generate.deepspeed_releases DEEPSPEED_0_10_3 corpus/deepspeed-0.10.3-zero3-dp2

The stand-ins here let those releases import and run on today's PyTorch without a device. None touches what is saved.
"""

import dataclasses
import importlib.machinery
import importlib.util
import logging
import os
import sys
from pathlib import Path
from unittest import mock

import numpy
import pydantic.v1
import torch.distributed.elastic.agent.server.api as elastic

HOW = "Stand-ins for Intel's CPU extensions and for device events let this release run (deepspeed_releases.py)."


def stand_in(*names):
    for name in names:
        sys.modules[name] = importlib.util.module_from_spec(importlib.machinery.ModuleSpec(name, None))


def import_release(source):
    os.environ["DS_ACCELERATOR"] = "cpu"
    os.chdir(source)
    sys.path.insert(0, str(source))
    numpy.BUFSIZE = 8192
    elastic.log, elastic._get_socket_with_port = logging.getLogger(), None
    sys.modules.update(pydantic=pydantic.v1, transformers=None)
    stand_in("intel_extension_for_pytorch", "oneccl_bindings_for_pytorch")
    import deepspeed

    accelerator = deepspeed.get_accelerator()
    accelerator._communication_backend_name = "gloo"
    type(accelerator).Event = mock.Mock(return_value=mock.Mock(elapsed_time=lambda end: 1.0))
    sys.modules["deepspeed.comm.comm"].init_deepspeed_backend = lambda *arguments: None
    stand_in("peft", "transformers", "deepspeed.runtime.zero.muon", "deepspeed.runtime.zero.muon.muon_optimizer")


def main(source, folder):
    sys.path.append(os.getcwd())
    import_release(source)
    from generate.deepspeed_cases import BF16, CORPUS, Tiny, zero
    from generate.deepspeed_runs import Run, write_case

    runs = {
        "deepspeed-0.13.5-moe-ep2-dp4": dataclasses.replace(
            CORPUS["deepspeed-moe-ep2-dp4"],
            covers="MoE as it was saved for years: no param_shapes, buffer_names or ds_config in the model file, so "
            "names come from the weights",
        ),
        "deepspeed-0.10.3-zero3-dp2": Run(
            "ZeRO-3 of 2023 with sub-groups: the optimizer has taken a step at start-up",
            Tiny,
            2,
            zero(3, sub_group_size=100) | BF16,
        ),
    }
    write_case(dataclasses.replace(runs[folder.name], how=HOW), folder)


if __name__ == "__main__":
    main(*(Path(argument).resolve() for argument in sys.argv[1:]))
