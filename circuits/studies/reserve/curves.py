"""How perplexity rises as more of a model is silenced, and what the damaged model writes."""

import time
from collections.abc import Iterable, Mapping, Sequence
from typing import Unpack

import torch

from circuits.io.files import PathLike
from circuits.results import Scores
from circuits.runs.provenance import text_provenance
from circuits.studies.reserve.masks import SHARES, checked_shares, mask
from circuits.studies.reserve.measuring import Passages, Reading, Texts, perplexities, rank_heads
from circuits.studies.reserve.resilience import Degradation
from circuits.tasks import Corpus
from circuits.tasks.texts import checked_texts, digest
from circuits.tasks.tokenizing import Tokenizer
from interventions.adapter import Hook, Model, Runner, name_of, shape_of
from interventions.errors import check_count
from interventions.sites import listed

PROMPT = "The boy is reaching for the cookie jar, and"


def degradation(
    model: Model | Mapping[str, Model],
    texts: Texts,
    ranking: Scores | Texts | None = None,
    *,
    kinds: str | Iterable[str] = "bidirectional",
    shares: Iterable[float] = SHARES,
    factor: float = 10,
    prompt: str | None = PROMPT,
    engine: str = "auto",
    checkpoint: PathLike | None = None,
    seed: int = 0,
    progress: bool = True,
    **reading: Unpack[Reading],
) -> Degradation:
    """A curve for each kind of `mask`, for one model, or for each of a mapping from names to models.

    Args:
        ranking: Scores from `rank_heads`, or the texts to rank each model's heads on. By default they are `texts`.
        factor: A model has collapsed once its mean perplexity is this many times the intact one.
        prompt: Continued under the first kind of mask, at up to five of the shares.
        checkpoint: For a single model. `Degradation.joined` puts the results of several together.
    """
    models = model if isinstance(model, Mapping) else {name_of(model): model}
    names, grid = list(dict.fromkeys(map(str, listed(kinds)))), checked_shares([0, *shares])
    if not factor > 1 or not names or not models or (checkpoint is not None and len(models) > 1):
        raise ValueError("Give a factor above 1, at least one model and kind, and with a checkpoint only one model.")
    texts, ranking = (t if t is None or isinstance(t, Corpus | Scores) else checked_texts(t) for t in (texts, ranking))  # type: ignore[assignment]
    for each in models.values():
        Passages.of(each, texts, **reading)
        for kind in names:
            mask(each, "heads", grid[-1], kind)

    def curves(name: str, model: Model) -> Degradation:
        began, order = time.perf_counter(), ranking
        if not isinstance(order, Scores) and set(names) - {"random", "embedding"}:
            order = rank_heads(model, texts if order is None else order, seed=seed, progress=progress, **reading)
        masks = [mask(model, order, share, kind, seed=seed) for kind in names for share in grid]  # type: ignore[arg-type]
        values = perplexities(model, texts, masks, engine=engine, checkpoint=checkpoint, progress=progress, **reading)
        shown = sorted({round(step * (len(grid) - 1) / 8) for step in (0, 1, 2, 4, 6)}) if prompt else []
        written = [[name, grid[index], generate(model, str(prompt), masks[index])] for index in shown]
        about = text_provenance("degradation", name, began, {"factor": float(factor), "prompt": prompt, **reading})
        about |= {"task": getattr(texts, "name", "texts"), "task_hash": digest(list(texts)), "seed": int(seed)}
        about |= {"pairs": values.shape[1], "metric": "perplexity", "source": "zero"}
        perplexity = torch.from_numpy(values).view(1, len(names), len(grid), -1)
        return Degradation(
            models=(name,), masks=(*names,), shares=(*grid,), perplexity=perplexity, written=(*written,), **about
        )

    return Degradation.joined([curves(name, each) for name, each in models.items()])


@torch.no_grad()
def generate(model: Model, prompt: str, hooks: Sequence[Hook] = (), tokens: int = 20) -> str:
    """The likeliest next token, again and again, under `hooks`."""
    check_count("tokens", tokens)
    runner, ((start, _),) = Runner(model), Tokenizer(model).prompts(checked_texts(prompt), True, False)  # type: ignore[arg-type]
    row = torch.tensor([start], device=next(model.parameters()).device)
    for _ in range(tokens):
        seen = row[:, -shape_of(model).n_ctx :]
        row = torch.cat([row, runner(seen, torch.ones_like(seen, dtype=torch.bool), hooks)[:, -1:].argmax(-1)], 1)
    return str(model.tokenizer.decode(row[0, len(start) :].tolist()))
