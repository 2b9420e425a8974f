"""Read the residual stream as logits, layer by layer.

The logit lens (nostalgebraist 2020, "interpreting GPT: the logit lens") gives each layer's stream to the final norm and
the unembedding, as if the model ended there:

    logits(layer) = unembed(norm(stream entering that layer))

The cost is one pass over the clean prompts, and an unembedding for each layer.
"""

from dataclasses import replace
from functools import partial
from pathlib import PurePath
from typing import Any, Unpack

import torch
from jaxtyping import Float
from torch import Tensor

from circuits.files import PathLike
from circuits.metrics import METRICS, NO_METRIC, Metric
from circuits.results import Translators
from circuits.results.lenses import MEASURES, Lens
from circuits.runs import Chunk, Options, PairBatch, PairRun, start, takes_options
from circuits.tasks import Task
from circuits.tasks.tokenizing import token_labels
from interventions.core.errors import UnsupportedModel
from interventions.core.rows import padded
from interventions.core.sites import Kind, Point, Site
from interventions.model import Model, has_user_hooks, is_processed, name_of, shape_of
from interventions.model.stream import Unembedding, unembedding_of
from interventions.tensors.layers import Linear, distance, precision_of, rounding, widen

OF_INTERVENTIONS = "positions", "metric", "source", "direction", "reference"
_ROWS = 256  # of the stream that the lens unembeds at once


@takes_options(without=OF_INTERVENTIONS)
def logit_lens(
    model: Model, task: Task, *, lens: Translators | PathLike | None = None, **options: Unpack[Options]
) -> Lens:
    """What the model would predict after each clean prompt if it stopped at each layer, from `r0` to the last stream.

    The last row is the model's own prediction. In a task without answers, its top token stands in for the answer.
    For the corrupt prompts, pass `task.swapped()`.

    Args:
        lens: A tuned or a Jacobian lens, through which each stream is read. Give the result of `fit_lens`, or the path
            of a saved or published one. Streams that it has no map for are left out.
    """
    run = start_on_clean("logit_lens", model, task, _lens_metric(task), options)
    unembedding, points, maps = unembedding_of(model), shape_of(model).points(Kind.RESIDUAL), {}
    if lens is None:
        run.resume()
    else:
        lens = lens if isinstance(lens, Translators) else Translators.load(lens)
        maps = _maps(run, lens)
        points = [*maps, points[-1]]
        run.resume({"lens": float(lens.weights.double().abs().sum())}, lens=lens.settings["kind"])
    chunk = Chunk(range(len(points) * len(MEASURES)), partial(_look, run, unembedding, points, maps))
    key, stand_in = ("lens", {}) if task.answers else ("lens of the top token", {"top_token": ""})
    means = run.mean([chunk], run.batches(points), key=key, label="Reading the layers", keep_pairs=True)

    by_pair = dict(zip(MEASURES, means.values.T.unflatten(1, (len(points), -1)).unbind(2), strict=True))
    ids, top = by_pair["top"].long().unique(return_inverse=True)
    return Lens(
        names=tuple(str(Site(point)) for point in points),
        logit_diff=by_pair["logit_diff"] if task.answers and task.wrong_answers else None,
        probability=by_pair["probability"],
        rank=by_pair["rank"],
        top=top,
        top_probability=by_pair["top_probability"],
        tokens=tuple(token_labels(model.tokenizer, ids.tolist())),
        **{**clean_provenance(run, **stand_in), "metric": "predictions"},
    )


def _lens_metric(task: Task) -> Metric:
    """A metric that reads the whole vocabulary, and asks for no column that the task lacks."""
    if not getattr(task, "answers", None):
        return NO_METRIC
    return replace(METRICS["logit_diff"], reads="probabilities") if task.wrong_answers else METRICS["log_prob"]


