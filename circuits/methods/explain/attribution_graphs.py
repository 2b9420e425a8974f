"""Attribution graphs: why the model predicts what it does after one prompt (Ameisen et al. 2025, "Circuit Tracing").

Hold attention's patterns and the norms' divisors at their values on the prompt. Each neuron, feature or logit is then
a sum of what the tokens and the earlier MLPs wrote:

    edge[target, source] = what the source writes . the gradient of the target there, with no path through an MLP
    target = the sum of its edges + a constant, which holds the biases and the embeddings of positions

An edge is a contribution, so removing its source changes the target by minus the edge. The cost is one backward pass
for each node, through attention's values alone, and only over the layers and tokens before that node.
"""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace
from numbers import Integral, Real
from typing import Any, Unpack, cast

import torch
from jaxtyping import Float, Int
from torch import Tensor

from circuits.results import AttributionGraph
from circuits.results.graphs.flow import ERROR, LOGIT, TOKEN, UNIT
from circuits.runs import Run, takes_options
from circuits.runs.features import ReconstructionWarning
from circuits.runs.options import Options
from circuits.tasks import Task
from circuits.tasks.conversations import template_settings
from circuits.tasks.encoding import Encoded, encode, rows_of
from circuits.tasks.prompting import is_one
from circuits.tasks.tokenizing import token_labels, tokenizer_for
from interventions.core.errors import UnsupportedModel, check_count
from interventions.core.sites import Kind
from interventions.engines.choice import choose
from interventions.engines.frozen.backward import Frozen, Targets, product
from interventions.engines.frozen.tape import Tape
from interventions.model import Model, check_finite, name_of, shape_of
from interventions.model.anatomy.outline import bos_id
from interventions.spaces.features.dictionary import Dictionary
from interventions.spaces.graphs.edges import Edges, Sources
from interventions.spaces.graphs.heads import parts_by_head
from interventions.spaces.graphs.neurons import Neurons
from interventions.spaces.graphs.nodes import Basis
from interventions.spaces.graphs.transcoders import Features, Transcoders, transcoders_for
from interventions.tensors.layers import Linear

Token = str | int
Target = Token | tuple[Token, Token] | tuple[str, Tensor, float]

_PROBABILITY, _MOST_LOGITS = 0.95, 10  # by default, the fewest top tokens that reach this probability
_DESCRIBED_UNITS, _WORDS = 1000, 5
_DESCRIBED_EDGES, _HEADS = 2000, 3
UNUSED = "positions", "metric", "source", "direction", "reference", "precision", "batch_size", "checkpoint", "seed"


class HeldTranscoders(str):
    """The hash of a graph's transcoders. It keeps them in memory for `graph.check`, and is saved as plain text."""

    transcoders: Transcoders

    def __reduce__(self) -> tuple[Any, ...]:
        return str, (str(self),)


