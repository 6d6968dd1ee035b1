"""A table inside a model that torch.compile traces."""

import pytest
import torch

import optstate.torch as ost
from support.tables import assert_same_rows, batch


@pytest.mark.filterwarnings("error:Dynamo does not know how to trace")
def test_a_compiled_step_trains_the_same_rows():
    def step(bag, ids, offsets, gradient):
        bag.prefetch(ids)
        ((bag(ids, offsets.int()) * gradient).sum() + bag.lookup(ids.flip(0)).sum()).backward()

    compiled, traced, plain = torch.compile(step, backend="aot_eager"), ost.KVEmbeddingBag(6), ost.KVEmbeddingBag(6)
    for number in range(3):
        compiled(traced, *batch(number))
        step(plain, *batch(number))
    assert_same_rows(traced.export(), plain.export())
