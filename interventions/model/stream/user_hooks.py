"""Keep edges right under the user's own hooks.

A hook on a head, an MLP or the embedding changes what a writer writes, and edges take that in. A hook elsewhere in a
block may only look, or add a vector that does not depend on the activation, as steering does. Anything else, such as
an autoencoder in the stream, makes the stream something other than the sum of its writers.

In a post-norm model the vector must be added between two blocks, since edges must know what each norm is given.
"""

import re
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from interventions.core.errors import UnsupportedModel
from interventions.core.rows import Rows
from interventions.core.sites import PROJECTIONS, Kind, Point
from interventions.model.anatomy.encoders import is_bridge
from interventions.model.anatomy.outline import Model, body_of, hook_name, shape_of
from interventions.model.anatomy.state import has_foreign_hooks, hooked_modules
from interventions.model.running.forward_calls import ForwardCall
from interventions.model.running.runner import Runner
from interventions.tensors.devices import full_precision
from interventions.tensors.layers import rounding, widen

_WITHIN_A_NODE = (
    r"(?!blocks\.).*|blocks\.0\.(hook_in|hook_resid_pre)|blocks\.\d+\.(mlp\..*|hook_(mlp|mixer|embedding)_out|ln2_post\..*"
    r"|attn\.(hook_z|o\.hook_in|hook_pattern|hook_attn_scores|hook_rot_[qk]))"
)


def in_the_stream(model: Model) -> dict[str, nn.Module]:
    """The modules with hooks of the user's that are not within a writer, by name."""
    model = body_of(model)  # a classifier's head comes after the stream
    hooked = hooked_modules(model)
    if not hooked:
        return {}
    names: dict[nn.Module, list[str]] = {module: [] for module in hooked}  # a bridge has several for one hook point
    for name, module in *model.hook_dict.items(), *model.named_modules():
        if module in names:
            names[module].append(name.replace("._original_component", ""))
    whole_mlp = "" if is_bridge(model) else r"blocks\.\d+\.mlp"  # a bridge's comes after the hook on its output
    within = re.compile(f"{_WITHIN_A_NODE}|{whole_mlp}")
    return {
        min(known, key=len, default=f"a {type(module).__name__}"): module
        for module, known in names.items()
        if not any(map(within.fullmatch, known))
    }


def _between_nodes(model: Model) -> dict[str, nn.Module]:
    """Those of `in_the_stream` that are not on a reader's own input, such as a head's query."""
    shape, points = shape_of(model), model.hook_dict
    inputs = shape.points(*PROJECTIONS, Kind.MIXER_IN, Kind.ATTENTION_IN, Kind.EMBEDDING_IN)
    readers = {points.get(hook_name(point, shape)) for point in [*inputs, shape.final]}
    return {name: module for name, module in in_the_stream(model).items() if module not in readers}


def _inside_blocks(model: Model) -> set[str]:
    """The names of those of `_between_nodes` that are not on what one block hands to the next."""
    shape, points = shape_of(model), model.hook_dict
    ends = "hook_resid_pre", shape.output_hook
    between = {points.get(f"blocks.{layer}.{end}") for layer in range(shape.n_layers) for end in ends}
    return {name for name, module in _between_nodes(model).items() if module not in between}


def refuse_stream_hooks(model: Model, writer: Point, stream: Point) -> None:
    """Raise if a hook may rewrite the stream after `writer` has written to it, and before it is read at `stream`.

    Hook functions act within the user's own run, where another hook cannot be tried out to see what it does.
    """
    suspects = {name: module for name, module in _between_nodes(model).items() if has_foreign_hooks(module)}
    if not suspects:
        return
    shape, points = shape_of(model), model.hook_dict
    places = {points.get(hook_name(point, shape)): point for point in shape.points(Kind.RESIDUAL)}
    for name, module in suspects.items():
        block = re.match(r"blocks\.(\d+)", name)
        if module in places:
            between = writer < places[module] <= stream
        else:  # where in its block it lies is not known
            between = block is None or writer.layer <= int(block[1]) <= stream.layer
        if between:
            raise UnsupportedModel(
                f"Edges are gated across the hook on {name}. If that rewrites the residual stream, the stream is no "
                "longer the sum of the heads and MLPs, and edges are not defined. To look at it use hooks.record or "
                "run_with_cache, and to add a vector use hooks.steer. Otherwise gate heads and MLPs in place of edges."
            )


@torch.no_grad()
@full_precision()
def check_stream_hooks(model: Model, rows: Rows, differentiated: bool, post_norm: bool) -> None:
    """Raise if, on these rows, a hook of the user's changes the stream in a way that edges cannot follow."""
    # Patched edges act on a reader before the user's hooks do, but gradients are taken after them.
    shape, suspects = shape_of(model), in_the_stream(model) if differentiated else _between_nodes(model)
    if not suspects:
        return
    first = hook_name(Point(0, Kind.RESIDUAL), shape)
    plain = _changes(model, rows, suspects, [])
    other = _changes(model, rows, suspects, [(first, lambda x, hook: x.roll(1, -1))])
    allowed, inside = rounding(next(model.parameters()).dtype), _inside_blocks(model) if post_norm else set()
    for key, (added, size) in plain.items():
        if key[0] in inside and not float(added.norm()) <= allowed * size:
            raise UnsupportedModel(
                f"Your hook on {key[0]} changes the residual stream inside a block that normalises it, where edges "
                "cannot follow. Move it between two blocks, as hooks.steer(model, 'r4', vector) does, or onto a head "
                "or an MLP. Or use over='nodes' or path_patch."
            )
        if not float((added - other[key][0]).norm()) <= allowed * size:
            raise UnsupportedModel(
                f"Your hook on {key[0]} rewrites the activation there, so the residual stream is no longer the sum of "
                "the heads and MLPs, and edges are not defined. Hooks on heads, MLPs and neurons work with edges, "
                "and so does adding a fixed vector. Remove that hook, or use over='nodes' or path_patch."
            )


def _changes(
    model: Model, rows: Rows, modules: dict[str, nn.Module], hooks: list[Any]
) -> dict[tuple[str, str], tuple[Tensor, float]]:
    """What the hooks add to the input and to the output of each module, and the size of what they leave there."""
    before: dict[tuple[str, str], Tensor] = {}
    found = {}

    def note(key: tuple[str, str], last: bool, module: nn.Module, *values: Any) -> None:
        x = values[-1][0] if isinstance(values[-1], tuple) and values[-1] else values[-1]
        if isinstance(x, Tensor) and last:
            found[key] = widen(x).flatten() - before[key], float(widen(x).norm())
        elif isinstance(x, Tensor):
            before[key] = widen(x).flatten().clone()

    with ExitStack() as stack:
        for name, module in modules.items():
            for side, add in ("input", module.register_forward_pre_hook), ("output", module.register_forward_hook):
                stack.enter_context(add(partial(note, (name, side), False), prepend=True))
                stack.enter_context(add(partial(note, (name, side), True)))
        Runner(model)(rows.tokens, rows.real, hooks, call=ForwardCall.of(rows))
    return found
