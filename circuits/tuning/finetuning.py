"""Fine-tune chosen parts of a causal model on texts (Chintam et al. 2023, arXiv 2310.12611).

The loss is the mean negative log-probability of a batch's tokens, with dropout on. A step costs a forward pass, and a
backward pass down to the lowest trained layer. Texts are packed end to end, a few hundred tokens at a time on a
CPU, so next to nothing is spent on padding and memory does not grow with the batch.
"""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from numbers import Real
from typing import Any

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor, nn

from circuits import processes
from circuits.files import PathLike
from circuits.results import Finetuning
from circuits.runs import Run
from circuits.runs.texts import batch_tokens, step_parts
from circuits.runs.training import Validation, check_patience
from circuits.tasks.labelled import read_texts
from circuits.tasks.texts import (
    checked_texts,
    checked_window,
    digest,
    starts_with_bos,
    summed_loss,
    teacher_forced,
    tokenized,
    windows,
)
from circuits.tuning.parts import Trainable, checked_names, parts_of
from circuits.tuning.weights import Recipe, fit
from interventions.core.errors import check_choice
from interventions.engines.likelihood import Passage
from interventions.model import Model, model_of, module_of, name_of, shape_of
from interventions.model.anatomy.outline import scaled_by_length
from interventions.tensors.devices import full_precision, own_turn, upload
from interventions.tensors.layers import matches
from interventions.tensors.memory import Budget, batched, ran_out

Texts = Iterable[str] | os.PathLike[str]
Reader = Callable[[os.PathLike[str]], list[Any]]
Row = list[Passage]
_WIDTH = 512  # in wider rows, attention between different texts, which is masked out, would cost more than padding
_SHARE = 0.75  # of a padded batch's tokens, since attention across a whole row takes memory too


