"""What each head attends to, over many texts. `hooks.attention_targets` has the definitions. It costs one pass."""

from collections.abc import Iterable, Sequence
from functools import partial

import torch
from jaxtyping import Float
from torch import Tensor

from circuits.files import PathLike
from circuits.results import AttentionTargets
from circuits.runs import Run
from circuits.runs.texts import encoded, resume_on_texts, watch
from circuits.tasks import Task
from circuits.tasks.encoding import Encoded, encode, rows_of
from circuits.tasks.texts import Text, checked_texts, digest
from interventions import hooks
from interventions.core.sites import Kind
from interventions.model import Hook, Model, Runner, hook_name, shape_of, watching_hook
from interventions.tensors.devices import own_turn, upload
from interventions.tensors.layers import widen


@own_turn()
@torch.no_grad()
def attention_targets(
    model: Model,
    texts: Task | Iterable[Text] | str,
    *,
    max_length: int | None = None,
    fwd_hooks: Sequence[Hook] = (),
    checkpoint: PathLike | None = None,
    progress: bool = True,
) -> AttentionTargets:
    """Attention to overlapping words, the previous and the next token, itself and separators, beside even attention.

    `texts` are texts, pairs of texts, or a task's clean prompts. A causal model reads a pair as one text.
    """
    run = Run("attention_targets", model, {"checkpoint": checkpoint, "progress": progress}, fwd_hooks)
    meter = hooks.attention_targets(model)
    if isinstance(texts, Task):
        sequences = [pair.clean.tokens for pair in encode(model, texts)]
    else:
        sequences = encoded(model, checked_texts(texts), max_length, True, True)[0]
    resume_on_texts(run, sequences, [run.hooks], method="attention_targets")
    sums, _ = watch(run, sequences, meter, "Measuring attention")
    data = {"task": getattr(texts, "name", "texts"), "task_hash": digest(sorted(sequences)), "pairs": len(sequences)}
    about = run.provenance({"engine": "hooks", **data})
    return AttentionTargets(sums=sums, **about)


@torch.no_grad()
def attention_from(
    runner: Runner, layers: Sequence[int], prompts: Sequence[Encoded], queries: Sequence[int]
) -> dict[int, Float[Tensor, "prompt head key"]]:
    """The attention of these layers from one token of each prompt. The run stops after the last of them."""
    shape, device = shape_of(runner.model), next(runner.model.parameters()).device
    rows, seen = rows_of(prompts, device), {}

    def keep(layer: int, pattern: Float[Tensor, "prompt head query key"]) -> None:
        row, query = upload([range(len(prompts)), queries], pattern.device)
        seen[layer] = widen(pattern[row, :, query, : len(rows.positions)]).to(device)

    after = shape.points(Kind.RESIDUAL)[max(layers) + 1]
    watching = [watching_hook(layer, partial(keep, layer)) for layer in layers]
    runner(rows.tokens, rows.real, watching, until=hook_name(after, shape))
    return seen
