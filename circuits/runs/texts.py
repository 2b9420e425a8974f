"""Run a model on whole texts: to fill a table of values for each text, or for hooks that watch its attention."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from copy import deepcopy
from typing import Any, TypeVar

import torch
from jaxtyping import Float
from torch import Tensor

from circuits.io.files import PathLike
from circuits.runs import fingerprints
from circuits.runs.checkpoints import Checkpoint, weights_identity
from circuits.runs.map_reduce import Advance, map_reduce
from circuits.tasks import Task
from circuits.tasks.encoding import encode
from circuits.tasks.texts import Text, digest, framed, report_cuts
from circuits.tasks.tokenizing import Tokenizer, check_framing
from interventions.adapter import Hook, Model, Runner, hook_name, name_of, shape_of, watching_hook
from interventions.batching import batched
from interventions.engines.likelihood import Passage, Scorer
from interventions.errors import UnsupportedModel, check_count
from interventions.hooks import Silence, SinkMeter, TargetMeter
from interventions.layers import widen
from interventions.memory import Budget
from interventions.rows import Rows, Tokens
from interventions.sites import SiteLike, select, site
from interventions.turns import own_turn

T = TypeVar("T", Tokens, Passage)
TableRows = Iterable[tuple[int | slice, Float[Tensor, "*row passage"]]]

_TOKENS = 1024, 400  # in a batch on a CPU, without and with a backward pass


def checkpoint_of(
    path: PathLike | None,
    model: Model,
    texts: Sequence[Passage] | Sequence[Tokens],
    masks: Sequence[Sequence[Hook]],
    *,
    gradients: bool = False,
    **settings: object,
) -> Checkpoint:
    """The checkpoint of a run on whole texts, under lists of hooks. `gradients` says whether it takes any."""
    known = list(map(Silence.of, masks))
    if path is not None and None in known:
        raise ValueError(
            "A checkpoint cannot tell hooks apart, except those from mask or hooks.silence. Leave the checkpoint out."
        )
    described = [(mask.heads, mask.columns) for mask in known if mask is not None]
    tokens = (text.tokens if isinstance(text, Passage) else text for text in texts)
    return Checkpoint(
        path,
        lambda: {**weights_identity(model), "texts": digest(texts), "masks": described, **settings},
        fingerprint=lambda: fingerprints.of_texts(model, tokens, gradients),
    )


def text_batches(
    texts: Iterable[T], size: int | None, device: torch.device, backward: bool = False
) -> Iterator[list[T]]:
    """Put texts of like length together. The longest come first, so that a lack of memory shows at once."""
    ordered = sorted(texts, key=lambda text: (-_length(text), text))
    if size is not None:
        return batched(ordered, size)
    return batched(ordered, length=_length, max_tokens=batch_tokens(device, backward))


def batch_tokens(device: torch.device, backward: bool) -> int:
    return _TOKENS[backward] if device.type == "cpu" else 8192


def step_parts(texts: Iterable[T], budget: Budget) -> Iterator[list[T]]:
    """Cut a step of training into batches that each get a backward pass. They halve whenever the budget does."""
    for batch in text_batches(texts, None, budget.device, backward=True):
        yield from batched(batch, budget.scaled(len(batch)))


def _length(text: Tokens | Passage) -> int:
    return len(text.tokens if isinstance(text, Passage) else text)


@own_turn()
def measure_passages(
    passages: Sequence[Passage],
    rows: int,
    batches: Callable[[Sequence[Passage]], Iterable[Sequence[Passage]]],
    measure: Callable[[Sequence[Passage]], TableRows],
    budget: Budget,
    label: str | None,
    checkpoint: Checkpoint,
) -> Float[Tensor, "row passage"]:
    """Fill a table whose rows `measure` yields for a batch. Equal passages get exactly equal values."""
    columns = {passage: column for column, passage in enumerate(sorted(set(passages)))}
    table = torch.full((rows, len(columns)), torch.nan, dtype=torch.float64, device="cpu")
    table = checkpoint.state.get("totals", table).clone()
    done = table[0].isfinite().tolist()

    def work(batch: Sequence[Passage], advance: Advance) -> Iterator[tuple[list[int], Tensor]]:
        found = table.new_empty(rows, len(batch))
        for row, values in measure(batch):
            if not values.isfinite().all():
                raise FloatingPointError(
                    "A text's log-probability or its gradient is not finite. If the model is in half precision, load "
                    "it in float32; otherwise check the hooks and the weights."
                )
            found[row] = values
            advance(values.numel() // len(batch) * sum(map(_length, batch)))
        yield [columns[passage] for passage in batch], found

    def add(part: tuple[list[int], Tensor]) -> None:
        table[:, part[0]] = part[1]

    map_reduce(
        [passage for passage, column in columns.items() if not done[column]],
        work,
        add,
        lambda: {"totals": table.clone()},
        batches=batches,
        cost=lambda passage: rows * _length(passage),
        budget=budget,
        checkpoint=checkpoint,
        label=label,
        neighbours=True,  # sorted neighbours share their prefixes
    )
    return table[:, [columns[passage] for passage in passages]]


def log_probabilities(
    scorer: Scorer, passages: Sequence[Passage], variants: int, label: str | None, checkpoint: Checkpoint
) -> Float[Tensor, "variant passage"]:
    """The summed log-probability of each passage's scored tokens."""
    return measure_passages(passages, variants, scorer.batches, scorer.run, scorer.engine.budget, label, checkpoint)