@own_turn()
@torch.inference_mode(False)
@processes.alone()
def finetune(
    model: Model,
    texts: Texts,
    only: Any = "all",
    *,
    parts: str = "qkv",
    whole_layers: bool = False,
    epochs: int = 3,
    lr: float = 1e-4,
    batch_size: int = 32,
    weight_decay: float = 1e-4,
    warmup: float = 0.0,
    validation: Texts | float | None = None,
    patience: int | None = None,
    bos: bool = True,
    max_length: int | None = None,
    columns: Mapping[str, str] | None = None,
    encoding: str | None = None,
    sheet: str | None = None,
    as_written: bool = False,
    checkpoint: PathLike | None = None,
    seed: int = 0,
    progress: bool = True,
) -> Model:
    """A new model in which `only` is trained and every other value is bit-identical. Its `.finetuning` has the curves.

    Args:
        texts: Texts, or the `Path` of a file with one on each line or row.
        only: Heads (`a9.h7`) or their `<q>`, `<k>` or `<v>`; MLPs (`m3`) or neurons; attention layers (`a9`); whole
            blocks (`layer9`); a `Circuit`, for its nodes; or `"heads"`, `"mlps"`, `"attention"`, `"layers"`,
            `"embeddings"`, `"unembedding"` or `"all"`. A tied embedding and unembedding are one weight.
        parts: The slices of a head, with their biases. `"qkvo"` adds its rows of the output projection. A key-value
            head that several heads share is trained if any of them is chosen, which changes them all. To avoid that,
            pass `"q"` or `"qo"`.
        whole_layers: Train those weights for every head in a chosen head's layer, and the biases of the chosen alone.
            That is what the paper's code does.
        lr: AdamW's rate, which falls linearly to 0 after the share `warmup` of the steps.
        validation: Texts, or the share of `texts` to hold out. The epoch with the lowest loss on them is returned.
        patience: Stop after this many epochs without a lower one.
        max_length: The most tokens at once, by default the context up to 2,048. A longer text is split, not cut.
        columns: Names the column of a file's texts, as in `{"text": "review"}`.
        encoding: A file's encoding, if it can't be detected.
        sheet: The sheet to read from a workbook.
        as_written: Accept a table whose cells look shifted.
        checkpoint: A `.safetensors` file. Progress is saved there, and the same call resumes from it.
    """
    run = Run("finetune", model, {"checkpoint": checkpoint, "seed": seed, "progress": progress})
    recipe = Recipe(lr, epochs, batch_size, weight_decay, warmup, eps=1e-8)
    names, window = checked_names(model, only, parts), checked_window(model, max_length, "max_length")
    check_patience(patience, validation)
    for field in columns or {}:
        check_choice("key of columns=", field, ["text"])
    column = (columns or {}).get("text")
    read = partial(read_texts, column=column, encoding=encoding, sheet=sheet, as_written=as_written)
    bos = starts_with_bos(model, bos)
    train, held_out = (
        [passage for row in tokenized(model, part, bos) for passage in windows(row, bos, window, window)]
        if part
        else []
        for part in _split(texts, validation, seed, read)
    )
    module = module_of(model)
    module.to(torch.promote_types(module.dtype, torch.float32))
    trainable = Trainable(_with_fused_gelu(module), parts_of(module, shape_of(model), names, parts, whole_layers))
    settings: dict[str, Any] = {"only": names, "parts": parts, "whole_layers": whole_layers}
    settings |= {"values": trainable.size, "bos": bos}
    settings |= {**{name: np.asarray(value).item() for name, value in vars(recipe).items()}, "max_length": window}
    settings |= {"validation": len(held_out), "patience": patience and int(patience)}
    about: dict[str, Any] = {"model": name_of(model), "task_hash": digest(train, held_out), "seed": int(seed)}
    every = max(15, trainable.size / 4e5)  # five minutes for the whole of GPT-2
    run.resume(about, every=every, **settings)

    budget = Budget(module.device)
    packer = Packer(module, window, budget)
    epoch = recipe.steps(len(train)) // recipe.epochs
    ends = range(epoch, recipe.steps(len(train)) + 1, epoch)
    checks = Validation(lambda: budget.retried(lambda: float(sum(_losses(packer, held_out)))), ends, patience)
    with run.checkpoint.saving():
        losses = fit(
            trainable,
            lambda batch, _: _losses(packer, batch),
            recipe.batches(train, [seed]),
            recipe,
            seed=[seed],
            validation=checks if held_out else None,
            saved=run.checkpoint,
            budget=budget,
            label=run.label("Fine-tuning"),
            keep_state=True,
        )
    curves = {"losses": losses, "validation": checks.losses}
    del checks  # it holds a copy of the best weights
    about |= {name: torch.tensor(values, dtype=torch.float64, device="cpu") for name, values in curves.items()}
    about = run.provenance({"task": "texts", "pairs": len(train), "metric": "loss", **about})
    tuned = model_of(trainable.merged(), model)
    tuned.finetuning = Finetuning(**about)
    return tuned


def _split(texts: Texts, validation: Texts | float | None, seed: int, read: Reader) -> tuple[list[Any], list[Any]]:
    train = _listed(texts, read)
    if not isinstance(validation, Real):
        return train, [] if validation is None else _listed(validation, read)  # type: ignore[arg-type]
    distinct = sorted(set(train))  # so that no text is on both sides
    count = round(float(validation) * len(distinct))
    if not 0 < count < len(distinct):
        raise ValueError(
            f"validation={validation!r} of {len(distinct):,} different texts leaves one side empty. Give a share "
            "between 0 and 1, or the texts themselves."
        )
    held_out = {distinct[index] for index in np.random.default_rng(seed).permutation(len(distinct))[:count]}
    return [text for text in train if text not in held_out], [text for text in train if text in held_out]


def _listed(texts: Texts, read: Reader) -> list[Any]:
    if isinstance(texts, os.PathLike):
        return read(texts)
    if isinstance(texts, str) and os.path.isfile(texts):
        raise TypeError(f"{texts!r} would be trained on as a text. To read that file, pass Path({texts!r}).")
    return checked_texts(texts)


def _losses(packer: "Packer", passages: Sequence[Passage]) -> Iterator[Float[Tensor, ""]]:
    """The mean loss of the passages' tokens, in parts that sum to it."""
    total = sum(passage.scored for passage in passages)
    for rows in packer.parts(passages):
        yield summed_loss(*packer.run(rows)) / total


