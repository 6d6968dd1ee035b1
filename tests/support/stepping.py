"""Seeded parameters and gradients for the optimizers' tests."""

import torch

from support.tensors import assert_same_bits

SHAPES = [(37, 5), (), (0, 3), (70,), (2, 3, 4, 5)]


def make_parameters(dtype=torch.float32, shapes=SHAPES):
    generator = torch.Generator().manual_seed(0)
    return [torch.nn.Parameter(torch.randn(shape, generator=generator).to(dtype)) for shape in shapes]


def gradients(parameters, step):
    generator = torch.Generator().manual_seed(1000 + step)
    return [torch.randn(parameter.shape, generator=generator).to(parameter.dtype) for parameter in parameters]


def set_gradients(parameters, step):
    for parameter, gradient in zip(parameters, gradients(parameters, step), strict=True):
        parameter.grad = gradient


def parameters_of(optimizer):
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def train(optimizer, steps):
    """`steps` is a count, or the range of their numbers."""
    for step in range(steps) if isinstance(steps, int) else steps:
        set_gradients(parameters_of(optimizer), step)
        optimizer.step()
    return optimizer


def snapshot(optimizer):
    """A copy of every weight and every tensor of state."""
    state = optimizer.state_dict()["state"]
    tensors = {f"{index}/{name}": item for index, entry in state.items() for name, item in entry.items()}
    tensors.update({f"{index}/weight": weight for index, weight in enumerate(parameters_of(optimizer))})
    return {name: tensor.detach().clone() for name, tensor in tensors.items()}


def assert_same_snapshots(found, expected):
    assert found.keys() == expected.keys()
    for name in expected:
        assert_same_bits(found[name], expected[name], name)
