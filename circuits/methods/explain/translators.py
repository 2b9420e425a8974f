"""Fit a lens: for each layer, a map that takes its residual stream to where the unembedding can read it.

    logits(layer) = unembed(norm(M stream + b))

The logit lens has M = I and b = 0, and so misreads layers whose stream has another basis than the last one.

- The tuned lens (Belrose et al. 2023, arXiv 2303.08112) learns M and b to minimise the KL divergence from the model's
  own prediction. A step costs two unembeddings for each layer and token. We start it from a regression of the last
  stream on this one, which needs no unembedding and saves most of the steps.
- The Jacobian lens (Gurnee et al. 2026, "Verbalizable Representations Form a Global Workspace in Language Models") has
  b = 0, and M is the mean derivative of the last stream in this one, summed over this token and all later ones. It
  shows what a stream disposes the model to say, now or later. A text costs `d_model` backward passes.
"""

from collections.abc import Iterable, Iterator, Sequence
from numbers import Integral, Real
from typing import Any, Unpack

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor, nn

from circuits import processes
from circuits.results import Translators, statistics
from circuits.results.tables import with_ends
from circuits.runs import Options, Run, digest, fingerprints, takes_options
from circuits.runs.activations import framing_ids, record
from circuits.runs.texts import batch_tokens
from circuits.runs.training import Epochs, Trainer, Values, checked, train
from circuits.tasks.texts import checked_window, tokenized, windows
from interventions.core.errors import check_choice, check_count
from interventions.core.gates import CachedBatch, Readout
from interventions.core.rows import Rows, Tokens
from interventions.core.sites import Kind
from interventions.engines.base import Engine
from interventions.engines.choice import choose
from interventions.model import Model, is_processed, shape_of
from interventions.model.anatomy.outline import bos_id
from interventions.model.stream import Unembedding, unembedding_of
from interventions.tensors.devices import upload
from interventions.tensors.layers import widen
from interventions.tensors.memory import batched

Maps = tuple[Float[Tensor, "layer d_model d_model"], Float[Tensor, "layer d_model"]]
Streams = Float[Tensor, "layer token d_model"]  # the last is the one that leaves the last block

_TOKENS = 256  # that are unembedded at once, which is also a step of the tuned lens
_PASSAGES = 8  # from which a step's tokens are drawn
_REGRESSED, _RIDGE = 256, 0.5  # the passages from which the tuned lens starts, and how many tokens its prior is worth
_HELD_OUT, _MOST_HELD_OUT = 0.1, 32  # the share of the texts, and the most passages of theirs that are scored


@takes_options(without=["positions", "metric", "source", "direction", "reference", "batch_size"])
def fit_lens(
    model: Model,
    texts: Iterable[str],
    kind: str = "tuned",
    *,
    steps: int = 100,
    lr: float = 0.1,
    skip: int = 16,
    max_length: int | None = None,
    **options: Unpack[Options],
) -> Translators:
    """Fit a `"tuned"` or a `"jacobian"` lens, for `logit_lens(..., lens=)`. Its table has the held-out KL by layer.

    A tenth of the texts is held out. The tuned lens wants some 50,000 tokens of ordinary text, and the Jacobian lens
    some dozens of passages.

    Args:
        steps: Those of the tuned lens, each on 256 tokens.
        lr: Its peak learning rate under Adam, in units of 1 / `d_model`.
        skip: The Jacobian lens leaves out so many tokens at the start of a passage, where attention has its sinks.
        max_length: Longer texts are read in passages of so many tokens. By default it is 128.
    """
    check_choice("kind", kind, ("tuned", "jacobian"))
    check_count("steps", steps)
    if not (isinstance(lr, Real) and 0 < lr < np.inf):
        raise ValueError(f"lr must be a number above 0, not {lr!r}.")
    if not isinstance(skip, Integral) or skip < 0:
        raise ValueError(f"skip must be a whole number of at least 0, not {skip!r}.")
    run, shape = Run("fit_lens", model, options), shape_of(model)
    window = checked_window(model, min(128, shape.n_ctx) if max_length is None else max_length, "max_length")
    passages, held_out = _passages(model, texts, window, run.seed)
    if kind == "jacobian" and not (passages := [tokens for tokens in passages if len(tokens) > skip + 1]):
        raise ValueError(f"No text has more than {skip + 1} tokens, and the first {skip} are left out. Lower skip=.")

    engine, unembedding = choose(model, options["engine"], passages, options["precision"]), unembedding_of(model)
    settings: Any = {"steps": int(steps), "lr": float(lr)} if kind == "tuned" else {"skip": int(skip)}
    key = {"method": "fit_lens", "texts": digest(passages, held_out), "seed": run.seed}
    run.resume(key, fingerprint=lambda: fingerprints.of_texts(model, passages, True), kind=kind, **settings)
    maps = _tuned(run, engine, unembedding, passages) if kind == "tuned" else _jacobian(run, engine, passages)

    frame = _tested(run, engine, unembedding, held_out, maps)
    data = {"task": "texts", "task_hash": key["texts"], "pairs": len(held_out), "engine": engine.name}
    about = run.provenance(data, folded=is_processed(model), layers=shape.n_layers, fitted_on=sum(map(len, passages)))
    weights, biases = (each.cpu().float() for each in maps)
    fields = {"columns": Translators.columns_of(frame), **_said(frame, about), **about}
    return Translators(names=tuple(frame["name"]), weights=weights, biases=biases, **fields)


