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
    real = {name: getattr(dist, name) for name in ("new_group", "get_backend", "get_backend_config", *_ARGUMENTS)}
    real_batch, asked_for_gloo = dist.batch_isend_irecv, set()

    def check(name, tensors):
        calls.append(name)
        for tensor in tensors:
            if not tensor.is_cuda:
                raise RuntimeError(f"No backend type associated with device type {tensor.device.type}")
            if not tensor.is_contiguous():
                raise ValueError("Tensors must be contiguous")
            assert tensor.device.index == runtime.index_of(), f"{name} on {tensor.device}, another rank's device"

    def on_device(name, read, written):
        def collective(*args, **kwargs):
            given = inspect.signature(real[name]).bind(*args, **kwargs).arguments
            if given.get("group") in asked_for_gloo:
                return real[name](**given)
            is_list, is_async = isinstance(given[written], list), given.pop("async_op", False)
            inputs, outputs = [given[key] for key in read], given[written] if is_list else [given[written]]

            def on_host(inputs, outputs):
                hosts = dict(zip(read, inputs, strict=True)) | {written: outputs if is_list else outputs[0]}
                real[name](**given | hosts)

            check(name, inputs + outputs)
            kernels.through_host(inputs, outputs, on_host)
            return _Queued() if is_async else None

        return collective

    def batch_isend_irecv(ops):
        sends, receives = ([op for op in ops if op.op is kind] for kind in (dist.isend, dist.irecv))

        def on_host(inputs, outputs):
            pairs = zip(sends + receives, inputs + outputs, strict=True)
            for work in real_batch([dist.P2POp(op.op, tensor, op.peer, op.group) for op, tensor in pairs]):
                work.wait()

        check("batch_isend_irecv", [op.tensor for op in ops])
        kernels.through_host([op.tensor for op in sends], [op.tensor for op in receives], on_host)
        return [_Queued()]

    def new_group(*args, backend=None, **kwargs):
        group = real["new_group"](*args, backend="gloo", **kwargs)
        asked_for_gloo.update([group] if backend == "gloo" else [])
        return group

    def answering(name, answer):
        return lambda group=None: real[name](group) if group in asked_for_gloo else answer

    return {name: on_device(name, *arguments) for name, arguments in _ARGUMENTS.items()} | {
        "batch_isend_irecv": batch_isend_irecv,
        "new_group": new_group,
        "get_backend": answering("get_backend", dist.Backend.NCCL),
        "get_backend_config": answering("get_backend_config", "cuda:nccl"),
    }