def _with_fused_gelu(module: Any) -> Any:
    """Hugging Face spells GPT-2's GELU out in eight operations, most of which keep an activation for the gradient."""
    for parent in list(module.modules()):
        for name, child in list(parent.named_children()):
            if type(child).__name__ == "NewGELUActivation":
                setattr(parent, name, nn.GELU("tanh"))
    return module


class Packer:
    """Runs a Hugging Face causal model, whose context is at least `window`, on the passages of a training step.

    It puts several texts end to end in one row, and each text's positions start again at 0. From that, most models make
    a mask that keeps the texts apart. A probe finds out whether this one does. If not, as with recurrent layers, each
    text gets a row of its own.
    """

    def __init__(self, module: Any, window: int, budget: Budget) -> None:
        self.module, self.window, self.budget = module, window, budget
        self.packs = not scaled_by_length(module) and self._keeps_texts_apart()

    def parts(self, passages: Sequence[Passage]) -> Iterator[list[Row]]:
        """Batches of rows, each of which gets a backward pass. They halve whenever the budget does."""
        if not self.packs:
            return ([[passage] for passage in part] for part in step_parts(passages, self.budget))
        most = int(_SHARE * batch_tokens(self.budget.device, backward=True))
        tokens = self.budget.scaled(min(_length(passages), most))
        return batched(packed(passages, min(tokens, _WIDTH, self.window)), length=_length, max_tokens=tokens)

    def run(self, rows: Sequence[Row]) -> tuple[Float[Tensor, "row pos vocab"], Int[Tensor, "row pos"]]:
        """The logits, and the next tokens, which are -1 where nothing is scored."""
        if all(len(row) == 1 for row in rows):
            inputs, targets = teacher_forced([row[0] for row in rows], self.module.device)
            return self.module(inputs, attention_mask=torch.ones_like(inputs), use_cache=False).logits, targets
        inputs, positions, targets = upload(_laid_out(rows), self.module.device)
        return self.module(inputs, position_ids=positions, use_cache=False).logits, targets

    @torch.no_grad()
    @full_precision()
    def _keeps_texts_apart(self) -> bool:
        """Whether a text has the same logits after another as alone."""
        vocabulary = self.module.get_input_embeddings().weight.shape[0]
        tokens = [(7 + 101 * index) % vocabulary for index in range(10)]
        first, second = Passage(tuple(tokens[:6])), Passage(tuple(tokens[6:]))
        self.module.eval()
        try:
            alone, together = (self.run([row])[0][0, -second.scored :] for row in ([second], [first, second]))
        except (RuntimeError, TypeError, ValueError, IndexError) as error:  # it takes no positions, or not these
            if ran_out(error):
                raise
            return False
        return matches(together - together.mean(-1, keepdim=True), alone - alone.mean(-1, keepdim=True))


def packed(passages: Sequence[Passage], width: int) -> list[Row]:
    """From the longest down, each passage goes into the first row that has room. A longer one gets a row to itself."""
    rows: list[Row] = []
    room: list[int] = []
    for passage in sorted(passages, key=lambda passage: (-len(passage.tokens), passage)):
        length = _length([passage])
        index = next((index for index, free in enumerate(room) if length <= free), len(rows))
        if index == len(rows):
            rows.append([])
            room.append(width)
        rows[index].append(passage)
        room[index] -= length
    return sorted(rows, key=_length, reverse=True)


def _length(row: Sequence[Passage]) -> int:
    """A passage's last token is only predicted, and is no input."""
    return sum(len(passage.tokens) - 1 for passage in row)


def _laid_out(rows: Sequence[Row]) -> Int[np.ndarray, "3 row pos"]:
    """The inputs, their positions and their targets. Each entry of padding is a text of its own."""
    table = np.zeros((3, len(rows), max(map(_length, rows))), dtype=np.int64)
    table[2] = -1
    for index, row in enumerate(rows):
        start = 0
        for tokens, first in row:
            stop = start + len(tokens) - 1
            table[0, index, start:stop] = tokens[:-1]
            table[1, index, start:stop] = np.arange(stop - start)
            table[2, index, start + first - 1 : stop] = tokens[first:]
            start = stop
    return table
