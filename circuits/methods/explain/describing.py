"""One page on a head, an MLP or a neuron, with the measures by which Wang et al. 2022 (arXiv 2211.00593) named heads.

| Part      | Measure                                                                   | Passes |
|-----------|---------------------------------------------------------------------------|--------|
| effect    | `patch` of the site, and `path_patch` straight to the logits              | 4      |
| attention | Its attention from one token, summed over each slot                       | 1      |
| tokens    | What it adds to each logit, as in `logit_attribution`, less the mean      | 1      |
| edges     | Attribution of the edges into it and out of it, as in `neighbours.py`     | 4      |

Effects and edges have the sign of `circuits.patch`. A promoted token has a logit above 0. Each part has a class of its
own, which raises `UnsupportedModel` if the model cannot give it. The page then says why that part is missing.
"""

from collections.abc import Callable, Collection, Iterable, Sequence
from typing import TypeVar, Unpack

import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from circuits.methods.explain.attention import attention_from
from circuits.methods.explain.describing_features import describe_feature
from circuits.methods.explain.description_parts import (
    ByPair,
    Effect,
    Part,
    Rows,
    Tokens,
    averaged,
    extremes,
    fields_of,
    measure_parts,
    positions_of,
    queries,
    slot_names,
    with_intervals,
)
from circuits.methods.explain.neighbours import Neighbours, edge_scores, is_flat
from circuits.methods.score.paths import direct_path
from circuits.results.description import Description
from circuits.runs import Options, PairBatch, PairRun, start, takes_options
from circuits.runs.sizing import in_order
from circuits.tasks import Task
from circuits.tasks.encoding import Pair, rows_of
from interventions.core.errors import UnsupportedModel
from interventions.core.rows import padded
from interventions.core.sites import Kind, Point, Site, SiteLike, read_site, site as site_of
from interventions.model import Model, Runner, shape_of
from interventions.model.stream import writers_of
from interventions.spaces import Nodes
from interventions.spaces.features.selecting import is_feature
from interventions.tensors.devices import upload

T = TypeVar("T")


@takes_options(without=["direction"])
def describe(
    model: Model, task: Task, site: SiteLike, *, texts: Iterable[str] | None = None, **options: Unpack[Options]
) -> Description:
    """What one head, MLP or neuron does on a task: its effect, its attention, the tokens it writes, and its edges.

    The page of a feature has its effect, its strongest contexts, the tokens that it promotes, and its Neuronpedia link.

    Args:
        site: A name such as `"a9.h9"`, `"m3"` or `"m3.n120"`, or a feature such as `features[123]`.
        texts: Where to look for a feature's strongest contexts. By default they are the task's clean prompts.
        options: `positions` says where the site is patched. Its attention and its tokens are read at the last of those
            positions in the clean prompt, so by default where the model answers.
    """
    if is_feature(site):
        return describe_feature(model, task, site, texts, options)
    if texts is not None:
        raise ValueError("texts= is where a feature's contexts are found. Leave it out for a head, an MLP or a neuron.")
    subject = _subject(model, site)
    run = start("describe", model, task, options, at_once=True)
    page = SiteParts(run, subject, AttentionReader(run, [subject.point.layer]))
    edges = page.attempt("edges", lambda: _edges(run, subject))
    halfway = edges is not None and is_flat(run, edges)
    run.resume({"site": str(subject)}, gradients=edges is not None)

    measured = measure_parts(run, page.parts, f"{subject}: effect and attention")
    rows = extremes(run, [page.tokens], f"{subject}: tokens")[0] if page.tokens else []
    if edges is not None:
        means = with_intervals(edge_scores(run, edges, halfway, f"{subject}: edges"), run.seed)
        for name, some in ("inputs", slice(edges.incoming)), ("outputs", slice(edges.incoming, None)):
            rows.append(Rows(name, edges.names[some], means[some]))
    return page.description(run, measured, rows, halfway)


class AttentionReader:
    """Reads the attention of some layers in one pass, which all their heads then share."""

    def __init__(self, run: PairRun, layers: Iterable[int]) -> None:
        self.run, self.layers = run, sorted(set(layers))
        self._latest: tuple[object, dict[int, Tensor]] = None, {}

    def read(self, pairs: Sequence[Pair]) -> dict[int, Float[Tensor, "pair head key"]]:
        if self._latest[0] != (indices := [pair.index for pair in pairs]):
            prompts, at = [pair.clean for pair in pairs], queries(self.run, pairs).tolist()
            self._latest = indices, attention_from(Runner(self.run.model), self.layers, prompts, at)
        return self._latest[1]


