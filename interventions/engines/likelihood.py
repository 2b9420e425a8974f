"""The log-probability of whole texts, under each of several lists of hooks.

Neither engine pads, and the vocabulary is unembedded a piece at a time, so no text's logits are ever held. The fused
engine also computes a prefix that texts share only once, and under several masks restarts each at the first layer in
which it differs from the one before.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import nullcontext
from itertools import groupby
from typing import NamedTuple

import torch
from jaxtyping import Float, Int
from torch import Tensor

from interventions.core.errors import UnsupportedModel, check_choice
from interventions.core.rows import PackedTokens, Rows, Tokens, common_prefix
from interventions.core.sites import Kind, Point, Site
from interventions.engines.base import Engine
from interventions.engines.choice import ENGINES, choose, fall_back
from interventions.engines.fused.engine import FusedEngine
from interventions.engines.hooks import HooksEngine
from interventions.model import Hook, Model, Runner, agree, has_user_hooks, hooked_modules, probe_tokens, shape_of
from interventions.model.anatomy.state import hook_functions
from interventions.tensors.devices import full_precision
from interventions.tensors.layers import Linear, widen
from interventions.tensors.memory import batched

_UNEMBEDDING = "unembed.hook_in"


class Passage(NamedTuple):
    """Tokens, of which those from `first` on are scored. `first` is at least 1."""

    tokens: Tokens
    first: int = 1

    @property
    def scored(self) -> int:
        return len(self.tokens) - self.first


class Silence(list[Hook]):
    """Hooks that also say what they do, so that the fused engine can do it instead."""

    def __init__(self, hooks: Iterable[Hook] = (), heads: Sequence[Site] = (), columns: int = 0, tied: bool = False):
        super().__init__(hooks)
        self.sites, self.columns, self.tied, self._own = tuple(heads), columns, tied, list(self)

    @property
    def heads(self) -> list[str]:
        return list(map(str, self.sites))

    @staticmethod
    def of(hooks: Sequence[Hook]) -> "Silence | None":
        """What these hooks do, if they are none at all, or those of `silence` with nothing added or taken away."""
        if isinstance(hooks, Silence) and hooks == hooks._own:
            return hooks
        return None if hooks else Silence()


class Scorer(ABC):
    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        # The tokens in a batch. On a CPU the matrix products are at their peak by then.
        width = engine.shape.d_model * (engine.shape.n_layers + 24) * engine.dtype.itemsize
        self.room = min(2048 if engine.device.type == "cpu" else 2**16, engine.budget.bytes // width)
        self.finish: Callable[[Tensor], Tensor] = lambda logits: logits

    @abstractmethod
    def batches(self, passages: Sequence[Passage]) -> Iterator[list[Passage]]:
        """The distinct passages, in an order that does not depend on the one given."""

    @abstractmethod
    def run(self, batch: Sequence[Passage]) -> Iterator[tuple[int, Float[Tensor, " passage"]]]:
        """The index of each list of hooks, and the summed log-probabilities under it, in float64 on the CPU."""

    def _totals(self, logs: Float[Tensor, " token"], batch: Sequence[Passage]) -> Float[Tensor, " passage"]:
        return torch.stack([part.sum() for part in logs.cpu().double().split([passage.scored for passage in batch])])

    def _log_probs(
        self, x: Float[Tensor, "read d_model"], unembed: Linear, read: Int[Tensor, " token"], ids: Int[Tensor, " token"]
    ) -> Float[Tensor, " token"]:
        """For each token, the log-probability of its id at its row of `x`."""
        x, read, ids = (part.to(unembed.weight.device) for part in (x, read, ids))
        size, sums = (2**21 // len(x) // 1024 + 1) * 1024 if x.device.type == "cpu" else 8192, []
        for start in range(0, unembed.weight.shape[1], size):
            piece = Linear(unembed.weight[:, start : start + size])
            logits = widen(piece(x, self.engine.scratch("logits", x, len(x), piece.weight.shape[1])))
            if unembed.bias is not None:
                logits += unembed.bias[start : start + size]
            logits = self.finish(logits)
            top = logits.amax(1, keepdim=True)
            sums.append(logits.sub_(top).exp_().sum(1).log_() + top[:, 0])
        chosen = torch.linalg.vecdot(widen(x[read]), widen(unembed.weight.T[ids]))
        chosen = self.finish(chosen + (0 if unembed.bias is None else unembed.bias[ids]))
        return chosen - torch.stack(sums).logsumexp(0)[read]


def scorer(model: Model, variants: Sequence[Sequence[Hook]], engine: str = "auto") -> Scorer:
    """The fused engine takes no hooks but those of `hooks.silence`."""
    check_choice("engine", engine, ENGINES)
    for hooks in variants:
        if not isinstance(hooks, Sequence) or not all(isinstance(h, tuple | list) and len(h) == 2 for h in hooks):
            raise TypeError(f"Hooks are a list of (name, function) pairs, as from hooks.ablate, not {hooks!r:.80}.")
    masks = [mask for hooks in variants if (mask := Silence.of(hooks)) is not None]
    if len(masks) < len(variants):
        if engine == "fused":
            raise UnsupportedModel("The fused engine runs no hooks but those of hooks.silence. Use engine='auto'.")
        return _Hooked(HooksEngine(model), variants)
    if engine != "hooks" and (reason := _needs_whole_runs(model, masks)):
        return _Hooked(fall_back(model, engine, reason), variants)
    chosen = choose(model, engine)
    return _Fused(chosen, masks) if isinstance(chosen, FusedEngine) else _Hooked(chosen, variants)


def _needs_whole_runs(model: Model, masks: Sequence[Silence]) -> str | None:
    """Why texts cannot share their prefixes and be scored from the token embedding on, if they cannot."""
    if shape_of(model).by_length:
        return "its rotary embedding depends on the length of a text"
    if has_user_hooks(model):
        return "it scores whole texts without the hooks of yours that the model carries"
    if any(mask.columns for mask in masks) and "embed_ln.hook_out" in model.hook_dict:
        return "its embedding is normalised before its columns are zeroed"
    return None


class _Fused(Scorer):
    engine: FusedEngine

    def __init__(self, engine: FusedEngine, masks: Sequence[Silence]) -> None:
        super().__init__(engine)
        self.masks, self.finish, layers = masks, engine.stack.finish, range(engine.shape.n_layers)
        # What each mask does to the embedding, and then to each layer.
        self.keys = [
            ((mask.columns,), *(tuple(sorted(s.unit for s in mask.sites if s.point.layer == at)) for at in layers))
            for mask in masks
        ]

    def batches(self, passages: Sequence[Passage]) -> Iterator[list[Passage]]:
        def new_tokens(passage: Passage, previous: Passage | None) -> int:
            inputs = passage.tokens[:-1]
            return len(inputs) - (common_prefix(previous.tokens[:-1], inputs) if previous else 0)

        return batched(
            sorted(set(passages)),
            cost=new_tokens,
            max_cost=self.room,
            length=lambda passage: len(passage.tokens) - 1,
            max_tokens=6 * self.room,
        )

    @torch.no_grad()
    def run(self, batch: Sequence[Passage]) -> Iterator[tuple[int, Float[Tensor, " passage"]]]:
        engine, stack = self.engine, self.engine.stack
        inputs = {tokens: row for row, tokens in enumerate(dict.fromkeys(p.tokens[:-1] for p in batch))}
        rows = Rows.of(list(inputs), engine.device)
        trie = rows.trie()
        row, pos, ids = _scored(batch, [inputs[passage.tokens[:-1]] for passage in batch], engine.device)
        nodes, read = trie.grid[row, pos].unique(return_inverse=True)
        streams: dict[int, Tensor] = {}  # entering each layer, under the latest mask
        key: tuple[tuple[int, ...], ...] = ()

        def visit(point: Point, live: Tensor, packed: PackedTokens) -> Tensor:
            if point.kind is Kind.RESIDUAL and len(self.masks) > 1:
                streams[point.layer] = live
            if point.kind is Kind.HEAD and key[point.layer + 1]:
                live.unflatten(-1, engine.shape.axes(point))[:, :, list(key[point.layer + 1])] = 0
            return live

        watched = engine.shape.points(Kind.RESIDUAL, Kind.HEAD)
        for index in sorted(range(len(self.masks)), key=self.keys.__getitem__):
            shared, key, mask = common_prefix(key, self.keys[index]), self.keys[index], self.masks[index]
            if shared < len(key):
                if not shared:
                    streams[0] = stack.embed(rows, trie, mask.columns)[None]
                first = min(max(shared - 1, 0), stack.latest_start)
                last = engine.forward(streams[first], first, rows, trie, trie, None, visit, watched=watched)
                x = stack.final(last[0, nodes])
                if mask.tied:
                    x[:, x.shape[1] - mask.columns :] = 0
                totals = self._totals(self._log_probs(x, stack.unembedding, read, ids), batch)
            yield index, totals


class _Hooked(Scorer):
    """A batch holds texts of one length, so hooks that count positions need no attention mask."""

    def __init__(self, engine: Engine, variants: Sequence[Sequence[Hook]]) -> None:
        super().__init__(engine)
        self.variants, self.runner = variants, Runner(engine.model)
        functions: list[object] = [function for hooks in variants for _, function in hooks]
        functions += [function for module in hooked_modules(engine.model) for function in hook_functions(module)]
        if any(getattr(function, "looks_ahead", False) for function in functions):
            raise ValueError(
                "hooks.drain finds its sinks from the whole text, so the tokens that are scored would leak into their "
                "own predictions. Give it fixed positions, such as positions=0."
            )
        names = [name for hooks in variants for name, _ in hooks]
        late = any(not isinstance(name, str) or ("unembed" in name and name != _UNEMBEDDING) for name in names)
        self.unembed = None if late or has_user_hooks(engine.model) else self._plain_unembedding()
        if self.unembed is None:
            self.room = min(self.room, engine.budget.bytes // (12 * engine.shape.d_vocab))

    @torch.no_grad()
    @full_precision()
    def _plain_unembedding(self) -> Linear | None:
        """The last step of the model, if that is linear. Some families cap or scale their logits."""
        model, tokens = self.engine.model, probe_tokens(self.engine.model)
        if _UNEMBEDDING not in model.hook_dict or model.unembed.W_U.is_meta:
            return None
        unembed, real = Linear(model.unembed.W_U, model.unembed.b_U), torch.ones_like(tokens, dtype=torch.bool)
        config = getattr(getattr(model, "original_model", None), "config", None)
        caps = getattr(model.cfg, "output_logits_soft_cap", None), getattr(config, "final_logit_softcapping", None)
        if any((cap or 0) > 0 for cap in caps):  # a probe's small logits would not show it
            return None
        ours = unembed(self.runner(tokens, real, until=_UNEMBEDDING))
        return unembed if agree(ours, self.runner(tokens, real), model) else None

    def batches(self, passages: Sequence[Passage]) -> Iterator[list[Passage]]:
        for length, group in groupby(sorted(set(passages), key=lambda p: (len(p.tokens), p)), lambda p: len(p.tokens)):
            yield from batched(group, max(1, self.room // length))

    @torch.no_grad()
    def run(self, batch: Sequence[Passage]) -> Iterator[tuple[int, Float[Tensor, " passage"]]]:
        tokens = torch.tensor([passage.tokens for passage in batch], device=self.engine.device)
        real = torch.ones_like(tokens, dtype=torch.bool)
        row, pos, ids = _scored(batch, range(len(batch)), tokens.device)
        until = None if self.unembed is None else _UNEMBEDDING
        for index, hooks in enumerate(self.variants):
            filtered = not all(isinstance(name, str) for name, _ in hooks)  # only TransformerLens resolves a filter
            with self.engine.model.hooks(fwd_hooks=list(hooks)) if filtered else nullcontext():
                x = self.runner(tokens, real, () if filtered else hooks, until=until).to(row.device)[row, pos]
            if self.unembed is None:
                logs = widen(x).log_softmax(-1).gather(1, ids[:, None])[:, 0]
            else:
                logs = self._log_probs(x, self.unembed, torch.arange(len(x), device=x.device), ids)
            yield index, self._totals(logs, batch)


def _scored(batch: Sequence[Passage], rows: Sequence[int], device: torch.device) -> Int[Tensor, "3 token"]:
    """For each scored token: the row and position that predict it, and its id."""
    places = [
        (row, pos - 1, tokens[pos])
        for row, (tokens, first) in zip(rows, batch, strict=True)
        for pos in range(first, len(tokens))
    ]
    return torch.tensor(places, device=device).T