def _passages(model: Model, texts: Iterable[str], window: int, seed: int) -> tuple[list[Tokens], list[Tokens]]:
    """The passages to fit on, and those of other texts to test on."""
    has_bos = bos_id(model.tokenizer) is not None
    whole = sorted(set(tokenized(model, texts, has_bos)))
    if len(whole) < 2:
        raise ValueError(
            "One text is held out to test the lens, so it takes at least two. Give the paragraphs as a list."
        )
    rng = np.random.default_rng(seed)
    cut = [[each.tokens for each in windows(whole[i], has_bos, window, window)] for i in rng.permutation(len(whole))]
    count = min(_MOST_HELD_OUT, max(1, round(_HELD_OUT * len(cut))))
    held_out, passages = ([tokens for text in part for tokens in text] for part in (cut[:count], cut[count:]))
    return passages, [held_out[index] for index in rng.permutation(len(held_out))[:_MOST_HELD_OUT]]


def _streams(engine: Engine, passages: Sequence[Tokens]) -> Streams:
    """Each layer's stream at every token but the BOS."""
    points, framing = engine.shape.points(Kind.RESIDUAL), framing_ids(engine.model)

    def work(some: Sequence[Tokens]) -> Iterator[Streams]:
        _, cache = record(engine, some, points)
        kept = [(row, pos) for row, each in enumerate(some) for pos in range(each[0] in framing, len(each))]
        entries = cache.index[tuple(upload(kept, engine.device).T)]
        yield torch.stack([widen(cache.values[point][entries, 0]) for point in points])

    return torch.cat(list(engine.budget.each([passages], work)), 1)


def _divergence(
    unembedding: Unembedding, stream: Tensor, target: Float[Tensor, "token vocab"]
) -> Float[Tensor, " token"]:
    """KL(model, lens), given the model's log-probabilities."""
    return torch.linalg.vecdot(target.exp(), target - unembedding.logits(stream).log_softmax(-1))


def _regressed(engine: Engine, passages: Sequence[Tokens]) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """For each layer, the mean and the typical size of its stream, and a W and a b to start from.

    Those are the ridge regression of the change to the last stream, which is scaled to each token's own length.
    """
    sample = _streams(engine, passages[:_PASSAGES])[:-1]
    means = sample.mean(1)
    sizes = (sample - means[:, None]).norm(dim=2).median(1).values[:, None].clamp(min=1e-12)
    squares = products = torch.zeros((), dtype=torch.float64, device="cpu")
    for some in batched(passages[:_REGRESSED], _PASSAGES):
        every = _streams(engine, some)
        streams, last = every[:-1], every[-1] / every[-1].norm(dim=1, keepdim=True)
        inputs = torch.cat([streams - means[:, None], sizes[..., None].expand(-1, len(last), 1)], 2)
        lengths = inputs.norm(dim=2, keepdim=True)  # so that a few huge tokens count no more than the others
        inputs, changes = inputs / lengths, (last * streams.norm(dim=2, keepdim=True) - streams) / lengths
        squares, products = (
            squares + (inputs.mT @ inputs).cpu().double(),
            products + (inputs.mT @ changes).cpu().double(),
        )
    ridge = _RIDGE * torch.eye(squares.shape[-1], dtype=squares.dtype, device="cpu")
    found = torch.linalg.solve(squares + ridge, products).to(means.dtype).to(means.device)
    return means, sizes, found[:, :-1].mT.contiguous(), found[:, -1].contiguous()


