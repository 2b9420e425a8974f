"""Run a model on whole texts, to fill a table of values for each, to continue one, or to time it."""

import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol, TypeVar, cast

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from circuits import processes
from circuits.runs import fingerprints
from circuits.runs.run import Run
from circuits.tasks import Corpus, Task
from circuits.tasks.encoding import encode
from circuits.tasks.prompting import check_bos
from circuits.tasks.texts import (
    Text,
    checked_texts,
    checked_window,
    digest,
    framed,
    report_cuts,
    starts_with_bos,
    tokenized,
    windows,
)
from circuits.tasks.tokenizing import Tokenizer, check_framing
from interventions.core.errors import check_choice, check_count
from interventions.core.rows import Tokens
from interventions.engines.likelihood import Passage, Scorer
from interventions.hooks import Silence
from interventions.model import Hook, Model, Runner, hook_name, shape_of
from interventions.tensors.devices import own_turn
from interventions.tensors.memory import Budget, batched


class Tokenized(Protocol):
    """Anything that holds a text's tokens, such as a passage or a labelled example."""

    @property
    def tokens(self) -> Tokens: ...


T = TypeVar("T", bound=Tokens | Tokenized)
TableRows = Iterable[tuple[int | slice, Float[Tensor, "*row passage"]]]

_TOKENS = 1024, 400  # in a batch on a CPU, without and with a backward pass


