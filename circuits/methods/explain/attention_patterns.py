"""What heads attend to over many texts: their sinks and over-smoothing, and their targets.

Sinks are those of Bai et al. 2024 (arXiv 2410.05648). Each of their measures is averaged over a head's sinks, and then
over texts. `hooks.sinks` and `hooks.attention_targets` have the definitions. Either method costs one forward pass
without the unembedding, in memory that does not grow with the texts.
"""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from copy import deepcopy
from dataclasses import replace
from typing import Any, Unpack

import torch
from jaxtyping import Float
from plotly.graph_objects import Figure
from torch import Tensor

import interventions.hooks
from circuits import processes
from circuits.results import AttentionTargets, Sinks
from circuits.results.attention import attention_map
from circuits.runs import Options, Run, takes_options
from circuits.runs.run import EXAMPLES
from circuits.runs.texts import encoded_texts, resume_on_texts, text_batches
from circuits.tasks import Task
from circuits.tasks.encoding import encode
from circuits.tasks.texts import (
    Text,
    checked_texts,
    digest,
    shortened,
)
from circuits.tasks.tokenizing import token_labels
from interventions.core.errors import UnsupportedModel, check_count
from interventions.core.rows import Rows, Tokens
from interventions.core.sites import Kind, SiteLike, select, site
from interventions.core.slots import KnownSlots
from interventions.hooks import SinkMeter, TargetMeter
from interventions.hooks.attention_sinks import Columns
from interventions.hooks.targets import Target
from interventions.model import Hook, Model, Runner, hook_name, name_of, shape_of, watching_hook
from interventions.model.running.forward_calls import ForwardCall
from interventions.tensors.devices import own_turn
from interventions.tensors.layers import widen
from interventions.tensors.memory import Budget

_NOT_FOR_TEXTS = "positions", "metric", "source", "direction", "reference", "engine", "seed"


@takes_options(without=_NOT_FOR_TEXTS)
@torch.no_grad()
def sinks(
    model: Model,
    texts: Task | Iterable[Text] | str,
    *,
    top: int = 5,
    count: int = 1,
    common: Iterable[str | int] | None = None,
    common_positions: Iterable[int] = (),
    eigenvalues: bool = False,
    max_length: int | None = None,
    truncate: bool = True,
    bos: bool = True,
    hooks: Sequence[Hook] = (),
    **options: Unpack[Options],
) -> Sinks:
    """Measure every head's sinks on these texts, or pairs of texts. `hooks.sinks` describes the first five keywords.

    Args:
        texts: Or a task, whose clean prompts are used. That is how to give token ids.
        max_length: The most tokens of a text; by default the model's context.
        truncate: Cut longer texts and say how many were cut, or if False, refuse them.
        bos: Whether a causal model's texts start with its BOS token.
        hooks: Hooks to measure under, such as `hooks.ablate(...)`. Those that the model carries act too.
    """
    run = Run("sinks", model, options, hooks)
    shape = shape_of(model)
    texts = texts if isinstance(texts, Task) else checked_texts(texts)
    measures: dict[str, Any] = {"top": top, "count": count, "eigenvalues": eigenvalues}
    meter = interventions.hooks.sinks(model, common=common, common_positions=common_positions, **measures)
    sequences, cut, limit = encoded_texts(model, texts, max_length, truncate, bos)
    names = [str(token) if model.tokenizer is None else model.tokenizer.decode([token]) for token in meter.common]
    settings = {**measures, "common": names, "common_positions": meter.places}
    resume_on_texts(run, sequences, [run.hooks], method="sinks", settings=repr(settings))
    sums, counts = _watch(run, sequences, meter, "Measuring sinks")

    ids = sorted({token for *_, token in counts})
    index = {token: position for position, token in enumerate(ids)}
    found = [(layer, head, index[token], times) for (layer, head, token), times in sorted(counts.items())]
    settings["common"] = token_labels(model.tokenizer, meter.common)
    settings |= {"max_length": limit, "cut": cut, "causal": shape.causal}
    given: Sequence[object] = texts.clean if isinstance(texts, Task) else texts
    settings["prompts"] = [{"text": shortened(text)} for text in given[:EXAMPLES]]
    name, task_hash = (texts.name, texts.digest) if isinstance(texts, Task) else ("texts", digest(texts))
    about = run.provenance({"task": name, "task_hash": task_hash, "pairs": len(texts), "engine": "hooks"}, **settings)
    words = tuple(token_labels(model.tokenizer, ids))
    return Sinks(sums=sums, words=words, found=torch.tensor(found, device="cpu"), **about)


@takes_options(without=_NOT_FOR_TEXTS)
@torch.no_grad()
def attention_targets(
    model: Model,
    texts: Task | Iterable[Text] | str,
    *,
    targets: Mapping[str, Target] | None = None,
    max_length: int | None = None,
    hooks: Sequence[Hook] = (),
    **options: Unpack[Options],
) -> AttentionTargets:
    """Each head's attention to some kinds of token, beside even attention. `hooks.attention_targets` defines them.

    They are overlapping words, the previous and the next token, the query itself, separators, and induction's token.

    Args:
        texts: Texts, pairs of texts, or a task's clean prompts. A causal model reads a pair as one text.
        targets: More targets, by name. Each is the positions of its queries and of its keys, as in `("last", "io")`,
            or a function from the ids `[batch, pos]` to a mask `[batch, query, key]`.
    """
    run = Run("attention_targets", model, options, hooks)
    meter = interventions.hooks.attention_targets(model, targets=targets)
    texts = texts if isinstance(texts, Task) else checked_texts(texts)
    sequences, *_ = encoded_texts(model, texts, max_length, True, True)
    prompts = [pair.clean for pair in encode(model, texts)] if targets and isinstance(texts, Task) else []
    _check_targets(targets or {}, options["checkpoint"] is not None)
    own = digest(repr(targets), [repr(prompt.slots) for prompt in prompts]) if targets else None
    resume_on_texts(run, sequences, [run.hooks], method="attention_targets", targets=own)
    slots = KnownSlots([], [(prompt.tokens, prompt.slots) for prompt in prompts])
    sums, _ = _watch(run, sequences, meter, "Measuring attention", slots)
    data = {"task": getattr(texts, "name", "texts"), "task_hash": digest(sorted(sequences)), "pairs": len(sequences)}
    about = run.provenance({"engine": "hooks", **data})
    return AttentionTargets(sums=sums, targets=meter.result.targets, **about)


