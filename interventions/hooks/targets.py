"""A hook function that measures what each head attends to (after Bhaskar et al. 2024, arXiv 2403.03942).

Each measure sums a query's attention to its targets, and averages that over the queries that are no special token and
have a target, and then over texts. Beside it stands what even attention over the visible tokens would give.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial

import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float, Int
from torch import Tensor

from interventions.core.errors import check_choice
from interventions.core.moments import RunningMean, moments
from interventions.core.positions import Positions, Prompts
from interventions.hooks.passes import Batch
from interventions.hooks.recipes import labelled
from interventions.model import Hook, Model, second_text, shape_of, watching_hook
from interventions.model.running.hook_points import Pattern
from interventions.tensors.layers import widen

TARGETS = "overlap", "previous", "next", "self", "separators", "induction"

# A target of the user's: a function of the token ids, or the positions of the queries and those of the keys.
Target = Callable[[Int[Tensor, "batch pos"]], Bool[Tensor, "#batch query key"]] | tuple[Positions, Positions]


class TargetSums(RunningMean):
    """Means over texts, of shape `[target, layer, column]`. The last column is what even attention would give."""

    def __init__(self, targets: Sequence[str], layers: int, heads: int) -> None:
        super().__init__(len(targets), layers, heads + 1)
        self.targets = tuple(targets)

    def __getitem__(self, target: str) -> Float[Tensor, "layer head"]:
        return self._means(target)[:, :-1]

    def uniform(self, target: str) -> float:
        return float(self._means(target)[:, -1].nanmean())  # it is the same in every layer that has attention

    def _means(self, target: str) -> Float[Tensor, "layer column"]:
        check_choice("target", target, self.targets)
        return self.means[self.targets.index(target)]


class TargetMeter(list[Hook]):
    """Hooks that add each forward pass to `result`. They keep no attention maps."""

    def __init__(self, model: Model, own: Mapping[str, Target]) -> None:
        self._model, self._shape, self._own = model, shape_of(model), _checked(own)
        self.result = TargetSums([*TARGETS, *own], self._shape.n_layers, self._shape.n_heads)
        self._batch: Batch | None = None
        self._segments: Tensor | None = None
        self._found_for: Tensor | None = None  # the tokens that the targets are of, with -1 for padding
        self.extend(watching_hook(layer, partial(self._add, layer)) for layer in self._shape.attending)

    def expect(
        self, tokens: Int[Tensor, "batch pos"], attention_mask: Tensor | None = None, segments: Tensor | None = None
    ) -> "TargetMeter":
        """Say which batch runs next."""
        self._batch, self._segments, self._found_for = Batch(self._model, tokens, attention_mask), segments, None
        return self

    def _find_targets(self, prompts: Prompts) -> None:
        assert prompts.tokens is not None
        tokenizer, tokens, real = self._model.tokenizer, prompts.tokens, prompts.where("all")
        segments = None if self._segments is None else prompts.moved(self._segments, "tensor of segments")

        def among(*names: str) -> Bool[Tensor, "batch pos"]:
            ids = [getattr(tokenizer, f"{name}_token_id", None) for name in names]
            return torch.isin(tokens, tokens.new_tensor([token for token in ids if token is not None]))

        if segments is None:
            separator = None if self._shape.causal else getattr(tokenizer, "sep_token_id", None)
            segments = torch.zeros_like(tokens) if separator is None else second_text(tokens, separator)
        pos = torch.arange(tokens.shape[1], device=tokens.device)
        words, offset = real & ~among("cls", "sep", "bos", "eos"), (pos - pos[:, None]).expand(len(tokens), -1, -1)
        paired = (segments * words).any(1)[:, None, None]
        elsewhere = torch.where(paired, segments[:, None] != segments[..., None], offset != 0)
        separators = (among("bos", "eos") if self._shape.causal else among("sep"))[:, None].expand_as(offset)
        same = tokens[:, None] == tokens[..., None]
        follows_same = F.pad((same & real[:, None] & (offset != 0))[..., :-1], (1, 0))
        built_in = torch.stack([same & elsewhere, offset == -1, offset == 1, offset == 0, separators, follows_same])
        own = [_marked(name, target, prompts)[None] for name, target in self._own.items()]
        visible = real[:, None] & ((offset <= 0) | (not self._shape.causal))
        chosen = torch.cat([built_in & words[..., None], *own]) & visible & real[..., None]  # target batch query key
        self._weights = chosen / chosen.any(-1).sum(-1)[..., None, None]  # NaN for a text without such a query
        self._even = visible / visible.sum(-1, keepdim=True).clamp(min=1)

    @torch.no_grad()
    def _add(self, layer: int, pattern: Pattern) -> None:
        if self._batch is None:
            raise ValueError("What a head attends to depends on the tokens. Pass tokens=, or call .expect(tokens).")
        step = self._batch.attention_step(pattern)
        if step.prompts is None or step.repeats_prompt:
            return
        assert step.prompts.tokens is not None
        tokens = step.prompts.tokens.masked_fill(~step.prompts.real, -1)
        if self._found_for is None or not torch.equal(self._found_for, tokens):
            self._find_targets(step.prompts)
            self._found_for = tokens
        length = self._even.shape[-1]
        pattern = widen(pattern[..., :length, :length]).nan_to_num()  # a padded query's row may be undefined
        patterns = torch.cat([pattern, self._even.to(pattern)[:, None]], 1)
        values = torch.einsum("bhqk,tbqk->bth", patterns, self._weights.to(pattern))
        self.result.sums[:, :, layer][..., [*range(pattern.shape[1]), -1]] += moments(values)


def _checked(targets: Mapping[str, Target]) -> Mapping[str, Target]:
    if not isinstance(targets, Mapping):
        raise TypeError(f"Give targets by name, as in {{'name': ('last', 'subject')}}, not as {targets!r:.80}.")
    for name, target in targets.items():
        if not isinstance(name, str) or name in (*TARGETS, "name", "layer", "head"):
            raise ValueError(f"A target of yours cannot be called {name!r}. Choose another name.")
        if not callable(target) and not (isinstance(target, tuple | list) and len(target) == 2):
            raise TypeError(
                f"The target {name} is {target!r:.80}. Give the positions of its queries and of its keys, as in "
                "('last', 'subject'), or a function of the token ids."
            )
    return targets


def _marked(name: str, target: Target, prompts: Prompts) -> Bool[Tensor, "batch query key"]:
    assert prompts.tokens is not None
    if not callable(target):
        queries, keys = map(prompts.where, target)
        return queries[..., None] & keys[:, None]
    (rows, width), found = prompts.tokens.shape, target(prompts.tokens)
    fits = isinstance(found, Tensor) and found.shape in ((width, width), (1, width, width), (rows, width, width))
    if not fits or found.dtype != torch.bool:
        got = f"{found.dtype} of shape {tuple(found.shape)}" if isinstance(found, Tensor) else f"{found!r:.80}"
        raise ValueError(
            f"The target {name} returned {got}. Return booleans of shape {(rows, width, width)}, which say for each "
            "text and query which keys are its targets."
        )
    return found.to(prompts.tokens.device).expand(rows, -1, -1)


def attention_targets(
    model: Model,
    *,
    targets: Mapping[str, Target] | None = None,
    tokens: Int[Tensor, "batch pos"] | None = None,
    attention_mask: Tensor | None = None,
    segments: Int[Tensor, "batch pos"] | None = None,
) -> TargetMeter:
    """Measure each head's attention to `TARGETS` over all forward passes: `.result["overlap"]` is `[layer, head]`.

    `overlap` is to the same token in the other text of a pair, or in a single text, anywhere else. An encoder's
    separator parts a pair; otherwise `segments` marks its second text with 1. In a causal model the separators are
    BOS and EOS, and `next` is NaN. `induction` is to the tokens that follow other occurrences of the query's token.
    For a further batch, call `.expect(tokens)`.

    Args:
        targets: More of them, by name. Each is the positions of its queries and of its keys, as in `("last", "io")`,
            or a function from the ids `[batch, pos]` to a mask `[batch, query, key]`.
    """
    meter = labelled(TargetMeter(model, targets or {}), "attention_targets")
    return meter if tokens is None else meter.expect(tokens, attention_mask, segments)