@dataclass(frozen=True)
class Passages:
    """Texts as passages, and the text that each belongs to. `reserve.perplexities` explains the keywords of `of`."""

    passages: list[Passage]
    owners: Int[np.ndarray, " passage"]

    @classmethod
    def of(
        cls,
        model: Model,
        texts: Iterable[str] | Corpus,
        max_length: int | None = None,
        long: str = "window",
        bos: bool = False,
    ) -> "Passages":
        check_choice("long", long, ("window", "truncate"))
        window = checked_window(model, max_length, "max_length")
        bos = starts_with_bos(model, bos)
        rows = (
            tokenized(model, texts.texts, bos, texts.origins)
            if isinstance(texts, Corpus)
            else tokenized(model, texts, bos)
        )
        parts = [windows(row, bos, window, window // 2)[: 1 if long == "truncate" else None] for row in rows]
        return cls([passage for part in parts for passage in part], np.arange(len(parts)).repeat([*map(len, parts)]))

    @property
    def lengths(self) -> Float[np.ndarray, " text"]:
        """The tokens that are scored."""
        return np.bincount(self.owners, [passage.scored for passage in self.passages])

    def per_token(self, sums: Float[Tensor, "row passage"]) -> Float[np.ndarray, "row text"]:
        return np.stack([np.bincount(self.owners, row) for row in sums.numpy()]) / self.lengths


def encoded_texts(
    model: Model, texts: Task | Sequence[Text], max_length: int | None, truncate: bool, bos: bool
) -> tuple[list[Tokens], int, int]:
    """The tokens, how many texts were cut, and to what length. A task says for itself whether it has a BOS."""
    shape = shape_of(model)
    limit = shape.n_ctx if max_length is None else max_length
    check_count("max_length", limit, shape.n_ctx)
    if isinstance(texts, Task) or shape.causal:
        if isinstance(texts, Task):
            check_bos(texts, bos)
            whole = [pair.clean.tokens for pair in encode(model, texts)]
        else:
            joined = [text if isinstance(text, str) else " ".join(text) for text in texts]
            whole = [tokens for tokens, _ in Tokenizer(model).prompts(joined, bos, False)]
        sequences, long = [row[:limit] for row in whole], [i for i, row in enumerate(whole) if len(row) > limit]
    else:
        check_framing(model)
        sequences, long = framed(model.tokenizer, texts, limit)
    report_cuts(long, len(texts), limit, truncate)
    return sequences, len(long), int(limit)


def resume_on_texts(
    run: Run,
    texts: Sequence[Passage] | Sequence[Tokens],
    masks: Sequence[Sequence[Hook]],
    *,
    gradients: bool = False,
    **key: object,
) -> None:
    """`Run.resume` for a run on whole texts, under each of some lists of hooks. Say if it takes `gradients`."""
    known = list(map(Silence.of, masks))
    if run.options["checkpoint"] is not None and None in known:
        raise ValueError(
            "A checkpoint cannot tell hooks apart, except those from mask or hooks.silence. Leave the checkpoint out."
        )
    key |= {"texts": digest(texts), "masks": [(mask.heads, mask.columns) for mask in known if mask is not None]}
    run.resume(key, fingerprint=lambda: fingerprints.of_texts(run.model, map(_tokens, texts), gradients))


def text_batches(
    texts: Iterable[T], size: int | None, device: torch.device, backward: bool = False
) -> Iterator[list[T]]:
    """Put texts of like length together. The longest come first, so that a lack of memory shows at once."""
    ordered = sorted(texts, key=lambda text: (-_length(text), _tokens(text)))
    if size is not None:
        return batched(ordered, size)
    return batched(ordered, length=_length, max_tokens=batch_tokens(device, backward))


def batch_tokens(device: torch.device, backward: bool) -> int:
    return _TOKENS[backward] if device.type == "cpu" else 8192


@own_turn()
@torch.no_grad()
def continuation(model: Model, prompt: str, hooks: Sequence[Hook] = (), tokens: int = 20) -> str:
    """The likeliest next token, again and again, under `hooks`.

    Unlike `circuits.generate`, it always writes all its `tokens`, which is how a damaged model is best seen. It goes on
    after an end-of-text token, and once the context is full, its window slides.
    """
    check_count("tokens", tokens)
    ((start, _),) = Tokenizer(model).prompts(checked_texts(prompt), True, False)  # type: ignore[arg-type]
    runner, row = Runner(model), torch.tensor([start], device=next(model.parameters()).device)
    for _ in range(tokens):
        seen = row[:, -shape_of(model).n_ctx :]
        logits = runner(seen, torch.ones_like(seen, dtype=torch.bool), hooks)
        row = torch.cat([row, logits[:, -1:].argmax(-1)], 1)
    return str(model.tokenizer.decode(row[0, len(start) :].tolist()))


@torch.no_grad()
def seconds_per_token(model: Model) -> float:
    """The time of a forward pass. An encoder is timed without its head, and a causal model with its unembedding."""
    shape, device = shape_of(model), next(model.parameters()).device
    length = min(32, shape.n_ctx)
    tokens = torch.ones(batch_tokens(device, backward=True) // length, length, dtype=torch.long, device=device)
    runner, real = Runner(model), torch.ones_like(tokens, dtype=torch.bool)
    until = None if shape.causal else hook_name(shape.final, shape)
    times = []
    for _ in range(2):  # the first pass warms up
        began = time.perf_counter()
        runner(tokens, real, until=until).sum().item()
        times.append(time.perf_counter() - began)
    return min(times) / tokens.numel()


def step_parts(texts: Iterable[T], budget: Budget) -> Iterator[list[T]]:
    """Cut a step of training into batches that each get a backward pass. They halve whenever the budget does."""
    for batch in text_batches(texts, None, budget.device, backward=True):
        yield from batched(batch, budget.scaled(len(batch)))


def _tokens(text: Tokens | Tokenized) -> Tokens:
    return cast(Tokens, getattr(text, "tokens", text))


def _length(text: Tokens | Tokenized) -> int:
    return len(_tokens(text))


def measure_passages(
    run: Run,
    passages: Sequence[Passage],
    rows: int,
    measure: Callable[[Sequence[Passage]], TableRows],
    label: str,
    scorer: Scorer | None = None,
) -> Float[Tensor, "row passage"]:
    """Fill a table whose rows `measure` yields for a batch. Equal passages get exactly equal values.

    The batches are those of the `scorer`, or without one are small enough for a backward pass.
    """
    columns = {passage: column for column, passage in enumerate(sorted(set(passages)))}
    state = run.restored(totals=torch.full((rows, len(columns)), torch.nan, dtype=torch.float64, device="cpu"))
    table, device = state["totals"], next(run.model.parameters()).device

    def work(batch: Sequence[Passage]) -> Iterator[tuple[list[int], Tensor]]:
        found = table.new_empty(rows, len(batch))
        for row, values in measure(batch):
            if not values.isfinite().all():
                raise FloatingPointError(
                    "A text's log-probability or its gradient is not finite. If the model is in half precision, load "
                    "it in float32; otherwise check the hooks and the weights."
                )
            found[row] = values
            run.bar.update(values.numel() // len(batch) * sum(map(_length, batch)))
        yield [columns[passage] for passage in batch], found

    done = table[0].isfinite().tolist()
    left = [passage for passage, column in columns.items() if not done[column]]
    own = processes.share(left, together=True)  # sorted neighbours share their prefixes
    batches = scorer.batches(own) if scorer else text_batches(own, run.options["batch_size"], device, backward=True)
    budget = scorer.engine.budget if scorer else Budget(device)
    for indices, found in run.parts(batches, work, state, budget, run.progress(label, rows * sum(map(_length, own)))):
        table[:, indices] = found
    return table[:, [columns[passage] for passage in passages]]
