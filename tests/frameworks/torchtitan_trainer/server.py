"""Makes the CPU pass for the accelerator that torchtitan expects, and serves its jobs."""

import sys
import types
from unittest import mock

import torch
import torch._dynamo  # an optimizer imports it on its first step

from support.job_server import serve


def pose_as_accelerator():
    torch._utils._get_available_device_type = lambda: "cpu"
    answers = {
        "get_device_name": "cpu",
        "get_device_properties": types.SimpleNamespace(total_memory=2**30),
        "memory_stats": {},
        "empty_cache": None,
        "reset_peak_memory_stats": None,
    }
    for name, answer in answers.items():
        setattr(torch.cpu, name, lambda *_, answer=answer: answer)


def import_job():
    pose_as_accelerator()
    sys.modules["torchtitan.distributed.minimal_async_ep.kernels"] = mock.MagicMock()  # it needs Triton
    from torchtitan import trainer
    from torchtitan.distributed import utils as distributed
    from torchtitan.models import llama3, qwen3
    from torchtitan.models.common.attention import ScaledDotProductAttention
    from torchtitan.tools import utils

    utils.get_local_device = lambda: torch.device("cpu")
    utils.get_peak_flops = lambda _: 1e12
    distributed.set_pg_timeouts = lambda *_, **__: None
    trainer.time = mock.Mock(wraps=trainer.time, sleep=lambda _: None)  # rank 0 would wait 2 s after each run
    for family in (llama3, qwen3):  # FlexAttention has no backward pass here
        family.get_attention_config = lambda _: ScaledDotProductAttention.Config()

    # Only the activation of the fused SwiGLU is Triton's. Its parameters and their hooks are the real ones.
    sys.modules["triton"] = sys.modules["triton.language"] = mock.MagicMock()
    from torchtitan.overrides import fused_swiglu

    del sys.modules["triton"], sys.modules["triton.language"]
    fused_swiglu._fused_silu_and_mul = fused_swiglu.silu_and_mul_op = lambda gate, up, *_: gate * gate.sigmoid() * up

    import job

    return job.run


if __name__ == "__main__":
    serve(import_job)