@takes_options(without=UNUSED)
def attribution_graph(
    model: Model,
    prompt: Any,
    transcoders: Transcoders | Sequence[Dictionary] | None = None,
    *,
    targets: Token | Sequence[Target] | None = None,
    max_nodes: int | None = 2000,
    max_inputs: int | None = 2000,
    describe: bool = True,
    start: int | None = None,
    bos: bool = True,
    chat: bool = False,
    prefill: str | None = None,
    **options: Unpack[Options],
) -> AttributionGraph:
    """The graph of direct effects from a prompt's tokens, through neurons or features, to the logits that follow it.

    Args:
        prompt: A text, token ids, or with `chat`, a user's message or the messages of a conversation.
        transcoders: Their features take the place of the neurons.
        targets: The logits to explain, each minus the mean logit. The default is the fewest top tokens that have 95% of
            the probability, and at most 10. A target is a token, a pair of tokens for the difference of their logits,
            or `(label, direction, weight)` for a direction in the unembedding's input. A token's weight is its
            probability.
        max_nodes: The neurons or features that become nodes: those that contribute most to the targets. The others
            are added to the error node of their layer and position. None keeps all that are active.
        max_inputs: The strongest edges that are kept for each node. The others count as error. None keeps all.
        describe: Also find the tokens that the 1,000 most influential nodes promote, and the heads that carry the
            2,000 most influential edges between positions.
        start: The first position whose MLPs get nodes. By default only a BOS is left out, since it is the same in
            every prompt.
        prefill: With `chat`, the start of the assistant's turn.
    """
    run = Run("attribution_graph", model, options)
    for name, count in ("max_nodes", max_nodes), ("max_inputs", max_inputs):
        if count is not None:
            check_count(name, count)
    transcoders = None if transcoders is None else transcoders_for(model, transcoders)
    encoded, wanted = _encoded(model, prompt, targets, {"bos": bos, "chat": chat, "prefill": prefill})
    start = _start(model, encoded, start)
    if shape_of(model).hybrid:
        warnings.warn(
            f"{name_of(model)} also mixes tokens without attention. Those layers have no pattern to hold fixed, so the "
            "edges through them are estimates, and need not add up to a node's value. Test the graph with its check.",
            stacklevel=3,
        )

    with torch.no_grad():
        basis = basis_of(model, encoded, transcoders, start, run.options["engine"])
        tape, budget = basis.tape, basis.tape.engine.budget
        logits = _logits(model, tape, wanted)
        values, gradients = tape.from_logits(logits.directions)
        layer, position = torch.tensor([[tape.shape.n_layers], [tape.read]], device="cpu").expand(2, len(values))
        sources = budget.retried(lambda: Sources(basis, Targets(layer, position, gradients), logits.weights, max_nodes))

        found: list[Edges] = []
        rows = torch.arange(len(sources.targets.layer), device="cpu")
        with run.progress("attribution_graph", float(sources.cost(rows))) as bar:
            for edges in budget.each(sources.batches(rows), lambda some: [sources.edges(some, max_inputs)]):
                found.append(edges)
                bar.update(sources.cost(edges.rows))

        run.settings |= {"max_nodes": max_nodes, "max_inputs": max_inputs, "start": start}
        run.settings["dtype"] = str(next(model.parameters()).dtype).removeprefix("torch.")
        run.settings |= template_settings(model.tokenizer) if chat else {}
        if transcoders is not None:
            run.settings |= _transcoder_settings(model, transcoders, basis)
        graph, nodes = _graph(run, encoded, sources, logits, values, found)
        if transcoders is not None:
            graph = replace(graph, labels=_labels(graph, transcoders))
        if describe:
            graph = replace(graph, **_promoted(model, graph, sources), **_carriers(run, graph, sources, nodes))
    return replace(graph, seconds=run.provenance()["seconds"])


def basis_of(model: Model, prompt: Encoded, transcoders: Transcoders | None, start: int, engine: str) -> Basis:
    """Run the prompt, and give its neurons or features."""
    shape = shape_of(model)
    if not shape.points(Kind.NEURON if transcoders is None else Kind.MLP):
        reason = "Its MLPs are mixtures of experts, so give it transcoders." if shape.d_mlp else "Use path_patch."
        raise UnsupportedModel(f"{name_of(model)} has no neurons to make an attribution graph of. {reason}")
    chosen = choose(model, engine, [prompt.tokens], "full")
    tape = chosen.budget.retried(lambda: Tape(chosen, rows_of([prompt], chosen.device)))
    if not tape.logits().isfinite().all():
        check_finite(model)
        raise ValueError(f"The logits of {name_of(model)} are not finite on this prompt. Load it in float32.")
    frozen = chosen.budget.retried(lambda: Frozen(tape))
    return Neurons(frozen, start) if transcoders is None else Features(frozen, start, transcoders)


