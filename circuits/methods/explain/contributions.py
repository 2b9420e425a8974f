"""Split the logits into what each part of the model adds to them directly.

Direct logit attribution (Elhage et al. 2021, "A Mathematical Framework for Transformer Circuits") splits the last
stream into what each site wrote. With the final norm's divisor held at its value in the run, the parts add up exactly:

    score(site) = mean over pairs of (U[answer] - U[wrong]) . gain * what the site writes / divisor

Without a wrong answer, the mean of all tokens' U takes its place. Without any answer, the model's top token is the one.
In a post-norm model, what a site writes first goes through each later norm of the stream, whose divisor is held too.

A site that favours the answer scores above 0, which is the opposite of `circuits.patch`. The cost is one pass over the
clean prompts.
"""

from functools import partial
from typing import Unpack

import torch
from jaxtyping import Float
from torch import Tensor

from circuits.methods.explain.lenses import OF_INTERVENTIONS, clean_provenance, last_stream, start_on_clean
from circuits.metrics import METRICS, Batch, Logits, Metric, Values, default_for
from circuits.results import Scores
from circuits.runs import Chunk, Options, PairBatch, PairRun, takes_options
from circuits.runs.features import prepare_features
from circuits.tasks import Task
from circuits.tasks.encoding import rows_of
from circuits.tasks.tokenizing import output_labels
from interventions.core.sites import ERROR, NODES, Kind, Point, Site, Sites
from interventions.model import Model, has_user_hooks
from interventions.model.stream import Chain, Unembedding, Writer, writers_of
from interventions.spaces import Features, Nodes, space_of
from interventions.spaces.features.space import Part
from interventions.tensors.devices import selection, upload
from interventions.tensors.layers import widen

_INPUT = Point(0, Kind.RESIDUAL)


@takes_options(without=OF_INTERVENTIONS)
def logit_attribution(model: Model, task: Task, over: Sites = "nodes", **options: Unpack[Options]) -> Scores:
    """What each site adds to the logit difference directly, at the last token of the clean prompts.

    A task without wrong answers has the answer's logit split, less the mean logit of all tokens. A task without any
    answers has that of each prompt's top token. After the sites come the terms that complete the sum:

    - `input` is the embedding. `bias` has the biases of the unembedding, the norms and the output projections.
    - `rest` is there if anything else writes: sites outside `over`, or hooks of yours.
    - `entropy` is there for sets of answers and answers of several tokens, whose value is not linear in the logits.

    Under a soft cap on the logits, as in Gemma 2, the sum is the logit difference before the cap.

    Args:
        over: `"heads"`, `"mlps"`, `"nodes"` (both), `"neurons"`, a `Dictionary`, or a list of such sites and
            features. A feature scores what it writes, and an error what the reconstruction leaves out. All else is then
            in `rest`. A dictionary of the stream holds all that was written before it, so that cannot be scored too.
    """
    space = _writing_sites(model, over)
    metric = {"logit_diff": METRICS["logit_diff"], "log_prob": METRICS["logit"], "kl": _TOP}[default_for(task).name]
    run = start_on_clean("logit_attribution", model, task, metric, options)
    if isinstance(space, Features):
        prepare_features(run, space)
    writers, unembedding = writers_of(model, neurons=any(point.kind is Kind.NEURON for point in space.points))
    terms = _terms(run, space)
    settings = {"positions": "last", "terms": terms, "soft_cap": unembedding.cap}
    run.resume({"over": space.over})

    # Every layer's attention is read for its bias, also if none of its heads is scored.
    read = {point: writers[point] for point in sorted({*_nodes(space).points, *space.shape.points(Kind.HEAD)})}
    chain = Chain(writers)
    batches = run.batches(
        {_INPUT, space.shape.final, *read, *space.points, *chain.points()}, token_bytes=space.token_bytes
    )
    split = partial(_split, run, space, read, chain, unembedding, terms)
    chunk = Chunk(range(len(space) + len(terms)), split)
    means = run.mean([chunk], batches, key="attribution", label="Attributing the logits")
    about = clean_provenance(run, **settings, **({} if task.answers else {"top_token": _top_token(run)}))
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
    space: Nodes | Features,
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

    nodes, parts = _nodes(space), space.parts if isinstance(space, Features) else []
    points = [_INPUT, *writers, *(part.point for part in parts)]
    directions, bias = chain.back(direction, points, lambda point: batch.base.at(point, reads))
    scores = direction.new_zeros(len(reads), len(space))
    for part in parts:
        scores[:, part.members] = _of_features(part, writers, directions, batch)
    for point, writer in writers.items():
        by_unit, biases = writer.along(batch.base.at(point, reads), directions[point])
        bias += biases
        if point in nodes.members:
            members, units = (selection(each, scores.device) for each in nodes.members[point])
            scores[:, members] = by_unit[:, units]
    embedding = torch.linalg.vecdot(widen(batch.base.at(_INPUT, reads)[:, 0]), directions[_INPUT])
    whole = torch.linalg.vecdot(widen(stream), direction)

    def by_pair(values: Float[Tensor, "read ..."]) -> Float[Tensor, "pair ..."]:
        owners = upload(batch.owner, values.device)[reads.row]
        return values.new_zeros(len(batch.pairs), *values.shape[1:]).index_add_(0, owners, values)

    found = {
        "input": by_pair(embedding),
        "bias": by_pair(bias + constant),
        "rest": by_pair(whole - scores.sum(1) + (constant if parts else -embedding - bias)),
        "entropy": differences.detach() - by_pair(torch.linalg.vecdot(weights, logits.detach())),
    }
    return batch.checked(torch.cat([by_pair(scores).T, torch.stack([found[term] for term in terms])]))


