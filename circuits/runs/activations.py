"""The activations of whole texts, a batch at a time."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice

import torch
from jaxtyping import Float, Int
from torch import Tensor

from circuits.runs.texts import batch_tokens, encoded_texts
from circuits.tasks import Corpus, Labelled, Task
from circuits.tasks.texts import Text, checked_texts, is_a_list
from circuits.tasks.tokenizing import Tokenizer
from interventions.core.errors import check_choice, check_count
from interventions.core.gates import Activations
from interventions.core.rows import Rows, Tokens
from interventions.core.sites import Kind, Point, Shape, Sites, listed, read_place, read_site, site
from interventions.engines.base import Engine
from interventions.engines.choice import ENGINES, choose
from interventions.hooks.steering import vector_sites
from interventions.model import Model, shape_of
from interventions.model.anatomy.outline import bos_id
from interventions.tensors.devices import own_turn, upload
from interventions.tensors.memory import batched

Places = dict[str, tuple[Point, int | slice]]  # for each name, its point and its units there

_TEXTS = 256  # that are taken from the corpus at once


@dataclass(frozen=True)
class Recorded:
    """Some tokens of a corpus, in its order. `recorded["r6"]` is their activations there, as `[token, width]`.

    Attributes:
        tokens: Their ids.
        text: The number of the text that each is from.
        position: Its place among that text's tokens, where the BOS is 0 if there is one.
    """

    values: Mapping[str, Float[Tensor, "token width"]]
    tokens: Int[Tensor, " token"]
    text: Int[Tensor, " token"]
    position: Int[Tensor, " token"]

    def __getitem__(self, name: str) -> Float[Tensor, "token width"]:
        spelled = str(read_site(name) or name)
        check_choice("site", spelled, self.values)
        return self.values[spelled]

    def __len__(self) -> int:
        return len(self.tokens)


def activations(
    model: Model,
    texts: Iterable[Text] | Task | Labelled | Corpus | str,
    sites: Sites,
    *,
    max_length: int | None = None,
    batch_size: int | None = None,
    engine: str = "auto",
) -> Iterator[Recorded]:
    """Go through a corpus, and yield its activations at some sites, without padding, BOS, `[CLS]` or `[SEP]`.

    Only one batch is in memory, so `texts` may be a generator, or a column of a streamed data set. Hooks that the model
    carries take effect. The values are on the model's device, and in float32 if the model is in half precision.

    Args:
        texts: Or a task, whose clean prompts are used. That is how to give chats and token ids.
        sites: Any that hold a vector for each token, and also `"z6"` for all the heads of layer 6 side by side.
        max_length: A causal model reads a longer text in stretches of so many tokens, each after a BOS. An encoder
            cuts it, with a warning. By default it is the model's context, up to 1,024.
        batch_size: The stretches in a batch. By default a batch has about 1,000 tokens on a CPU, and 8,000 on a GPU.
    """
    shape = shape_of(model)
    places, limit = places_of(shape, sites), min(shape.n_ctx, 1024) if max_length is None else max_length
    check_count("max_length", limit, shape.n_ctx)
    if limit < 2:
        raise ValueError("max_length must be at least 2, to leave room for a token after the BOS.")
    check_choice("engine", engine, ENGINES)
    if batch_size is not None:
        check_count("batch_size", batch_size)
    if isinstance(texts, Labelled | Corpus):
        texts = texts.texts
    elif not isinstance(texts, Task) and (isinstance(texts, str | Sequence) or not is_a_list(texts)):
        texts = checked_texts(texts)  # those that are all there are checked at once
    most = batch_tokens(next(model.parameters()).device, backward=False)
    stretches = _stretches(model, texts, int(limit))
    if batch_size is None:
        batches = batched(stretches, length=lambda stretch: len(stretch.tokens), max_tokens=most)
    else:
        batches = batched(stretches, batch_size)
    return (_recorded(model, engine, batch, places) for batch in batches)


@dataclass(frozen=True)
class _Stretch:
    """Some tokens of a text. The token at index i stands at `i + offset` in the whole text."""

    text: int
    tokens: Tokens
    offset: int = 0


def _stretches(model: Model, texts: Iterable[Text] | Task, limit: int) -> Iterator[_Stretch]:
    shape, number = shape_of(model), 0
    for some in _pieces(texts):
        if not shape.causal:
            whole = encoded_texts(model, some, limit, True, True)[0]
        elif isinstance(some, Task):
            whole = encoded_texts(model, some, None, True, True)[0]
        else:
            joined = [text if isinstance(text, str) else " ".join(text) for text in some]
            whole = [tokens for tokens, _ in Tokenizer(model).prompts(joined, True, False)]
        for tokens in whole:
            start = tokens[:1] if shape.causal and tokens[0] == bos_id(model.tokenizer) else ()
            for first in range(len(start), len(tokens), limit - len(start)):
                yield _Stretch(number, start + tokens[first : first + limit - len(start)], first - len(start))
            number += 1


def _pieces(texts: Iterable[Text] | Task) -> Iterator[Sequence[Text] | Task]:
    if isinstance(texts, Task):
        yield texts
        return
    remaining, first = iter(texts), 0
    while some := list(islice(remaining, _TEXTS)):
        yield checked_texts(some, first)
        first += len(some)


@own_turn()
@torch.inference_mode(False)
def _recorded(model: Model, engine: str, stretches: Sequence[_Stretch], places: Places) -> Recorded:
    sequences, framing = [stretch.tokens for stretch in stretches], framing_ids(model)
    kept = [
        (row, pos, token, stretch.text, pos + stretch.offset)
        for row, stretch in enumerate(stretches)
        for pos, token in enumerate(stretch.tokens)
        if token not in framing
    ]
    chosen = choose(model, engine, sequences, "full")
    _, cache = record(chosen, sequences, {point for point, _ in places.values()})
    row, pos, *known = upload(kept, chosen.device, torch.long).view(-1, 5).T
    at_points = {point: cache.values[point][cache.index[row, pos]] for point, _ in places.values()}
    return Recorded({name: at_points[point][:, units].flatten(1) for name, (point, units) in places.items()}, *known)


def places_of(shape: Shape, sites: object) -> Places:
    """Where some sites are. A name such as `z6` stands for all the heads of a layer."""
    found: Places = {}
    for name in listed(sites) or [[]]:
        point = read_place(name) if isinstance(name, str) else None
        if point is not None and point.kind is Kind.HEAD:
            site((point.layer, 0), shape)  # refuses a layer that has no heads
            found[str(name)] = point, slice(None)
        else:
            found |= {str(each): (each.point, each.unit) for each in vector_sites(name, shape)}
    return found


def framing_ids(model: Model) -> set[int]:
    """The tokens that a tokenizer puts around a text."""
    if shape_of(model).causal:
        return {bos_id(model.tokenizer)} - {None}  # type: ignore[return-value]
    return {model.tokenizer.cls_token_id, model.tokenizer.sep_token_id}


@torch.no_grad()
def record(engine: Engine, sequences: Sequence[Tokens], points: Collection[Point]) -> tuple[Rows, Activations]:
    """The plain run of some texts. Next to nothing is unembedded."""
    rows = Rows.of(sequences, engine.device, read=() if engine.shape.causal else [0] * len(sequences))
    return rows, engine.record(rows, points, torch.zeros_like(rows.tokens[:, :1]))[0]
