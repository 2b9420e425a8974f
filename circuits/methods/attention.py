"""What each head attends to, over many texts. `hooks.attention_targets` has the definitions. It costs one pass."""

import time
from collections.abc import Iterable

import torch

from circuits.experiments.experiment import provenance
from circuits.experiments.progress import progress_bar
from circuits.experiments.watching import batches, encoded, run_blocks
from circuits.results import AttentionTargets
from circuits.tasks import Task
from circuits.tasks.encoding import encode
from circuits.tasks.texts import Text, checked_texts, digest
from interventions import hooks
from interventions.adapter import Hook, Model, Runner
from interventions.rows import Rows


@torch.no_grad()
def attention_targets(
    model: Model,
    texts: Task | Iterable[Text] | str,
    *,
    max_length: int | None = None,
    fwd_hooks: Iterable[Hook] = (),
    progress: bool = True,
) -> AttentionTargets:
    """Attention to overlapping words, the previous and the next token, itself and separators, beside even attention.

    `texts` are texts, pairs of texts, or a task's clean prompts. A causal model reads a pair as one text.
    """
    began, meter, fwd_hooks = time.perf_counter(), hooks.attention_targets(model), list(fwd_hooks)
    if isinstance(texts, Task):
        sequences = [pair.clean.tokens for pair in encode(model, texts)]
    else:
        sequences = encoded(model, checked_texts(texts), max_length, True, True)[0]
    runner, device = Runner(model), next(model.parameters()).device
    with progress_bar("Measuring attention" if progress else None, len(sequences)) as bar:
        for batch in batches(sequences, None, device):
            rows = Rows.of(batch, [()] * len(batch), device)
            run_blocks(runner, rows, fwd_hooks + meter.expect(rows.tokens, rows.real))
            bar.update(len(batch))
    about = provenance("attention_targets", model, began)
    about |= {"task": getattr(texts, "name", "texts"), "task_hash": digest(sorted(sequences)), "pairs": len(sequences)}
    about |= {"engine": "hooks"}
    return AttentionTargets(sums=meter.result.sums, **about)