def _tuned(run: Run, engine: Engine, unembedding: Unembedding, passages: Sequence[Tokens]) -> Maps:
    """Each layer learns `stream + W (stream - mean) + size * b`. With that mean and size, one rate suits them all."""
    steps, d_model = run.settings["steps"], engine.shape.d_model
    means, sizes, *start = _regressed(engine, passages)
    weights, biases = map(nn.Parameter, start)
    optimiser = torch.optim.Adam([weights, biases])

    def backward(step: int, some: list[Tokens], rng: np.random.Generator) -> Values:
        streams = _streams(engine, some)
        streams = streams[:, upload(rng.permutation(streams.shape[1])[:_TOKENS], engine.device)]
        with torch.no_grad():
            target = unembedding.logits(streams[-1]).softmax(-1)
        read = streams[:-1] + (streams[:-1] - means[:, None]) @ weights.mT + (sizes * biases)[:, None]
        slopes, losses = [], []
        for stream in read.detach():  # a layer at a time, so that only its own logits are held
            logits = unembedding.logits(stream.requires_grad_())
            log_probs = logits.detach().log_softmax(-1)
            losses.append(log_probs.flatten() @ target.flatten() / -len(stream))  # the KL, but for a constant
            slopes += torch.autograd.grad(logits, stream, log_probs.exp_().sub_(target))
        weights.grad, biases.grad = torch.autograd.grad(read, [weights, biases], torch.stack(slopes) / read.shape[1])
        return {"losses": checked(torch.stack(losses).mean(), biases.grad)}

    def update(step: int) -> None:
        warm = min(1, (step + 1) / (0.05 * steps))
        optimiser.param_groups[0]["lr"] = run.settings["lr"] / d_model * warm * (1 - step / steps)
        optimiser.step()

    trainer = Trainer({"weights": weights, "biases": biases}, optimiser, backward, update)
    with run.checkpoint.saving():
        batches = Epochs(passages, _PASSAGES, steps, [run.seed])
        train(trainer, batches, run.checkpoint, run.label("Tuning the lens"), [run.seed], None, keep_state=True)
    learned = weights.detach()
    identity = torch.eye(d_model, dtype=learned.dtype, device=learned.device)
    return identity + learned, sizes * biases.detach() - (learned @ means[..., None])[..., 0]


