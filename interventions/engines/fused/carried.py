"""Run the hooks that a model carries from within the fused engine.

A hook is shown what it would see in the model itself: whole padded rows, one variant at a time. Tokens before the
recomputed ones come from the unpatched run. That is right as long as the hook's effect on a token does not depend on
later ones, which is checked at every call.
"""

import torch
from jaxtyping import Float
from torch import Tensor, nn

from interventions.core.errors import UnsupportedModel
from interventions.core.gates import Activations
from interventions.core.rows import PackedTokens, Rows
from interventions.core.sites import NODES, PROJECTIONS, Kind, Point
from interventions.engines.fused.step import Packed, whole_rows
from interventions.model import Model, hook_name, hooked_modules, shape_of
from interventions.model.anatomy.state import has_backward_hooks, hook_functions
from interventions.model.running.forward_calls import ForwardCall, declaring
from interventions.tensors.layers import matches

_SITES = Kind.RESIDUAL, *PROJECTIONS, *NODES, Kind.NEURON


class Carried:
    """The user's hooks, by point. Raises `UnsupportedModel` if one is where the fused engine cannot run it.

    Attributes:
        trusted: Whether they are all hook functions of ours that are known to act on each token by itself.
        effective: The hook points that have changed an activation so far.
    """

    def __init__(self, model: Model) -> None:
        self.shape = shape = shape_of(model)
        self.points: dict[Point, list[nn.Module]] = {}
        self.effective: set[nn.Module] = set()
        self.trusted = True
        hooked = hooked_modules(model)
        if not hooked:
            return
        names = [
            (f"blocks.{layer}.{shape.output_hook}", Point(layer + 1, Kind.RESIDUAL)) for layer in range(shape.n_layers)
        ]
        names += [(hook_name(point, shape), point) for point in shape.points(*_SITES)]
        known = model.hook_dict
        places = {known[name]: point for name, point in names if name in known}
        for module in hooked:
            name = vars(module).get("name") or f"a {type(module).__name__}"
            if module not in places:
                raise UnsupportedModel(
                    f"it would skip the hooks of yours on {name}. It runs those on heads, their q, k and v, MLPs, "
                    "neurons and the stream between layers"
                )
            if has_backward_hooks(module):
                raise UnsupportedModel(f"it would skip the backward hooks of yours on {name}")
            kinds = [getattr(function, "by_token", None) for function in hook_functions(module)]
            if False in kinds:
                raise UnsupportedModel(f"the hooks of yours on {name} need whole runs, as those on edges do")
            self.trusted &= all(kinds) and len(kinds) == len(module._forward_hooks) and not module._forward_pre_hooks
        for module, point in places.items():
            if module in hooked:
                self.points.setdefault(point, []).append(module)

    def __call__(
        self, point: Point, live: Packed, packed: PackedTokens, rows: Rows, base: Activations | None, recording: bool
    ) -> Packed:
        if point not in self.points or not len(live):
            return live
        results = []
        with declaring(ForwardCall.of(rows)):
            for variant in live:
                hooked = self._hooked(point, whole_rows(variant, packed, base, (point, "before hooks")))
                if packed.before and base is not None and not self.trusted:
                    self._check_the_past(point, hooked, packed, rows, base)
                results.append(hooked[packed.row, packed.pos])
        if base is not None and recording:
            base.restart[point, "before hooks"], base.restart[point, "hooked"] = live[0].clone(), results[0]
        return torch.stack(results)

    def _hooked(self, point: Point, x: Float[Tensor, "row pos width"]) -> Float[Tensor, "row pos width"]:
        size = x.shape
        for module in self.points[point]:
            before = None if self.trusted or module in self.effective else x.detach().clone()
            x = module(x.unflatten(-1, self.shape.axes(point)) if Kind.Q <= point.kind <= Kind.HEAD else x).reshape(
                size
            )
            if before is not None and not torch.equal(before, x):
                self.effective.add(module)
        return x

    def _check_the_past(
        self, point: Point, hooked: Tensor, packed: PackedTokens, rows: Rows, base: Activations
    ) -> None:
        earlier = torch.arange(len(rows.positions), device=hooked.device) < packed.start[:, None]
        if not matches(hooked.detach()[earlier], base.restart[point, "hooked"][base.index[earlier]]):
            raise UnsupportedModel(
                f"What the hooks of yours on {hook_name(point, self.shape)} do to a token depends on later tokens, on "
                "other prompts or on chance, so a patch cannot be run from the middle. Use engine='hooks'."
            )

    def idle(self) -> list[str]:
        """The names of the hook points that have changed nothing so far."""
        modules = [module for found in self.points.values() for module in found]
        return [str(module.name) for module in modules if module not in self.effective]
