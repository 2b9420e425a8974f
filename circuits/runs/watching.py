"""Run a model's blocks on texts, without the unembedding, for hooks that watch its attention."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from copy import deepcopy
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from circuits.runs.checkpoints import Checkpoint
from circuits.runs.map_reduce import Advance, map_reduce
from circuits.runs.texts import text_batches
from circuits.tasks import Task
from circuits.tasks.encoding import encode
from circuits.tasks.texts import Text, framed, report_cuts
from circuits.tasks.tokenizing import Tokenizer, check_framing
from interventions.adapter import Hook, Model, Runner, hook_name, name_of, shape_of, watching_hook
from interventions.errors import UnsupportedModel, check_count
from interventions.hooks import SinkMeter, TargetMeter
from interventions.layers import widen
from interventions.memory import Budget
from interventions.rows import Rows, Tokens
from interventions.sites import SiteLike, select, site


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
        rows, meter.result = Rows.of(batch, [()] * len(batch), device), deepcopy(blank)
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
    run_blocks(Runner(model), Rows.of([tokens], [()], next(model.parameters()).device), [*fwd_hooks, *keep])
    found = [seen[point.layer][head] for point, head in sites]
    return torch.stack(found) if found else torch.zeros(0, len(tokens), len(tokens), device="cpu")


def run_blocks(runner: Runner, rows: Rows, fwd_hooks: list[Hook]) -> None:
    shape = shape_of(runner.model)
    runner(rows.tokens, rows.real, fwd_hooks, until=hook_name(shape.final, shape))