def encoded(
    model: Model, texts: Task | Sequence[Text], max_length: int | None, truncate: bool, bos: bool
) -> tuple[list[Tokens], int, int]:
    """The tokens, how many texts were cut, and to what length. A task says for itself whether it has a BOS."""
    shape = shape_of(model)
    limit = shape.n_ctx if max_length is None else max_length
    check_count("max_length", limit, shape.n_ctx)
    if isinstance(texts, Task) or shape.causal:
        if isinstance(texts, Task):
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


@own_turn()
def watch(
    model: Model,
    sequences: Sequence[Tokens],
    meter: SinkMeter | TargetMeter,
    fwd_hooks: list[Hook],
    batch_size: int | None,
    label: str | None,
    checkpoint: Checkpoint,
) -> tuple[Tensor, Counter[tuple[int, ...]]]:
    """What a meter finds on all the texts: its sums, and any tokens that it counts."""
    runner, device, blank = Runner(model), next(model.parameters()).device, meter.result
    sums = checkpoint.state.get("sums", blank.sums).clone()
    counts = Counter({tuple(row[:-1]): row[-1] for row in checkpoint.state.get("counts", ())})
    distinct = sorted(set(sequences))
    done = Counter(dict(zip(distinct, checkpoint.state.get("done", ()), strict=False)))
    sites = select("heads", shape_of(model))
    heads = [each.point.layer for each in sites], [each.unit for each in sites]

    def work(batch: Sequence[Tokens], advance: Advance) -> Iterator[tuple[Sequence[Tokens], Any]]:
        rows, meter.result = Rows.of(batch, device), deepcopy(blank)
        run_blocks(runner, rows, fwd_hooks + meter.expect(rows.tokens, rows.real))
        if isinstance(meter, SinkMeter) and meter.result["degree"][heads].isnan().any():
            raise UnsupportedModel(
                f"{name_of(model)} gave no attention patterns, or ones that are not finite. Load it with eager "
                "attention and in float32, as circuits.load does."
            )
        advance(sum(map(len, batch)))
        yield batch, meter.result

    def add(part: tuple[Sequence[Tokens], Any]) -> None:
        done.update(part[0])
        sums.add_(part[1].sums)
        counts.update(getattr(part[1], "tokens", ()))

    def state() -> dict[str, object]:
        listed = [[*key, times] for key, times in counts.items()]
        return {"sums": sums.clone(), "counts": listed, "done": [done[row] for row in distinct]}

    map_reduce(
        sorted((Counter(sequences) - done).elements(), key=lambda row: (len(row), row)),
        work,
        add,
        state,
        batches=lambda own: text_batches(own, batch_size, device),
        cost=len,
        budget=Budget(device),
        checkpoint=checkpoint,
        label=label,
    )
    return sums, counts


@torch.no_grad()
def patterns(
    model: Model, tokens: Tokens, heads: Sequence[SiteLike], fwd_hooks: Iterable[Hook] = ()
) -> Float[Tensor, "head query key"]:
    """The attention of some heads on one text, on the CPU."""
    sites, seen = [site(head, shape_of(model)) for head in heads], dict[int, Tensor]()
    layers = sorted({point.layer for point, _ in sites})
    keep = [watching_hook(layer, lambda x, at=layer: seen.update({at: widen(x[0]).cpu()})) for layer in layers]  # type: ignore[misc]
    run_blocks(Runner(model), Rows.of([tokens], next(model.parameters()).device), [*fwd_hooks, *keep])
    found = [seen[point.layer][head] for point, head in sites]
    return torch.stack(found) if found else torch.zeros(0, len(tokens), len(tokens), device="cpu")


def run_blocks(runner: Runner, rows: Rows, fwd_hooks: list[Hook]) -> None:
    shape = shape_of(runner.model)
    runner(rows.tokens, rows.real, fwd_hooks, until=hook_name(shape.final, shape))
