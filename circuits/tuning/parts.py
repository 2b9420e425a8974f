"""Train only the rows and columns of weights that a choice of heads, MLPs, layers or embeddings stands for.

The weight itself stays frozen. A small parameter holds the chosen values, and a hook adds what their change does to
the layer's output. So gradients, optimiser state and weight decay exist for those values alone, and autograd stops at
the lowest of them.
"""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from circuits.results import Circuit, Learned, Scores, Selection
from circuits.results.circuit import check_same_model
from interventions.core.graph import Graph
from interventions.core.sites import FAMILIES, Kind, Shape, Site, listed, read_site, select
from interventions.model import Model, layout_of, name_of, output_axis, shape_of

_INPUTS = {"q": Kind.Q, "k": Kind.K, "v": Kind.V}
_GROUPS = "all", "layers", "attention", "embeddings", "unembedding"


@dataclass(frozen=True, eq=False)
class Part:
    """A whole parameter, or its `indices` along an `axis`, in which case it belongs to the projection `owner`."""

    parameter: nn.Parameter
    owner: Any = None
    axis: int = 0
    indices: frozenset[int] | None = None


def checked_names(model: Model, only: object, parts: str) -> list[str]:
    """Check the user's `only=`, and spell each of its items as results do."""
    if not isinstance(parts, str) or not parts or set(parts) - set("qkvo"):
        raise ValueError(f"parts is made of the letters q, k, v and o, as in 'qkv' or 'qkvo', not {parts!r}.")
    shape = shape_of(model)
    if isinstance(only, Learned):
        only = only.as_circuit()
    if isinstance(only, Scores):
        raise TypeError("Scores name every site. Choose some, as in only=scores.top(10) or scores.circuit(300).")
    if isinstance(only, Circuit):
        check_same_model(only, name_of(model), Graph.of(shape))
        only = [node for node in only.nodes if node != "logits"]
    given = ["all"] if only is None else only.sites if isinstance(only, Selection) else listed(only)
    names = list(dict.fromkeys(name for item in given for name in _expanded(item, shape)))
    if not names:
        raise ValueError("only= is empty, so there is nothing to train. Name a head, or pass 'all'.")
    return names


def _expanded(name: object, shape: Shape) -> list[str]:
    if isinstance(name, str):
        if name in ("layers", "attention"):
            return [f"{'layer' if name == 'layers' else 'a'}{layer}" for layer in range(shape.n_layers)]
        if name in _GROUPS:
            return [name]
        if (match := re.fullmatch(r"(a|layer|blocks\.)(\d{1,9})", name)) and int(match[2]) < shape.n_layers:
            return [f"{'a' if match[1] == 'a' else 'layer'}{int(match[2])}"]
    if read_site(name) is not None or name in list(FAMILIES):
        sites = select([name], shape)
        if all(site.point.kind is not Kind.RESIDUAL or site.point.layer == 0 for site in sites):
            return ["embeddings" if site.point.kind is Kind.RESIDUAL else str(site) for site in sites]
    last = shape.n_layers - 1
    raise ValueError(
        f"Cannot train {name!r}. Valid: heads a0.h0 to a{last}.h{shape.n_heads - 1}, or their <q>, <k> or <v>; MLPs m0 "
        f"to m{last}, or neurons such as m0.n0; attention layers a0 to a{last}; whole blocks layer0 to layer{last}; a "
        f"Circuit; or heads, mlps, {', '.join(_GROUPS)}."
    )


def parts_of(module: Any, shape: Shape, names: list[str], parts: str, whole_layers: bool) -> Iterator[Part]:
    """Yield the parts that these names stand for, which may overlap. A head's key and value are its whole group's."""

    def whole(*modules: Any) -> Iterator[Part]:
        return (Part(parameter) for inner in modules for parameter in inner.parameters())

    def within(layer: int, *paths: str) -> list[Any]:
        return [module.get_submodule(layout_of(module).name(layer, path)) for path in paths]

    for name in names:
        site = read_site(name)
        if name in ("all", "unembedding"):
            yield from whole(module if name == "all" else module.get_output_embeddings())
        elif name == "embeddings":
            yield from whole(*(inner for inner in module.modules() if isinstance(inner, torch.nn.Embedding)))
        elif site is None:
            layout, layer = layout_of(module), int(name.lstrip("layer"))
            block = module.get_submodule(layout.blocks)[layer]
            yield from whole(*([block] if name.startswith("layer") else within(layer, *layout.qkv, layout.out)))
        elif site.point.kind in (Kind.MLP, Kind.NEURON):
            *ups, down = within(site.point.layer, *layout_of(module).ups, layout_of(module).down)
            if site.point.kind is Kind.MLP:
                yield from whole(*ups, down)
            else:
                yield from (part for up in ups for part in _outputs(up, [site.unit]))
                yield Part(down.weight, down, 1 - output_axis(down), frozenset([site.unit]))
        else:
            yield from _head(module, shape, site, parts, whole_layers)


def _head(module: Any, shape: Shape, site: Site, parts: str, whole_layers: bool) -> Iterator[Part]:
    layout, (layer, kind) = layout_of(module), site.point
    for part in [_INPUTS[letter] for letter in parts if letter != "o"] if kind is Kind.HEAD else [kind]:
        path, outputs = layout.outputs(part, shape)
        projection = module.get_submodule(layout.name(layer, path))
        unit = site.unit * len(outputs) // shape.n_heads if kind is Kind.HEAD else site.unit
        yield from _outputs(projection, outputs[unit].tolist())
        if whole_layers:
            yield Part(projection.weight)
    if kind is Kind.HEAD and "o" in parts:
        out = module.get_submodule(layout.name(layer, layout.out))
        rows = range(site.unit * shape.d_head, (site.unit + 1) * shape.d_head)
        yield Part(out.weight) if whole_layers else Part(out.weight, out, 1 - output_axis(out), frozenset(rows))


def _outputs(projection: Any, indices: list[int]) -> Iterator[Part]:
    yield Part(projection.weight, projection, output_axis(projection), frozenset(indices))
    if projection.bias is not None:
        yield Part(projection.bias, projection, 0, frozenset(indices))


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
