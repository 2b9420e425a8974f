"""Train some rows or columns of a weight, and leave the rest of it untouched.

The weight itself stays frozen. A small parameter holds the chosen values, and a hook adds what their change does to
the layer's output. So gradients, optimiser state and weight decay exist for those values alone, and autograd stops at
the lowest of them.
"""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from interventions.adapter import output_axis


@dataclass(frozen=True, eq=False)
class Part:
    """A whole parameter, or its `indices` along an `axis`, in which case it belongs to the projection `owner`."""

    parameter: nn.Parameter
    owner: Any = None
    axis: int = 0
    indices: frozenset[int] | None = None


class Trainable(nn.Module):
    """A frozen module in which `parts` are trained. Its weights may belong to another model, and are never written."""

    def __init__(self, module: Any, parts: Iterable[Part]) -> None:
        super().__init__()
        self.module, self.slices = module, nn.ModuleList()
        merged: dict[nn.Parameter, Part] = {}
        for part in parts:
            before = merged.get(part.parameter, part)
            whole = before.indices is None or part.indices is None
            merged[part.parameter] = replace(part, indices=None if whole else before.indices | part.indices)  # type: ignore[operator]
        for parameter, part in merged.items():
            if part.indices is None or len(part.indices) == parameter.shape[part.axis]:
                parameter.data = parameter.data.clone(memory_format=torch.contiguous_format)
                parameter.requires_grad_(True)
            else:
                self.slices.append(_Slice(part))

    @property
    def size(self) -> int:
        return sum(parameter.numel() for parameter in self.parameters() if parameter.requires_grad)

    def merged(self) -> Any:
        """The module with the trained values in their places."""
        for piece in self.slices:
            piece.merge()  # type: ignore[operator]
        return self.module.requires_grad_(False)


class _Slice(nn.Module):
    def __init__(self, part: Part) -> None:
        super().__init__()
        self.part = part
        self.indices = torch.tensor(sorted(part.indices or ()), device=part.parameter.device)
        self.start = part.parameter.detach().index_select(part.axis, self.indices)
        self.values = nn.Parameter(self.start.clone())
        self.handle = part.owner.register_forward_hook(self._corrected)

    def _corrected(self, owner: nn.Module, inputs: tuple[Tensor], output: Tensor) -> Tensor:
        change = self.values - self.start
        if change.ndim == 1:
            return output + output.new_zeros(output.shape[-1]).index_copy(0, self.indices, change.to(output))
        matrix = change if output_axis(owner) == 1 else change.T
        if self.part.axis == output_axis(owner):
            return output.index_add(-1, self.indices, (inputs[0] @ matrix).to(output))
        return output + inputs[0][..., self.indices] @ matrix

    def merge(self) -> None:
        self.handle.remove()
        self.part.parameter.data = self.part.parameter.data.index_copy(self.part.axis, self.indices, self.values.data)
