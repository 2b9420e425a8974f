"""Attention sinks and over-smoothing over many texts (Bai et al. 2024, arXiv 2410.05648).

`interventions.hooks.attention_sinks` has the definitions. Each measure is averaged over a head's sinks, and then over
texts. It costs one forward pass without the unembedding, in memory that does not grow with the texts.
"""

from collections.abc import Iterable, Sequence

import torch
from plotly.graph_objects import Figure

from circuits.files import PathLike
from circuits.results import Sinks
from circuits.results.attention import attention_map
from circuits.runs import Run
from circuits.runs.run import EXAMPLES, shortened
from circuits.runs.texts import encoded, patterns, resume_on_texts, watch
from circuits.tasks import Task
from circuits.tasks.texts import Text, checked_texts, digest
from circuits.tasks.tokenizing import token_labels
from interventions import hooks
from interventions.core.errors import check_count
from interventions.core.sites import Kind, SiteLike, site
from interventions.hooks.attention_sinks import Columns
from interventions.model import Hook, Model, name_of, shape_of
from interventions.tensors.devices import own_turn


@own_turn()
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
    fwd_hooks: Sequence[Hook] = (),
    batch_size: int | None = None,
    checkpoint: PathLike | None = None,
    progress: bool = True,
) -> Sinks:
    """Measure every head's sinks on these texts, or pairs of texts. `hooks.sinks` describes the first five keywords.

    Args:
        texts: Or a task, whose clean prompts are used. That is how to give token ids.
        max_length: The most tokens of a text; by default the model's context.
        truncate: Cut longer texts and say how many were cut, or if False, refuse them.
        bos: Whether a causal model's texts start with its BOS token.
        fwd_hooks: Hooks to measure under, such as `hooks.ablate(...)`. Those that the model carries act too.
    """
    run = Run("sinks", model, {"batch_size": batch_size, "checkpoint": checkpoint, "progress": progress}, fwd_hooks)
    shape = shape_of(model)
    texts = texts if isinstance(texts, Task) else checked_texts(texts)
    options = {"top": top, "count": count, "eigenvalues": eigenvalues}
    meter = hooks.sinks(model, common=common, common_positions=common_positions, **options)  # type: ignore[arg-type]
    sequences, cut, limit = encoded(model, texts, max_length, truncate, bos)
    names = [str(token) if model.tokenizer is None else model.tokenizer.decode([token]) for token in meter.common]
    settings = {**options, "common": names, "common_positions": meter.places}
    resume_on_texts(run, sequences, [run.hooks], method="sinks", settings=repr(settings))
    sums, counts = watch(run, sequences, meter, "Measuring sinks")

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


@own_turn()
@torch.no_grad()
def plot_attention(
    model: Model,
    text: Text | Sequence[int],
    head: SiteLike,
    *,
    count: int = 1,
    bos: bool = True,
    fwd_hooks: Iterable[Hook] = (),
) -> Figure:
    """One head's attention on one text or list of token ids, under each key's degree, with the `count` sinks marked."""
    shape = shape_of(model)
    if (chosen := site(head, shape)).point.kind is not Kind.HEAD:
        raise ValueError(f"{chosen} is not a head, so it has no attention. Give a head, such as 'a5.h3'.")
    check_count("count", count)
    is_ids = not isinstance(text, str) and not any(isinstance(part, str) for part in text)
    texts = Task([text]) if is_ids else checked_texts([text])  # type: ignore[list-item]
    (tokens,), *_ = encoded(model, texts, None, True, bos)
    pattern = patterns(model, tokens, [chosen], fwd_hooks)
    columns = Columns(pattern[None], torch.ones_like(pattern[:, 0], dtype=torch.bool), shape.causal)
    words, title = token_labels(model.tokenizer, tokens), f"Attention of {chosen} in {name_of(model)}"
    return attention_map(pattern[0], columns.degrees[0, 0], columns.sinks(count)[0, 0].tolist(), words, title)