def _encoded(model: Model, prompt: Any, targets: Any, options: dict[str, Any]) -> tuple[Encoded, list[Any] | None]:
    """The prompt's tokens, and the targets with ids in place of their texts."""
    if not is_one(prompt):
        raise TypeError(
            f"An attribution graph explains one prompt: a text, a list of token ids or a list of messages, not "
            f"{prompt!r:.80}. For several prompts, call it for each."
        )
    prompt = prompt.tolist() if hasattr(prompt, "tolist") else prompt

    def token(answer: Any) -> int:
        if isinstance(answer, bool) or not isinstance(answer, str | Integral):
            raise TypeError(
                f"A target is a token, a pair of tokens, or (label, direction, weight), not {answer!r:.80}. Give a "
                "token as its text or its id."
            )
        ((tokens,),) = (pair.answers for pair in encode(model, Task([prompt], None, [cast(Token, answer)], **options)))
        if len(tokens) > 1:
            raise ValueError(
                f"The target {answer!r} is several tokens: {tokenizer_for(model).show(tokens)}. A graph explains one "
                "prediction, so give the first of them. For a later one, add those before it to the prompt."
            )
        return tokens[0]

    def target(given: Any) -> Any:
        if isinstance(given, tuple | list) and len(given) == 3 and isinstance(given[1], Tensor):
            return tuple(given)
        return tuple(map(token, given)) if isinstance(given, tuple | list) and len(given) == 2 else (token(given),)

    (pair,) = encode(model, Task([prompt], **options))
    if targets is None:
        return pair.clean, None
    if isinstance(targets, tuple) and len(targets) == 2:
        raise ValueError("targets=(a, b) could be one difference or two targets. Give [(a, b)] or [a, b].")
    targets = targets.tolist() if hasattr(targets, "tolist") else targets
    wanted = [target(each) for each in (targets if isinstance(targets, list | tuple) else [targets])]
    if not wanted:
        raise ValueError("The list of targets is empty. Give a token, or leave targets out for the most likely ones.")
    return pair.clean, wanted


def _start(model: Model, prompt: Encoded, start: int | None) -> int:
    if start is None:
        has_bos = model.tokenizer is not None and prompt.tokens[0] == bos_id(model.tokenizer)
        return int(has_bos and shape_of(model).causal and len(prompt.tokens) > 1)
    if isinstance(start, bool) or not isinstance(start, Integral) or not 0 <= start < len(prompt.tokens):
        raise ValueError(f"start must be a position from 0 to {len(prompt.tokens) - 1}, not {start!r}.")
    return int(start)


@dataclass(frozen=True)
class _Logits:
    """The logit nodes. Each is `direction . what the unembedding reads + bias`, and `ids` is -1 if it is no token."""

    labels: tuple[str, ...]
    ids: Int[Tensor, " logit"]
    weights: Float[Tensor, " logit"]
    directions: Float[Tensor, "logit d_final"]
    biases: Float[Tensor, " logit"]


def _logits(model: Model, tape: Tape, wanted: list[Any] | None) -> _Logits:
    probabilities = tape.logits().softmax(0)
    if wanted is None:
        top = probabilities.topk(min(_MOST_LOGITS, len(probabilities)))
        enough = 1 + int((top.values.cumsum(0) < _PROBABILITY).sum())
        wanted = [(token,) for token in top.indices[:enough].tolist()]
    tokens = sorted({token for target in wanted if len(target) < 3 for token in target})
    texts = dict(zip(tokens, token_labels(model.tokenizer, tokens), strict=True))
    directions, biases = tape.centred(torch.tensor(tokens, dtype=torch.long, device="cpu"))

    found = []
    for target in wanted:
        if len(target) == 3:
            label, direction, weight = _checked_direction(target, directions.shape[1])
            found.append((label, -1, weight, direction.to(directions), 0.0))
            continue
        if len(set(target)) < len(target):
            raise ValueError(f"A target is the logit of {texts[target[0]]!r} minus itself. Give two different tokens.")
        places, signs = [tokens.index(token) for token in target], directions.new_tensor([1, -1][: len(target)])
        label, weight = " minus ".join(texts[token] for token in target), float(probabilities[target[0]])
        token = target[0] if len(target) == 1 else -1
        found.append((label, token, weight, signs @ directions[places], float(signs @ biases[places])))
    labels, ids, weights, rows, offsets = zip(*found, strict=True)
    if repeated := [label for label in labels if labels.count(label) > 1]:
        raise ValueError(f"The target {repeated[0]!r} is given twice. Give each once.")
    numbers = directions.new_tensor([weights, offsets])
    return _Logits(labels, torch.tensor(ids, device="cpu"), numbers[0], torch.stack(rows), numbers[1])


