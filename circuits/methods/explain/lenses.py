"""Read the residual stream as logits, layer by layer or part by part.

The logit lens (nostalgebraist 2020, "interpreting GPT: the logit lens") gives each layer's stream to the final norm and
the unembedding, as if the model ended there:

    logits(layer) = unembed(norm(stream entering that layer))

Direct logit attribution (Elhage et al. 2021, "A Mathematical Framework for Transformer Circuits") splits the last
stream into what each site wrote. With the final norm's divisor held at its value in the run, the parts add up exactly:

    score(site) = mean over pairs of (U[answer] - U[wrong]) . gain * what the site writes / divisor

Without a wrong answer, the mean of all tokens' U takes its place. Without any answer, the model's top token is the one.
In a post-norm model, what a site writes first goes through each later norm of the stream, whose divisor is held too.

A site that favours the answer scores above 0, which is the opposite of `circuits.patch`. Each method costs one pass
over the clean prompts, and the lens also an unembedding for each layer.
"""

from dataclasses import replace
from functools import partial
from typing import Any, Unpack

import torch
from jaxtyping import Float
from torch import Tensor

from circuits.metrics import METRICS, Batch, Logits, Metric, Values, default_for
from circuits.results import Scores
from circuits.results.lenses import MEASURES, Lens
from circuits.runs import Chunk, Options, PairBatch, PairRun, start, takes_options
from circuits.tasks import Task
from circuits.tasks.encoding import rows_of
from circuits.tasks.tokenizing import output_labels, token_labels
from interventions.core.errors import UnsupportedModel
from interventions.core.rows import padded
from interventions.core.sites import NODES, Kind, Point, Site, Sites
from interventions.model import Model, has_user_hooks, shape_of
from interventions.model.stream import Chain, Unembedding, Writer, unembedding_of, writers_of
from interventions.spaces import Features, Nodes, space_of
from interventions.tensors.devices import selection, upload
from interventions.tensors.layers import distance, precision_of, rounding, widen

_INPUT = Point(0, Kind.RESIDUAL)
_OF_INTERVENTIONS = "positions", "metric", "source", "direction", "reference"
_ROWS = 256  # of the stream that the lens unembeds at once


@takes_options(without=_OF_INTERVENTIONS)
def logit_attribution(model: Model, task: Task, over: Sites = "nodes", **options: Unpack[Options]) -> Scores:
    """What each site adds to the logit difference directly, at the last token of the clean prompts.

    A task without wrong answers has the answer's logit split, less the mean logit of all tokens. A task without any
    answers has that of each prompt's top token. After the sites come the terms that complete the sum:

    - `input` is the embedding. `bias` has the biases of the unembedding, the norms and the output projections.
    - `rest` is there if anything else writes: sites outside `over`, or hooks of yours.
    - `entropy` is there for sets of answers and answers of several tokens, whose value is not linear in the logits.

    Under a soft cap on the logits, as in Gemma 2, the sum is the logit difference before the cap.

    Args:
        over: `"heads"`, `"mlps"`, `"nodes"` (both), `"neurons"`, or a list of such sites.
    """
    space = _writing_sites(model, over)
    metric = {"logit_diff": METRICS["logit_diff"], "log_prob": METRICS["logit"], "kl": _TOP}[default_for(task).name]
    run = _start("logit_attribution", model, task, metric, options)
    writers, unembedding = writers_of(model, neurons=any(point.kind is Kind.NEURON for point in space.points))
    terms = _terms(run, space)
    settings = {"positions": "last", "terms": terms, "soft_cap": unembedding.cap}
    run.resume({"over": space.over})

    # Every layer's attention is read for its bias, also if none of its heads is scored.
    read = {point: writers[point] for point in sorted({*space.points, *space.shape.points(Kind.HEAD)})}
    chain = Chain(writers)
    batches = run.batches({_INPUT, space.shape.final, *read, *chain.points()})
    split = partial(_split, run, space, read, chain, unembedding, terms)
    chunk = Chunk(range(len(space) + len(terms)), split)
    means = run.mean([chunk], batches, key="attribution", label="Attributing the logits")
    about = _provenance(run, **settings, **({} if task.answers else {"top_token": _top_token(run)}))
    return Scores((*space.names, *terms), orientation=1, **Scores.scope(space), **means.fields(), **about)


def _top_logit(logits: Logits, batch: Batch) -> Values:
    top = batch.unpatched.argmax(-1, keepdim=True).expand(len(logits), -1, -1)
    return logits.gather(-1, top)[..., 0] - logits.mean(-1)


_TOP = Metric("logit", _top_logit, "next_token")


@torch.no_grad()
def _top_token(run: PairRun) -> str:
    """The top token of a task that has only one prompt, in quotation marks. Otherwise it is empty."""
    if len({pair.clean.tokens for pair in run.pairs}) > 1:
        return ""
    _, logits = run.engine.record(rows_of([run.pairs[0].clean], run.engine.device), (), None)
    return repr(output_labels(run.model, [int(logits.argmax())])[0])


