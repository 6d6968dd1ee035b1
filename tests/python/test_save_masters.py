"""A save writes the master that the next step would take, and leaves the live one alone."""

import pytest
import torch
from torch import nn

import optstate
import optstate.torch as ost


@pytest.mark.parametrize("how", ["blocking", "eager", "lazy", "state_dict"])
@pytest.mark.parametrize("tier", ["cpu", "nvme"])
@pytest.mark.parametrize(("dtype", "transposed"), [(torch.bfloat16, False), (torch.float16, True)])
def test_an_edit_is_saved_and_can_be_undone(tmp_path, how, tier, dtype, transposed):
    model = nn.Module()
    values = torch.randn(301, 517).to(dtype)
    weight = model.weight = nn.Parameter(values.t() if transposed else values)
    optimizer = ost.AdamW([weight], **({"offload": tier, "offload_dir": tmp_path} if tier == "nvme" else {}))
    weight.grad = torch.randn_like(weight)
    optimizer.step()

    def master():
        return optimizer.state_dict()["state"][0]["master"].clone()

    before, kept = master(), weight.detach().clone()
    expected = before.clone()
    for edited in (weight.data, expected):
        edited[7, 3] = edited[-1, -1] = 9
    state, path = {"model": model, "optimizer": optimizer}, tmp_path / "saved"
    if how == "state_dict":
        saved = master()
    else:
        pending = ost.save(state, path) if how == "blocking" else ost.async_save(state, path, snapshot=how)
        if how == "eager":
            weight.data.copy_(kept)
        if pending:
            pending.result()
        saved = torch.from_numpy(optstate.open(path)["optimizer/state/weight/master"][...])
    weight.data.copy_(kept)
    assert torch.equal(saved, expected)
    assert torch.equal(master(), before)
    assert not torch.equal(before, kept.float())
