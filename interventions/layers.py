"""A transformer as plain tensors, which are views of the model's own weights."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from einops import rearrange
from jaxtyping import Float, Int
from torch import Tensor

from interventions.onednn import without_onednn


def widen(x: Tensor) -> Tensor:
    """Half precision as float32, for sums. Wider types are unchanged."""
    return x.to(torch.promote_types(x.dtype, torch.float32))


def capped(x: Tensor, cap: float | None) -> Tensor:
    """Gemma's soft limit on attention scores and logits."""
    return cap * (x / cap).tanh() if cap else x


class Scratch:
    """Buffers for large temporaries, which are slow to allocate because their pages must be mapped afresh."""

    def __init__(self) -> None:
        self._buffers: dict[str, Tensor] = {}

    def __call__(self, name: str, like: Tensor, *shape: int) -> Tensor:
        """An uninitialised tensor that is valid until the next call with this name."""
        size = math.prod(shape)
        if name not in self._buffers or len(self._buffers[name]) < size:
            self._buffers[name] = like.new_empty(size)
        return self._buffers[name][:size].view(shape)

    def clear(self) -> None:
        self._buffers.clear()


@dataclass(frozen=True)
class Linear:
    """`x @ weight + bias`. A weight that the model stores head by head keeps that layout."""

    weight: Float[Tensor, "*head d_in d_out"]
    bias: Float[Tensor, " all_out"] | None

    @property
    def matrix(self) -> Float[Tensor, "d_in all_out"]:
        return rearrange(self.weight, "head d_in d_out -> d_in (head d_out)") if self.weight.ndim == 3 else self.weight

    def __call__(self, x: Float[Tensor, "... d_in"], out: Tensor | None = None) -> Float[Tensor, "... all_out"]:
        weight = self.matrix
        if out is None:
            return F.linear(x, weight.T, self.bias)
        torch.mm(x.flatten(0, -2), weight, out=out.flatten(0, -2))
        return out if self.bias is None else out.add_(self.bias)


@dataclass(frozen=True)
class Norm:
    """LayerNorm if it `centres`, otherwise RMSNorm."""

    centres: bool
    eps: float
    weight: Float[Tensor, " d_model"] | None
    bias: Float[Tensor, " d_model"] | None

    def __call__(self, x: Float[Tensor, "... d_model"]) -> Float[Tensor, "... d_model"]:
        if self.centres:
            return F.layer_norm(x, x.shape[-1:], self.weight, self.bias, self.eps)
        if self.weight is not None and self.weight.dtype != x.dtype:  # Gemma's 1 + w, which half precision would round
            return self(x.to(self.weight.dtype)).to(x.dtype)
        return F.rms_norm(x, x.shape[-1:], self.weight, self.eps)


class _NoNorm(Norm):
    def __call__(self, x: Tensor) -> Tensor:
        return x


NO_NORM = _NoNorm(False, 0.0, None, None)


@dataclass(frozen=True)
class Mlp:
    """A plain MLP, or a gated one."""

    norm: Norm
    up: Linear
    gate: Linear | None
    down: Linear
    activation: str
    out_norm: Norm = NO_NORM

    def neurons(
        self, residual: Float[Tensor, "... d_model"], scratch: Scratch | None = None
    ) -> Float[Tensor, "... d_mlp"]:
        """With `scratch`, the result is not differentiable, and lasts only until the next call."""
        x, activation = self.norm(residual), ACTIVATIONS[self.activation]
        if scratch is None:
            return activation(self.up(x)) if self.gate is None else activation(self.gate(x)) * self.up(x)
        shape = *x.shape[:-1], self.up.weight.shape[-1]
        hidden = _in_place(activation, (self.gate or self.up)(x, scratch("neurons", x, *shape)))
        return hidden if self.gate is None else hidden.mul_(self.up(x, scratch("up", x, *shape)))


@dataclass(frozen=True)
class Block:
    """One layer. `scale` multiplies the attention scores, `cap` limits them, and a query sees the last `span` tokens.

    Qwen 3 norms each query and key, and Gemma 2 what attention and the MLP write. An encoder norms the stream after
    each sum instead of before each branch.
    """

    norm: Norm
    q: Linear
    k: Linear
    v: Linear
    out: Linear
    scale: float
    mlp: Mlp | None
    after_attention: Norm = NO_NORM
    after_mlp: Norm = NO_NORM
    q_norm: Norm = NO_NORM
    k_norm: Norm = NO_NORM
    out_norm: Norm = NO_NORM
    cap: float | None = None
    span: int | None = None