def _check_targets(targets: Mapping[str, Target], has_checkpoint: bool) -> None:
    for name, target in targets.items():
        if callable(target):
            if has_checkpoint:
                raise ValueError(f"A checkpoint cannot tell functions apart, and {name} is one. Leave checkpoint out.")
        elif any(isinstance(each, Tensor) and each.ndim > 1 and len(each) > 1 for each in target):
            raise ValueError(
                f"The target {name} has a row for each prompt, but the prompts are run in another order. Give the "
                "names of slots, as in ('last', 's1+s2'), or a function of the token ids."
            )


@own_turn()
@torch.no_grad()
def plot_attention(
    model: Model,
    text: Text | Sequence[int],
    head: SiteLike,
    *,
    count: int = 1,
    bos: bool = True,
    hooks: Iterable[Hook] = (),
) -> Figure:
    """One head's attention on one text or list of token ids, under each key's degree, with the `count` sinks marked."""
    shape = shape_of(model)
    if (chosen := site(head, shape)).point.kind is not Kind.HEAD:
        raise ValueError(f"{chosen} is not a head, so it has no attention. Give a head, such as 'a5.h3'.")
    check_count("count", count)
    is_ids = not isinstance(text, str) and not any(isinstance(part, str) for part in text)
    texts = Task([text]) if is_ids else checked_texts([text])  # type: ignore[list-item]
    (tokens,), *_ = encoded_texts(model, texts, None, True, bos)
    pattern = patterns(model, tokens, [chosen], hooks)
    columns = Columns(pattern[None], torch.ones_like(pattern[:, 0], dtype=torch.bool), shape.causal)
    words, title = token_labels(model.tokenizer, tokens), f"Attention of {chosen} in {name_of(model)}"
    return attention_map(pattern[0], columns.degrees[0, 0], columns.sinks(count)[0, 0].tolist(), words, title)


def _watch(
    run: Run, sequences: Sequence[Tokens], meter: SinkMeter | TargetMeter, label: str, slots: KnownSlots | None = None
) -> tuple[Tensor, dict[tuple[int, ...], int]]:
    """What a meter finds on all the texts, under the run's hooks: its sums, and any tokens that it counts."""
    runner, device, blank = Runner(run.model), next(run.model.parameters()).device, meter.result
    distinct = {text: index for index, text in enumerate(sorted(set(sequences)))}
    state = run.restored(sums=blank.sums.clone(), counts={}, done=[0] * len(distinct))
    sites = select("heads", shape_of(run.model))
    heads = [each.point.layer for each in sites], [each.unit for each in sites]

    def work(batch: Sequence[Tokens]) -> Iterator[tuple[Sequence[Tokens], Any]]:
        rows, meter.result = replace(Rows.of(batch, device), slots=slots), deepcopy(blank)
        _run_blocks(runner, rows, [*run.hooks, *meter.expect(rows.tokens, rows.real)])
        if isinstance(meter, SinkMeter) and meter.result["degree"][heads].isnan().any():
            raise UnsupportedModel(
                f"{name_of(run.model)} gave no attention patterns, or ones that are not finite. Load it with eager "
                "attention and in float32, as circuits.load does."
            )
        run.bar.update(sum(map(len, batch)))
        yield batch, meter.result

    left = Counter(sequences) - Counter(dict(zip(distinct, state["done"], strict=True)))
    own = processes.share(sorted(left.elements(), key=lambda row: (len(row), row)))
    batches = text_batches(own, run.options["batch_size"], device)
    for batch, found in run.parts(batches, work, state, Budget(device), run.progress(label, sum(map(len, own)))):
        state["sums"] += found.sums
        for text in batch:
            state["done"][distinct[text]] += 1
        for key, times in getattr(found, "tokens", {}).items():
            name = " ".join(map(str, key))  # a checkpoint's keys are texts
            state["counts"][name] = state["counts"].get(name, 0) + times
    return state["sums"], {tuple(map(int, name.split())): times for name, times in state["counts"].items()}


@torch.no_grad()
def patterns(
    model: Model, tokens: Tokens, heads: Sequence[SiteLike], hooks: Iterable[Hook] = ()
) -> Float[Tensor, "head query key"]:
    """The attention of some heads on one text, on the CPU."""
    sites, seen = [site(head, shape_of(model)) for head in heads], dict[int, Tensor]()
    layers = sorted({point.layer for point, _ in sites})
    keep = [watching_hook(layer, lambda x, at=layer: seen.update({at: widen(x[0]).cpu()})) for layer in layers]  # type: ignore[misc]
    _run_blocks(Runner(model), Rows.of([tokens], next(model.parameters()).device), [*hooks, *keep])
    found = [seen[point.layer][head] for point, head in sites]
    return torch.stack(found) if found else torch.zeros(0, len(tokens), len(tokens), device="cpu")


def _run_blocks(runner: Runner, rows: Rows, hooks: list[Hook]) -> None:
    shape = shape_of(runner.model)
    runner(rows.tokens, rows.real, hooks, until=hook_name(shape.final, shape), call=ForwardCall.of(rows))
