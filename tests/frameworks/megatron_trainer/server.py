"""The process that support/megatron.py starts."""

import os

from support.job_server import serve


def import_job():
    os.environ["CUDA_DEVICE_MAX_CONNECTIONS"] = "1"
    import device
    import torch._dynamo  # noqa: F401  (an optimizer imports it on its first step)

    device.import_megatron()
    import job

    return job.run


if __name__ == "__main__":
    serve(import_job)