class SiteParts:
    """The parts of a site's page that the model can give. `missing` has the reasons for the others."""

    def __init__(self, run: PairRun, site: Site, reader: AttentionReader) -> None:
        self.site, self.missing = site, dict[str, str]()
        spaces, points = {"total": Nodes(run.engine.shape, [site], ())}, {site.point}
        if (direct := self.attempt("direct", lambda: _direct(run, site))) is not None:
            spaces["direct"], points = direct
        is_head = site.point.kind is Kind.HEAD
        attention = self.attempt("attention", lambda: _Attention(run, site, reader)) if is_head else None
        self.tokens = self.attempt("tokens", lambda: _Written(run, site))
        self.parts: list[Part] = [part for part in (Effect(run, spaces, points), attention, self.tokens) if part]

    def attempt(self, part: str, make: Callable[[], T]) -> T | None:
        try:
            return make()
        except UnsupportedModel as error:
            self.missing[part] = str(error)
            return None

    def description(self, run: PairRun, measured: Sequence[ByPair], more: Sequence[Rows], halfway: bool) -> Description:
        """`measured` has each part's numbers, and `more` the rows that come after theirs."""
        shape = run.engine.shape
        settings = {
            "halfway": halfway,
            "shared_keys": self.site.point.kind is Kind.HEAD and shape.n_kv_heads < shape.n_heads,
            "soft_cap": self.tokens and self.tokens.unembedding.cap,
        }
        fields = fields_of(run, self.parts, measured, more) | run.provenance(**settings)
        return Description(site=str(self.site), missing=self.missing, **fields)


def _subject(model: Model, name: SiteLike) -> Site:
    shape, found = shape_of(model), read_site(name)
    if found is None or found.point.kind not in (Kind.HEAD, Kind.MLP, Kind.NEURON):
        raise ValueError(
            f"describe takes one head, MLP or neuron, such as 'a0.h1', 'm0' or 'm0.n5', not {name!r:.80}. For the best "
            "site of some scores, give scores.top(1)[0]. For the residual stream, use logit_lens."
        )
    return site_of(found, shape)


def _direct(run: PairRun, site: Site) -> tuple[Nodes, set[Point]]:
    if run.engine.shape.hybrid:
        raise UnsupportedModel(
            "This model has layers that mix tokens without attention, which cannot be frozen, so the direct effect is "
            "not measured. logit_attribution gives what the site adds to the logit difference."
        )
    return direct_path(run.engine.shape, site)


class _Attention:
    """A head's attention to each slot, and to the tokens in no slot. Also the token that it attends to most."""

    labels: Sequence[str] = ("attends",)
    points: Collection[Point] = ()

    def __init__(self, run: PairRun, head: Site, reader: AttentionReader) -> None:
        self.run, self.head, self.reader, self.slots = run, head, reader, slot_names(run)
        self.names = [*self.slots, "first token", "own token", "other tokens"]
        self.size = len(self.names) + 1
        reader.read(in_order(run.pairs)[:1])  # this raises if the model shows no patterns

    def measure(self, batch: PairBatch) -> ByPair:
        prompts, at = [pair.clean for pair in batch.pairs], queries(self.run, batch.pairs)
        attention = self.reader.read(batch.pairs)[self.head.point.layer][:, self.head.unit]
        groups = upload(self._groups(batch.pairs, at), attention.device)
        tokens = padded([prompt.tokens for prompt in prompts], attention.device)
        most = tokens.gather(1, attention.argmax(1, keepdim=True))
        return batch.checked(torch.cat([(attention * groups).sum(-1), most.T.to(attention)]))

    def _groups(self, pairs: Sequence[Pair], queries: Int[np.ndarray, " pair"]) -> Bool[np.ndarray, "group pair key"]:
        """The keys of each of `names`. A token that is in a slot is in none of the last three groups."""
        groups = np.zeros((len(self.names), len(pairs), max(len(pair.clean.tokens) for pair in pairs)), dtype=bool)
        for row, (pair, query) in enumerate(zip(pairs, queries, strict=True)):
            for group, name in enumerate(self.slots):
                groups[group, row, positions_of(pair, name)] = True
            for group, keys in enumerate([[0], [query], list(range(len(pair.clean.tokens)))], len(self.slots)):
                groups[group, row, keys] = ~groups[:, row, keys].any(0)
        return groups

    def rows(self, values: ByPair) -> list[Rows]:
        return [Rows("attention", self.names, averaged(values[:-1], self.run.seed))]


class _Written(Tokens):
    def __init__(self, run: PairRun, site: Site) -> None:
        writers, unembedding = writers_of(run.model, neurons=site.point.kind is Kind.NEURON)
        super().__init__(run, site.point, unembedding)
        self.writer, self.unit = writers[site.point], site.unit

    def written(self, values: Float[Tensor, "pair unit width"]) -> Float[Tensor, "pair d_model"]:
        return self.writer.share(values, self.unit)


def _edges(run: PairRun, site: Site) -> Neighbours:
    space = Neighbours(run, site)
    for prompt in {len(pair.clean.tokens): pair.clean for pair in run.pairs}.values():
        run.engine.check_edges(rows_of([prompt], run.engine.device), differentiated=True)  # under the user's hooks
    return space