def _of_features(
    part: Part, writers: dict[Point, Writer], directions: dict[Point, Tensor], batch: PairBatch
) -> Float[Tensor, "read unit"]:
    """What one dictionary's members write along the direction."""
    dictionary, (layer, kind) = part.dictionary, part.point
    site, read = (batch.base.at(point, batch.rows.reads) for point in (part.point, part.input))
    direction = directions[Point(layer, Kind.HEAD) if kind is Kind.ATTENTION else part.point]
    if kind is Kind.HEAD:
        direction = writers[part.point].pulled(site, direction)[0].flatten(1)
    read = part.read(read.flatten(1))
    written = dictionary.along(dictionary.active(read), direction)
    every = direction.new_zeros(len(direction), len(dictionary) + 1).index_copy_(1, written.features, written.values)
    unexplained = widen(site).flatten(1) - dictionary.rest(read)
    every[:, ERROR] = torch.linalg.vecdot(unexplained, direction) - written.values.sum(1)
    return every.index_select(1, upload(part.units % every.shape[1], every.device))


def _nodes(space: Nodes | Features) -> Nodes:
    return space.nodes if isinstance(space, Features) else space


def _check_features(space: Features) -> None:
    """Raise if two members hold the same part of the stream."""
    # Each is the layer and the sublayer that it is a part of. The stream has parts of all that came before it.
    within = {Kind.ATTENTION: Kind.HEAD, Kind.NEURON: Kind.MLP}
    named = {str(site): site.point for site in space.nodes.sites}
    dictionaries = {f"the dictionary at {part.dictionary.site}": part.point for part in space.parts}
    owners = {name: Point(at.layer, within.get(at.kind, at.kind)) for name, at in (named | dictionaries).items()}
    for name in dictionaries:
        for other, point in owners.items():
            holds = point < owners[name] if owners[name].kind is Kind.RESIDUAL else point == owners[name]
            if other != name and holds:
                raise ValueError(f"over has both {name} and {other}, which would count twice. Score them in two calls.")


def _writing_sites(model: Model, over: Sites) -> Nodes | Features:
    """The sites of `over` without the input, which is always scored."""
    whole = space_of(model, over)
    space = whole.nodes if isinstance(whole, Features) else whole
    if not isinstance(space, Nodes):
        raise ValueError("A site's logit attribution is already that of its edge to the logits. Use over='nodes'.")
    sites = [site for site in space.sites if site.point != _INPUT or space is not whole]
    for site in sites:
        if site.point.kind not in (*NODES, Kind.NEURON):
            raise ValueError(
                f"{site} writes nothing to the residual stream. Use heads, MLPs or neurons, or else logit_lens."
            )
        if site.point.kind is Kind.NEURON and Point(site.point.layer, Kind.MLP) in space.members:
            raise ValueError(
                f"over has both m{site.point.layer} and its neuron {site}, which would count twice. Leave one out."
            )
    if isinstance(whole, Features):
        _check_features(whole)
        return whole
    if not sites:
        raise ValueError("The input is always scored. Give some heads, MLPs or neurons too.")
    return Nodes(space.shape, sites, tuple(name for name in space.over if name != str(Site(_INPUT))))


def _terms(run: PairRun, space: Nodes | Features) -> list[str]:
    """The terms that the sites need beside them to add up to the logit difference."""
    terms = [] if isinstance(space, Features) else ["input", "bias"]
    if isinstance(space, Features) or not _has_every_writer(space) or has_user_hooks(run.model):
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