def _split(
    run: PairRun,
    space: Nodes,
    writers: dict[Point, Writer],
    chain: Chain,
    unembedding: Unembedding,
    terms: list[str],
    batch: PairBatch,
) -> Float[Tensor, "name pair"]:
    """The score of each site and each term, for each pair."""
    reads, ids = batch.rows.reads, batch.readout.ids
    stream = last_stream(run, unembedding, batch)

    # For single tokens the weights are +1 on the answer's logit and -1 on the wrong answer's.
    logits = unembedding.uncapped(stream, ids).requires_grad_()
    with torch.enable_grad():
        differences = batch.metric.value(logits[None], batch.context)[0]
        (weights,) = torch.autograd.grad(differences.sum(), logits)
    direction, constant = unembedding.direction(weights, stream, ids)

    directions, bias = chain.back(direction, [_INPUT, *writers], lambda point: batch.base.at(point, reads))
    scores = direction.new_zeros(len(reads), len(space))
    for point, writer in writers.items():
        by_unit, biases = writer.along(batch.base.at(point, reads), directions[point])
        bias += biases
        if point in space.members:
            members, units = (selection(each, scores.device) for each in space.members[point])
            scores[:, members] = by_unit[:, units]
    embedding = torch.linalg.vecdot(widen(batch.base.at(_INPUT, reads)[:, 0]), directions[_INPUT])
    whole = torch.linalg.vecdot(widen(stream), direction)

    def by_pair(values: Float[Tensor, "read ..."]) -> Float[Tensor, "pair ..."]:
        owners = upload(batch.owner, values.device)[reads.row]
        return values.new_zeros(len(batch.pairs), *values.shape[1:]).index_add_(0, owners, values)

    found = {
        "input": by_pair(embedding),
        "bias": by_pair(bias + constant),
        "rest": by_pair(whole - embedding - bias - scores.sum(1)),
        "entropy": differences.detach() - by_pair(torch.linalg.vecdot(weights, logits.detach())),
    }
    return batch.checked(torch.cat([by_pair(scores).T, torch.stack([found[term] for term in terms])]))


def _writing_sites(model: Model, over: Sites) -> Nodes:
    """The sites of `over` without the input, which is always scored."""
    space = space_of(model, over)
    if isinstance(space, Features):
        raise ValueError("logit_attribution takes heads, MLPs and neurons. For what a feature writes, use describe.")
    if not isinstance(space, Nodes):
        raise ValueError("A site's logit attribution is already that of its edge to the logits. Use over='nodes'.")
    sites = [site for site in space.sites if site.point != _INPUT]
    for site in sites:
        if site.point.kind not in (*NODES, Kind.NEURON):
            raise ValueError(
                f"{site} writes nothing to the residual stream. Use heads, MLPs or neurons, or else logit_lens."
            )
        if site.point.kind is Kind.NEURON and Point(site.point.layer, Kind.MLP) in space.members:
            raise ValueError(
                f"over has both m{site.point.layer} and its neuron {site}, which would count twice. Leave one out."
            )
    if not sites:
        raise ValueError("The input is always scored. Give some heads, MLPs or neurons too.")
    return Nodes(space.shape, sites, tuple(name for name in space.over if name != str(Site(_INPUT))))


def _terms(run: PairRun, space: Nodes) -> list[str]:
    """The terms that the sites need beside them to add up to the logit difference."""
    terms = ["input", "bias"]
    if not _has_every_writer(space) or has_user_hooks(run.model):
        terms.append("rest")
    has_sets = any(len(pair.answers) > 1 or len(pair.wrong_answers) > 1 for pair in run.pairs)
    if has_sets or (run.metric.name == "logit_diff" and any(any(pair.forced) for pair in run.pairs)):
        terms.append("entropy")
    return terms


def _has_every_writer(space: Nodes) -> bool:
    """Whether the sites include every head, and each MLP or all of its neurons."""
    whole = {point for point, (members, _) in space.members.items() if len(members) == space.shape.axes(point)[0]}
    whole |= {Point(layer, Kind.MLP) for layer, kind in whole if kind is Kind.NEURON}
    return whole >= set(space.shape.points(*NODES))


@takes_options(without=_OF_INTERVENTIONS)
def logit_lens(model: Model, task: Task, **options: Unpack[Options]) -> Lens:
    """What the model would predict after each clean prompt if it stopped at each layer, from `r0` to the last stream.

    The last row is the model's own prediction. In a task without answers, its top token stands in for the answer.
    For the corrupt prompts, pass `task.swapped()`.
    """
    run = _start("logit_lens", model, task, _lens_metric(task), options)
    unembedding, points = unembedding_of(model), shape_of(model).points(Kind.RESIDUAL)
    run.resume()
    chunk = Chunk(range(len(points) * len(MEASURES)), partial(_look, run, unembedding))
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
        **{**_provenance(run, **stand_in), "metric": "predictions"},
    )


def _lens_metric(task: Task) -> Metric:
    """A metric that reads the whole vocabulary, and asks for no column that the task lacks."""
    if not getattr(task, "answers", None):
        return METRICS["kl"]
    return replace(METRICS["logit_diff"], reads="probabilities") if task.wrong_answers else METRICS["log_prob"]


def _look(run: PairRun, unembedding: Unembedding, batch: PairBatch) -> Float[Tensor, "name pair"]:
    """The `MEASURES` of each layer, for each pair."""
    shape, reads = run.engine.shape, batch.rows.reads
    last_stream(run, unembedding, batch)
    streams = torch.stack([batch.base.at(point, reads)[:, 0] for point in shape.points(Kind.RESIDUAL)])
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


def _start(method: str, model: Model, task: Task, metric: Metric, options: Options) -> PairRun:
    """A run of the clean prompts alone. Under an ablation, the corrupt prompts are not run."""
    return start(method, model, task, {**options, "metric": metric, "source": "zero"})


def _provenance(run: PairRun, **settings: object) -> dict[str, Any]:
    """Nothing is patched, so there is no source and no direction."""
    return run.provenance({"source": "", "direction": ""}, **settings)