def _maps(run: PairRun, lens: Translators) -> dict[Point, Linear]:
    """The lens's map for each stream, if it was fitted on this model."""
    shape, name, settings = run.engine.shape, name_of(run.model), lens.settings
    layers = [int(stream.removeprefix("r")) for stream in lens.names]
    depth = settings.get("layers", shape.n_layers)
    if lens.weights.shape[1] != shape.d_model or depth != shape.n_layers or layers[-1] >= shape.n_layers:
        raise ValueError(
            f"The lens reads {lens.names[0]} to {lens.names[-1]} at a width of {lens.weights.shape[1]}, so it was not "
            f"fitted on the {shape.n_layers} layers of width {shape.d_model} that {name} has. Use its own model."
        )
    if lens.model and name and PurePath(lens.model).name.lower() != PurePath(name).name.lower():
        raise ValueError(
            f"The lens was fitted on {lens.model}, and not on {name}. To carry it over on purpose, as to a fine-tuned "
            "copy, pass lens=circuits.results.Translators.load(...).for_model(model)."
        )
    if settings["folded"] != is_processed(run.model):
        raise ValueError(
            "TransformerLens has processed the weights of only one of this model and the one that the lens was fitted "
            "on, so their streams differ. Load both with circuits.load."
        )
    like = widen(torch.empty(0, dtype=run.engine.dtype, device=run.engine.device))
    maps = zip(layers, lens.weights.to(like), lens.biases.to(like), strict=True)
    return {Point(layer, Kind.RESIDUAL): Linear(weight.T, bias) for layer, weight, bias in maps}


def _look(
    run: PairRun, unembedding: Unembedding, points: list[Point], maps: dict[Point, Linear], batch: PairBatch
) -> Float[Tensor, "name pair"]:
    """The `MEASURES` of each layer, for each pair."""
    reads = batch.rows.reads
    last_stream(run, unembedding, batch)
    own = {point: batch.base.at(point, reads)[:, 0] for point in points}
    streams = torch.stack([maps[point](widen(x)).to(x) if point in maps else x for point, x in own.items()])
    found = []
    for some in streams.split(max(1, run.engine.budget.scaled(_ROWS) // len(reads))):
        logits = unembedding.logits(some.flatten(0, 1)).unflatten(0, some.shape[:2])
        found.append(_measures(batch, logits).flatten(0, 1))
    return batch.checked(torch.cat(found))


def _measures(batch: PairBatch, logits: Float[Tensor, "layer read vocab"]) -> Float[Tensor, "layer measure pair"]:
    """Without answers, they are those of the model's top token, and the logit difference is 0."""
    scoring, log_probs = batch.context.scoring, logits.log_softmax(-1)
    following = scoring.next_token(logits)
    best, top = scoring.next_token(log_probs).max(-1)
    found = {"top": top.to(best), "top_probability": best.exp()}
    if batch.pairs[0].answers:
        sides = scoring.values(log_probs, normalise=False)
        firsts = padded([[answer[0] for answer in pair.answers] for pair in batch.pairs], logits.device)
    else:
        firsts = batch.context.logits.argmax(-1, keepdim=True)
        sides = log_probs.gather(-1, firsts.expand(len(logits), -1, -1))[None, ..., 0]
    answer = following.gather(-1, firsts.expand(len(logits), -1, -1)).amax(-1, keepdim=True)
    found["rank"] = 1 + (following > answer).sum(-1, dtype=torch.int32).to(best)
    found["probability"] = sides[0].exp()
    found["logit_diff"] = sides[0] - sides[-1]
    return torch.stack([found[name] for name in MEASURES], 1)


def last_stream(run: PairRun, unembedding: Unembedding, batch: PairBatch) -> Float[Tensor, "read d_model"]:
    """The last residual stream where the logits are read. This raises if a hook of the user's acts after it."""
    stream = batch.base.at(run.engine.shape.final, batch.rows.reads)[:, 0]
    if run.engine.name == "hooks" and has_user_hooks(run.model):  # the fused engine carries no such hook
        missed = distance(unembedding.logits(stream, batch.readout.ids), batch.context.unpatched)
        if missed > rounding(precision_of(run.model, run.engine.dtype)):
            raise UnsupportedModel(
                "A hook of yours changes the final norm or the logits, so the logits cannot be read from the residual "
                "stream. Remove that hook, or move it to the last block's output."
            )
    return stream


def start_on_clean(method: str, model: Model, task: Task, metric: Metric, options: Options) -> PairRun:
    """A run of the clean prompts alone. Under an ablation, the corrupt prompts are not run."""
    return start(method, model, task, {**options, "metric": metric, "source": "zero"})


def clean_provenance(run: PairRun, **settings: object) -> dict[str, Any]:
    """Nothing is patched, so there is no source and no direction."""
    return run.provenance({"source": "", "direction": ""}, **settings)