@dataclass(frozen=True)
class Rotary:
    """Rotary position embedding of the first `d_rotary` dimensions, whose two halves are paired."""

    cos: Float[Tensor, "pos d_rotary"]
    sin: Float[Tensor, "pos d_rotary"]

    def __call__(
        self, x: Float[Tensor, "... token head d_head"], pos: Int[Tensor, " token"]
    ) -> Float[Tensor, "... token head d_head"]:
        width = self.cos.shape[-1]
        turning, rest = x[..., :width], x[..., width:]
        first, second = turning.chunk(2, dim=-1)
        turned = torch.addcmul(turning * self.cos[pos, None], torch.cat([-second, first], -1), self.sin[pos, None])
        return torch.cat([turned, rest], -1) if rest.shape[-1] else turned


@dataclass(frozen=True)
class Weights:
    """The whole model. `rotary` gives the tables for a number of positions, and `final` precedes the unembedding."""

    embedding: Float[Tensor, "vocab d_model"]
    positions: Float[Tensor, "pos d_model"] | None
    rotary: Callable[[int], Rotary] | None
    blocks: tuple[Block, ...]
    final: Callable[[Tensor], Tensor]
    unembedding: Linear
    segments: Callable[[Int[Tensor, "row pos"]], Float[Tensor, "row pos d_model"]] | None = None
    after_embedding: Norm = NO_NORM
    embedding_scale: float = 1.0
    cap: float | None = None  # on the logits

    def vectors(self, tokens: Int[Tensor, " token"]) -> Float[Tensor, "token d_model"]:
        x = self.embedding[tokens]
        return x if self.embedding_scale == 1 else x * x.new_full((), self.embedding_scale)

    def embed(
        self, tokens: Int[Tensor, "row pos"], row: Int[Tensor, " token"], pos: Int[Tensor, " token"]
    ) -> Float[Tensor, "token d_model"]:
        x = self.vectors(tokens[row, pos])
        if self.segments is not None:
            x = x + self.segments(tokens)[row, pos]
        return self.after_embedding(x if self.positions is None else x + self.positions[pos])

    def unembed(
        self, residual: Float[Tensor, "variant read d_model"], ids: Int[Tensor, "read n"] | None
    ) -> Float[Tensor, "variant read n"]:
        """The logits of `ids` alone, or of the whole vocabulary."""
        return capped(self._logits(self.final(residual), ids), self.cap)

    def _logits(self, x: Float[Tensor, "variant read d_model"], ids: Tensor | None) -> Float[Tensor, "variant read n"]:
        weight, bias = self.unembedding.weight, self.unembedding.bias
        if ids is None and x.device.type == "cpu":
            # With few rows, a CPU's matrix product is twice as fast with the vocabulary on the left, in pieces.
            columns = x.flatten(0, 1).T
            logits = widen(torch.cat([(piece @ columns).T for piece in weight.T.split(2048)], 1)).unflatten(
                0, x.shape[:2]
            )
            return logits if bias is None else logits.add_(bias)
        if ids is None:
            return widen(self.unembedding(x))
        logits = torch.einsum("vrd,rnd->vrn", widen(x), widen(weight.T[ids]))
        return logits if bias is None else logits + bias[ids]


def gelu(x: Tensor) -> Tensor:
    with without_onednn(x):
        return F.gelu(x)


def gelu_tanh(x: Tensor) -> Tensor:
    return F.gelu(x, approximate="tanh")


def _in_place(activation: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """Apply an activation in pieces that stay in a CPU's cache."""
    if x.device.type != "cpu" or x.element_size() < 4:
        return activation(x)
    # GPT-2's GELU is x * sigmoid(scale * (x + 0.044715 x^3)), which avoids torch's slow tanh.
    scale = 2 * math.sqrt(2 / math.pi)
    constant = x.new_full((), scale)
    for piece in x.view(-1).split(2**17):
        if activation is gelu_tanh:
            piece.mul_(torch.addcmul(constant, piece, piece, value=scale * 0.044715).mul_(piece).sigmoid_())
        else:
            piece.copy_(activation(piece))
    return x


ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "gelu": gelu,
    "gelu_fast": gelu_tanh,
    "gelu_new": gelu_tanh,
    "gelu_pytorch_tanh": gelu_tanh,
    "relu": F.relu,
    "silu": F.silu,
    "swish": F.silu,
}
