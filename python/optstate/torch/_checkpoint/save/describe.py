"""Turns a walk into the tree of pieces and values that this rank contributes to a save. It may run on any thread."""

from typing import Any

import numpy as np
import torch

from optstate._values import NewTensor, Piece, Shape
from optstate.torch._checkpoint.save.buffers import Buffer
from optstate.torch._checkpoint.save.downloads import device_pieces, master_pieces, with_weight
from optstate.torch._checkpoint.save.layout import Entry
from optstate.torch._checkpoint.save.replicas import Claim
from optstate.torch._checkpoint.save.walk import NUMPY, Ref, Shards, SpanState, Walk, has_only_scalars
from optstate.torch._core.placement import Place, Span, dtype_name, span_pieces, tensor_pieces

__all__ = ["NUMPY", "Description"]


class Description:
    def __init__(self, walk: Walk, entries: list[Entry], locals_: list[torch.Tensor], snapshot: str | None) -> None:
        """`locals_` has the elements of each entry. `snapshot` is None for a save that blocks."""
        self.tensors: list[tuple[str, NewTensor]] = []
        self._described: list[tuple[bool, Buffer | None]] = []  # of each of them
        self._walk, self._entries, self._locals = walk, entries, locals_
        self._lazy, self._eager = snapshot == "lazy", snapshot == "eager"
        self.tree: dict[Any, Any] = self._mapping(walk.tree)

    def claims(self) -> list[Claim]:
        claims = [Claim(name, None, repr(value)) for name, value in self._walk.values]
        for (name, tensor), (is_placed, buffer) in zip(self.tensors, self._described, strict=True):
            facts = (tensor.dtype, tensor.shape)
            if not is_placed:
                claims.append(Claim(name, None, facts, tensor, 0, buffer))
                continue
            for i, piece in enumerate(tensor.pieces):
                claims.append(Claim(name, (piece.offset, piece.extent, piece.flat), facts, tensor, i, buffer))
        return claims

    def _mapping(self, nodes: dict[Any, Any]) -> dict[Any, Any]:
        mapping = type(nodes)()
        for key, node in nodes.items():
            mapping[key] = self._tensor(node, mapping, key) if type(node) is Ref else self._item(node)
        return mapping

    def _item(self, node: Any) -> Any:
        if isinstance(node, dict):
            return self._mapping(node)
        if isinstance(node, Ref):
            return self._tensor(node, {}, "")
        if isinstance(node, SpanState):
            return self._span_state(node)
        if isinstance(node, Shards):
            return self._shards(node)
        if isinstance(node, (list, tuple)) and not has_only_scalars(node):
            return type(node)(map(self._item, node))
        return node

    def _new_tensor(
        self,
        name: str,
        dtype: str,
        shape: Shape,
        pieces: list[Piece],
        attributes: dict[str, Any],
        *,
        is_placed: bool,
        lazy: bool = False,
        buffer: Buffer | None = None,
    ) -> NewTensor:
        tensor = NewTensor(dtype, shape, pieces, [(0, 1)] * len(pieces), attributes, lazy)
        self.tensors.append((name, tensor))
        self._described.append((is_placed, buffer))
        return tensor

    def _pieces(self, ref: Ref) -> list[Piece]:
        entry = self._entries[ref]
        return (device_pieces if entry.is_staged else tensor_pieces)(self._locals[ref], entry.place)

    def _tensor(self, ref: Ref, parent: dict[Any, Any], key: Any) -> NewTensor:
        name, dtype, place, attributes, lazy, is_buffer, _ = self._entries[ref]
        walk, pieces, buffer = self._walk, self._pieces(ref), None
        if is_buffer and len(pieces) <= 1:
            buffer = Buffer(id(walk.tensors[ref]) in walk.interchangeable, parent, key)
            walk.facts.has_buffers = True
        walk.facts.sharded_tensors |= place.described
        attributes = attributes | walk.attributes.get(ref, {})
        lazy &= self._lazy
        return self._new_tensor(
            name, dtype, place.shape, pieces, attributes, is_placed=place.described, lazy=lazy, buffer=buffer
        )

    def _shards(self, node: Shards) -> NewTensor:
        self._walk.facts.sharded_tensors = True
        pieces = [piece for ref in node.refs for piece in self._pieces(ref)]
        lazy = self._lazy and all(self._entries[ref].lazy for ref in node.refs)
        return self._new_tensor(
            node.name, dtype_name(node.dtype), node.shape, pieces, node.attributes, is_placed=True, lazy=lazy
        )

    def _span_state(self, node: SpanState) -> dict[str, Any]:
        count = np.array(node.step, np.float32)
        step = [Piece((), (), "float32", count.ctypes.data, count)]
        state = {"step": self._new_tensor(f"{node.name}/step", "float32", (), step, {}, is_placed=False)}
        for field, span in node.spans.items():
            if field == "master" and node.weight is not None:
                pieces = self._master(span, node.place, node.weight)
            else:
                pieces = span_pieces(span, node.place)
            lazy = self._lazy or not isinstance(span.data, torch.Tensor)
            state[field] = self._new_tensor(
                f"{node.name}/{field}", dtype_name(span.dtype), node.place.shape, pieces, {}, is_placed=True, lazy=lazy
            )
        return state

    def _master(self, span: Span, place: Place, ref: Ref) -> list[Piece]:
        """The master as the next step would take it: where the weight was changed from outside, that counts.

        The live master stays as it is, since the change may be undone, as when averaged weights are swapped in.
        """
        local = self._locals[ref].detach()
        if self._entries[ref].is_staged:
            return master_pieces(span, place, local)
        weight = local.reshape(-1)[span.begin : span.end].contiguous()
        if isinstance(span.data, torch.Tensor):
            current = with_weight(span.data.data_ptr(), None, span.data, weight)
        else:  # it is read after the call
            current = with_weight(span.stream_offset, span.data, span.data, weight.clone() if self._eager else weight)
        return span_pieces(span._replace(data=current, stream_offset=0), place)
