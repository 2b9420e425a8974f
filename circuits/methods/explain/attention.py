"""What each head attends to, over many texts. `hooks.attention_targets` has the definitions. It costs one pass."""

from collections.abc import Iterable, Sequence

import torch

from circuits.files import PathLike
from circuits.results import AttentionTargets
from circuits.runs import Run
from circuits.runs.texts import encoded, resume_on_texts, watch
from circuits.tasks import Task
from circuits.tasks.encoding import encode
from circuits.tasks.texts import Text, checked_texts, digest
from interventions import hooks
from interventions.model import Hook, Model
from interventions.tensors.devices import own_turn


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