def _jacobian(run: Run, engine: Engine, passages: Sequence[Tokens]) -> Maps:
    """Each copy of a passage gives one row of every layer's matrix in one backward pass."""
    shape, skip = engine.shape, run.settings["skip"]
    *points, final = shape.points(Kind.RESIDUAL)

    def of_passage(tokens: Tokens) -> Float[Tensor, "layer d_model d_model"]:
        copies = min(shape.d_model, engine.budget.scaled(max(1, batch_tokens(engine.device, False) // len(tokens))))
        rows = Rows.of([tokens[:1]] * copies, engine.device, [tokens[1:]] * copies)  # so that every token is read
        ids = rows.tokens.new_zeros(rows.tokens.numel(), 1)
        base, _ = engine.record(rows, (), ids)
        batch = CachedBatch(rows, base, base, np.zeros_like(rows.last), rows.filled)
        taps = engine.linearise(batch, None, Readout(ids, lambda logits: logits), [*points, final]).taps
        found = []
        for first in range(0, shape.d_model, copies):
            outputs = torch.arange(first, first + copies, device=taps[final].device).clamp(max=shape.d_model - 1)
            chosen = taps[final].new_zeros(copies, len(tokens), shape.d_model)
            chosen[:, skip:-1] = nn.functional.one_hot(outputs, shape.d_model)[:, None].to(chosen)
            inputs = [taps[point] for point in points]
            slopes = torch.autograd.grad(taps[final], inputs, chosen.view_as(taps[final]), retain_graph=True)
            found.append(torch.stack([widen(each).reshape(chosen.shape)[:, skip:-1].mean(1).cpu() for each in slopes]))
            run.bar.update(len(tokens) * min(copies, shape.d_model - first))
        return torch.cat(found, 1)[:, : shape.d_model]

    def work(some: Sequence[int]) -> Iterator[tuple[int, Tensor]]:
        return ((index, of_passage(passages[index])) for index in some)

    blank = torch.zeros(len(points), shape.d_model, shape.d_model, dtype=torch.float64, device="cpu")
    state = run.restored(total=blank, done=[])
    own = processes.share(sorted({*range(len(passages))} - {*state["done"]}))
    bar = run.progress("Taking Jacobians", shape.d_model * sum(len(passages[index]) for index in own))
    for index, matrices in run.parts(batched(own, 1), work, state, engine.budget, bar):
        state["total"] += matrices
        state["done"].append(index)
    if not state["total"].isfinite().all():
        raise FloatingPointError("The Jacobians are not finite. Load the model in float32, and check any hooks.")
    weights = (state["total"] / len(passages)).to(torch.promote_types(engine.dtype, torch.float32)).to(engine.device)
    return weights, torch.zeros_like(weights[:, 0])


@torch.no_grad()
def _tested(run: Run, engine: Engine, unembedding: Unembedding, passages: Sequence[Tokens], maps: Maps) -> pd.DataFrame:
    """For each layer, the KL of this lens and of the logit lens, as a mean over passages of the mean over tokens."""
    weights, biases = maps

    def measure(some: Sequence[int]) -> Float[Tensor, "1 lens*layer"]:
        found = []
        for streams in _streams(engine, [passages[some[0]]]).split(_TOKENS, 1):
            target = unembedding.logits(streams[-1]).log_softmax(-1)
            read = torch.cat([streams[:-1] @ weights.mT + biases[:, None], streams[:-1]])
            found.append(torch.stack([_divergence(unembedding, stream, target) for stream in read]))
        return torch.cat(found, 1).mean(1)[None]

    size = len(passages), 2 * len(weights)
    values = run.table("Testing the lens", size, lambda left: batched(left, 1), measure, engine.budget).double()
    estimates = torch.cat([values.mean(0)[None], statistics.bootstrap(values, run.seed)]).T.unflatten(0, (2, -1))
    return pd.DataFrame(
        {"name": f"r{layer}", **with_ends("kl", ours), **with_ends("logit_lens", plain)}
        for layer, (ours, plain) in enumerate(zip(*estimates, strict=True))
    )


def _said(frame: pd.DataFrame, about: dict[str, Any]) -> dict[str, Any]:
    """The words and the figure of the result."""
    kind, better = about["settings"]["kind"], int((frame["kl"] < frame["logit_lens"]).sum())
    name = "Jacobian" if kind == "jacobian" else kind
    notes = [
        f"The texts to fit on had {about['settings']['fitted_on']:,} tokens. Intervals are over the held-out passages."
    ]
    notes += ["A Jacobian lens is not fitted to predict the next token, so its KL need not be low."] * (kind != "tuned")
    said = {
        "title": f"A {name} lens of {about['model']} ({about['pairs']:,} held-out passages)",
        "finding": f"It is closer to the model's prediction than the logit lens at {better} of {len(frame)} layers.",
        "notes": notes,
        "columns": {
            "name": "r4 is the residual stream that enters layer 4.",
            "kl": "The KL divergence of this lens from the model's prediction, in nats for each token.",
            "logit_lens": "The same for the logit lens.",
        },
        "hidden": ["logit_lens_low", "logit_lens_high"],
    }
    drawn = {"x": "name", "y": ["kl", "logit_lens"], "axes": ["stream", "KL from the model's prediction, in nats"]}
    drawn |= {"legend": [f"{name} lens", "logit lens"]}
    return {"words": said, "drawn": drawn | {"caption": "Lower is closer. The bars are 95% intervals."}}
