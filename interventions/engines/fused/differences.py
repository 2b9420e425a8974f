"""Products of differences: the speed of half precision, with effects that keep their digits.

A patched run differs little from the unpatched one, and a projection is linear:

    y = y_unpatched + (x - x_unpatched) @ W

Only that product is done in half precision, and all else stays in float32. Its rounding is then a share of the patch's
effect, and not of the activation. The formula holds for any run in the place of the unpatched one, so a poor choice
costs only accuracy.

It costs one more unpatched run of the recomputed tokens, and memory for each projection's input and output there.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from jaxtyping import Float, Int
from torch import Tensor

from interventions.tensors.layers import Half, Linear


class Differences:
    """The products of one batch. A projection that it has not noted gets only its backward pass in half precision.

    `reads` says which of the batch's `tokens` are read, since some parts of a run are computed only for those.
    """

    def __init__(self, half: Half, tokens: int = 0, reads: Int[Tensor, " read"] | None = None) -> None:
        self.half, self.tokens, self.reads, self._noting = half, tokens, reads, False
        self._inputs: dict[tuple[Linear, int], Float[Tensor, "token d_in"]] = {}
        self._outputs: dict[tuple[Linear, int], Float[Tensor, "token d_out"]] = {}

    @contextmanager
    def noting(self, undo: Callable[[], object]) -> Iterator[None]:
        """The products within this are those of the unpatched run, and are done in full. If it fails, call `undo`."""
        self._noting = True
        try:
            yield
        except BaseException:
            undo()
            raise
        self._noting = False

    def note(self, linear: Linear, x: Float[Tensor, "token d_in"]) -> None:
        """Keep a projection's unpatched input. Its output is computed once it is needed."""
        self._inputs[linear, len(x)] = x.to(linear.weight.device)

    def __call__(
        self, linear: Linear, x: Float[Tensor, "... d_in"], tokens: int, out: Tensor | None = None
    ) -> Float[Tensor, "... d_out"]:
        """`x` has so many tokens of each variant in turn, unless the model has chosen some, as for an expert.

        `out` is spare memory for the result.
        """
        key, rows = (linear, tokens), x.shape[:-1].numel()
        if self._noting:
            y = linear(x)
            if rows == tokens:  # the model may go on to change either in place
                self._inputs[key] = x.to(y.device).reshape(tokens, -1).clone()
                self._outputs[key] = y.view(tokens, -1).clone()
            return y
        if x.requires_grad and self.half.dtype == torch.float16:  # many gradients are too small for that type
            return linear(x)
        if key not in self._inputs and (linear, self.tokens) in self._inputs and self.reads is not None:
            every = self._inputs[linear, self.tokens]
            if tokens == len(self.reads):
                self._inputs[key] = every[self.reads.to(every.device)]
        if key not in self._inputs or not rows or rows % tokens:
            return linear(x, half=self.half)
        if key not in self._outputs:
            self._outputs[key] = linear(self._inputs[key])
        y = linear.near(x.reshape(-1, tokens, x.shape[-1]), (self._inputs[key], self._outputs[key]), self.half, out)
        return y.view(*x.shape[:-1], -1)