def _checked_direction(target: tuple[Any, Tensor, Any], width: int) -> tuple[str, Tensor, float]:
    label, direction, weight = target
    if direction.shape != (width,) or not direction.isfinite().all():
        raise ValueError(
            f"The direction of the target {label!r:.80} has shape {tuple(direction.shape)}. It must be {width} finite "
            "numbers, as a column of the unembedding is."
        )
    if not isinstance(weight, Real) or not 0 < float(weight) < torch.inf:
        raise ValueError(f"The weight of the target {label!r:.80} must be a number above 0, not {weight!r:.80}.")
    return str(label), direction.detach(), float(weight)


def _transcoder_settings(model: Model, transcoders: Transcoders, basis: Basis) -> dict[str, Any]:
    assert isinstance(basis, Features)
    if (missed := basis.share_missed()) > 1:
        warnings.warn(
            f"On this prompt the transcoders predict the MLPs of {name_of(model)} worse than zero does: their squared "
            f"error is {missed:.3g} times the squared output. The graph is exact, but its errors carry the effects. "
            "Check that they were trained on this model, and on the input that they read here (reads=).",
            ReconstructionWarning,
            stacklevel=4,
        )
    held = HeldTranscoders(transcoders.digest)
    held.transcoders = transcoders
    return {"transcoders": held, "squared_error": missed}


def _graph(
    run: Run, prompt: Encoded, sources: Sources, logits: _Logits, values: Float[Tensor, " logit"], found: list[Edges]
) -> tuple[AttributionGraph, Int[Tensor, " node"]]:
    """The graph, and the source that each of its nodes is. The logits come after all of those."""
    units, tape = sources.units, sources.basis.tape
    ids = torch.tensor(prompt.tokens, device="cpu")
    is_token, is_unit = sources.layer < 0, torch.arange(len(sources.layer), device="cpu") < len(units)
    others = len(sources.layer) - len(units)
    own = {
        "kind": torch.where(is_unit, UNIT, torch.where(is_token, TOKEN, ERROR)),
        "layer": sources.layer,
        "position": sources.position,
        "unit": torch.cat([units.index, ids[sources.position].where(is_token, -1)[len(units) :]]),
        "activation": torch.cat([units.activation, units.activation.new_full((others,), torch.nan)]),
        "effect": sources.effect,
    }
    of_logits = {
        "kind": torch.full_like(logits.ids, LOGIT),
        "layer": sources.targets.layer[len(units) :],
        "position": sources.targets.position[len(units) :],
        "unit": logits.ids,
        "activation": (values + logits.biases).cpu(),
        "effect": torch.zeros_like(values).cpu(),
    }
    exists = sources.exists()
    fields: dict[str, Any] = {name: torch.cat([own[name][exists], of_logits[name]]) for name in own}

    count, nodes = len(fields["kind"]), exists.nonzero()[:, 0]
    node_of_source = exists.cumsum(0) - 1
    node_of_target = torch.cat([nodes[: len(units)], torch.arange(len(nodes), count, device="cpu")])
    edges = Edges.joined(found)
    fields["omitted"] = edges.omitted.new_zeros(count).index_copy_(0, node_of_target[edges.rows], edges.omitted)
    fields |= {"source_node": node_of_source[edges.source], "target_node": node_of_target[edges.target]}
    fields |= {"weight": edges.weight, "targets": logits.labels, "probability": logits.weights.cpu()}
    fields |= {"directions": logits.directions.cpu(), "tokens": tuple(token_labels(run.model.tokenizer, prompt.tokens))}
    fields["basis"] = "neurons" if isinstance(sources.basis, Neurons) else "features"
    fields["prompt"] = _text(run.model, prompt.tokens[sources.basis.start == 1 :])
    return AttributionGraph(**fields, **run.provenance({"engine": tape.engine.name})), nodes


