"""Makes gloo's groups look like NCCL's: they take only contiguous tensors on the current device, and answer late."""

import inspect

import torch.distributed as dist

# For each collective, its arguments that are only read, and those that are written.
_ARGUMENTS = {
    "all_gather": (["tensor"], "tensor_list"),
    "all_gather_into_tensor": (["input_tensor"], "output_tensor"),
    "all_reduce": ([], "tensor"),
    "all_to_all_single": (["input"], "output"),
    "broadcast": ([], "tensor"),
    "reduce_scatter_tensor": (["input"], "output"),
}


class _Queued:
    """Of a collective with async_op."""

    def wait(self):
        return True


def functions(runtime, kernels, calls):
    """By their names in torch.distributed. Each collective adds its name to `calls`."""

    def on_device(name, read, written):
        original = getattr(dist, name)

        def collective(*args, **kwargs):
            given = inspect.signature(original).bind(*args, **kwargs).arguments
            is_list, is_async = isinstance(given[written], list), given.pop("async_op", False)
            inputs, outputs = [given[key] for key in read], given[written] if is_list else [given[written]]
            for tensor in inputs + outputs:
                if not tensor.is_cuda:
                    raise RuntimeError(f"No backend type associated with device type {tensor.device.type}")
                if not tensor.is_contiguous():
                    raise ValueError("Tensors must be contiguous")
                assert tensor.device.index == runtime.index_of(), f"{name} on {tensor.device}, another rank's device"

            def on_host(inputs, outputs):
                original(**given | dict(zip(read, inputs, strict=True)) | {written: outputs if is_list else outputs[0]})

            calls.append(name)
            kernels.through_host(inputs, outputs, on_host)
            return _Queued() if is_async else None

        return collective

    names = {"get_backend": lambda group=None: dist.Backend.NCCL, "get_backend_config": lambda group=None: "cuda:nccl"}
    return names | {name: on_device(name, *arguments) for name, arguments in _ARGUMENTS.items()}