def _text(model: Model, tokens: Sequence[int]) -> str:
    if model.tokenizer is None:
        return " ".join(map(str, tokens))
    return str(model.tokenizer.decode(list(tokens), clean_up_tokenization_spaces=False))


def _labels(graph: AttributionGraph, transcoders: Transcoders) -> dict[str, str]:
    labels = {name: label for each in transcoders.dictionaries for name, label in each.labels.items()}
    features = {name.partition("@")[0] for name in graph.names} if labels else set()
    return {name: labels[name] for name in sorted(features & labels.keys())}


def _promoted(model: Model, graph: AttributionGraph, sources: Sources) -> dict[str, Any]:
    """The tokens whose logits the most influential units raise and lower most, by what they write to the stream."""
    tape, count = sources.basis.tape, len(sources.units)
    units = graph.influence[:count].topk(min(count, _DESCRIBED_UNITS)).indices
    unembedding = Linear(tape.unembedding.ending.unembedding.weight.detach(), reused=True)
    ids = torch.full((2, len(graph), min(_WORDS, unembedding.weight.shape[1])), -1, device="cpu")
    for some in units.split(256):
        logits = product(tape.through_final(sources.total(some)), unembedding)
        for table, largest in zip(ids, (True, False), strict=True):
            table[some] = logits.topk(ids.shape[2], largest=largest).indices.cpu()
    words = ids[ids >= 0].unique()
    promoted, suppressed = torch.searchsorted(words, ids).where(ids >= 0, -1)
    return {
        "promoted": promoted,
        "suppressed": suppressed,
        "words": tuple(token_labels(model.tokenizer, words.tolist())),
    }


def _carriers(run: Run, graph: AttributionGraph, sources: Sources, nodes: Int[Tensor, " node"]) -> dict[str, Any]:
    """The main heads of the most influential edges that lead to another position."""
    (crossing,) = (graph.position[graph.source_node] != graph.position[graph.target_node]).nonzero(as_tuple=True)
    if not (len(crossing) and sources.frozen.attentions):
        return {}
    edges = crossing[graph.flow.through_edges[crossing].topk(min(len(crossing), _DESCRIBED_EDGES)).indices]
    source, target = nodes[graph.source_node[edges]], graph.target_node[edges]
    target = target.where(target < len(nodes), target - len(nodes) + len(sources.units))
    rows, found = target.unique(), []
    batches = sources.basis.tape.engine.budget.each(
        sources.batches(rows), lambda some: [parts_by_head(sources, source, target, some)]
    )
    with run.progress("heads of edges", len(edges)) as bar:
        for batch in batches:
            found.append(batch)
            bar.update(len(batch[0]))
    done, parts = map(torch.cat, zip(*found, strict=True))
    edges, order = edges[done].sort()
    heads, parts = parts.shape[2], parts[order].flatten(1)
    strongest = parts.abs().topk(min(_HEADS, parts.shape[1])).indices
    weights = parts.gather(1, strongest)
    kept = weights != 0
    return {
        "carried": edges[:, None].expand_as(kept)[kept],
        "carrier_layer": strongest[kept] // heads,
        "carrier_head": strongest[kept] % heads,
        "carrier_weight": weights[kept],
    }
