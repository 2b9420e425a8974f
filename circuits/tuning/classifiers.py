"""Fine-tune a BERT or RoBERTa as a sequence classifier, and keep it at several steps along the way."""

import re
import shutil
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from numbers import Real
from pathlib import Path
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from circuits import files, processes
from circuits.files import uninterrupted
from circuits.results import Finetuning
from circuits.results.checksums import weights_identity
from circuits.runs import Run
from circuits.runs.texts import step_parts
from circuits.tasks import Labelled
from circuits.tasks.labelled import outputs_for
from circuits.tasks.texts import framed, report_cuts
from circuits.tuning.exporting import model_files, replacing_model, save_model
from circuits.tuning.weights import Recipe, fit
from interventions.core.errors import check_count, unknown
from interventions.core.rows import Tokens
from interventions.model import context_of, encoder_inputs, load_trainable, without_path
from interventions.tensors.devices import own_turn
from interventions.tensors.memory import Budget


@own_turn()
@torch.inference_mode(False)
@processes.alone()
def finetune_classifier(
    model: files.PathLike,
    texts: Labelled,
    out: files.PathLike,
    *,
    labels: Sequence[str] | None = None,
    keep: int | Sequence[float] = 1,
    epochs: int = 3,
    lr: float = 2e-5,
    batch_size: int = 32,
    max_length: int = 128,
    device: str | None = None,
    seed: int = 0,
    overwrite: bool = False,
    progress: bool = True,
) -> Finetuning:
    """Train every weight, and write `keep` evenly spaced checkpoints to `out/step-N`, the last being the final model.

    `keep` may instead list the shares of training after which to write one, such as `[0.1, 0.5, 1]`. `circuits.load`
    and Hugging Face open each, and the result's `.folders` lists them. `labels` are the outputs, by default the
    texts' classes. A text labelled non-entailment raises the sum of neutral and contradiction. Repeating an
    interrupted call resumes it. `overwrite=True` replaces the models of an earlier run, once training has ended.
    """
    recipe, out = Recipe(lr, epochs, batch_size), Path(out).expanduser()
    outputs, steps = list(texts.classes if labels is None else labels), recipe.steps(len(texts))
    right = {label: outputs_for(label, outputs) for label in dict.fromkeys(texts.labels)}
    for label in right:
        if not 0 < len(right[label]) < len(outputs):
            raise unknown("label", label, outputs, ", of which there must be at least two")
    folders = {step: out / f"step-{step}" for step in _kept_steps(keep, steps)}
    state = files.check_writable(out / "checkpoint.safetensors", overwrite=True)
    if not (overwrite or state.exists()) and any(out.glob("step-*")):
        raise FileExistsError(f"{out} holds a trained classifier. Choose another folder, or pass overwrite=True.")
    earlier = {folder: model_files(folder) for folder in out.glob("step-*") if re.fullmatch(r"step-\d+", folder.name)}
    run = Run("finetune_classifier", str(model), {"checkpoint": state, "seed": seed, "progress": progress})
    module, tokenizer = load_trainable(model, device, outputs, seed)
    rows, long = framed(tokenizer, texts.texts, limit := min(max_length, context_of(module)))
    report_cuts(long, len(rows), limit)
    settings = {**asdict(recipe), "labels": outputs, "max_length": limit, "steps": list(folders), "only": ["all"]}
    about: dict[str, Any] = {"task": texts.name, "task_hash": texts.digest, "pairs": len(texts), "seed": int(seed)}
    run.resume(about | weights_identity(module), every=300, **settings)
    saved = run.checkpoint
    # An earlier run's models stay until this run is whole, so the new ones wait in a folder of their own.
    replaces = saved.state.get("replaces", bool(earlier) and not saved.state)
    written = out / "unfinished" if replaces else out
    budget = Budget(module.device)

    def loss(batch: list[int], _: object) -> Iterator[Float[Tensor, ""]]:
        waiting: dict[Tokens, list[list[int]]] = {}
        for index in batch:
            waiting.setdefault(rows[index], []).append(right[texts.labels[index]])
        for group in step_parts([rows[index] for index in batch], budget):
            logs = module(**encoder_inputs(module, tokenizer, group)).logits.log_softmax(-1)
            yield -torch.stack(
                [log[waiting[row].pop()].logsumexp(0) for log, row in zip(logs, group, strict=True)]
            ).sum() / len(batch)

    def stepped(done: int) -> None:
        if done in folders:
            written.mkdir(exist_ok=True)
            save_model(module, tokenizer, written / folders[done].name)

    with saved.saving():
        saved.update(begun=True, replaces=replaces)
    batches, bar = recipe.batches(range(len(rows)), [seed]), run.label("Fine-tuning")
    with saved.saving():
        losses = fit(module, loss, batches, recipe, seed=[seed], stepped=stepped, saved=saved, budget=budget, label=bar)
    with uninterrupted():
        if replaces:
            _replace(list(earlier), list(folders.values()), written)
        state.unlink()
    about = run.provenance({"metric": "loss", **about}, values=module.num_parameters(), out=without_path(out))
    curve = torch.tensor(losses, dtype=torch.float64, device="cpu")
    record = Finetuning(losses=curve, validation=curve[:0], **about)
    vars(record)["folders"] = list(folders.values())  # no field, so a saved record does not hold their paths
    return record


def _replace(earlier: list[Path], folders: list[Path], written: Path) -> None:
    """Move the new models into their folders, and then delete those of the earlier run's other steps."""
    for folder in folders:
        with replacing_model(folder) as partial:
            shutil.copytree(written / folder.name, partial, dirs_exist_ok=True)
    for folder in set(earlier) - set(folders):
        with replacing_model(folder):
            pass  # with nothing
        if not any(folder.iterdir()):
            folder.rmdir()
    for folder in folders:
        shutil.rmtree(written / folder.name)
    if not any(written.iterdir()):
        written.rmdir()


def _kept_steps(keep: int | Sequence[float], steps: int) -> list[int]:
    if not isinstance(keep, Sequence):
        check_count("keep", keep, steps)
        return [steps * (index + 1) // keep for index in range(keep)]
    if not all(isinstance(share, Real) and 0 < share <= 1 for share in keep):
        raise ValueError(f"keep is a count, or shares of the training above 0 and at most 1, not {keep!r}.")
    return sorted({steps, *(max(1, round(share * steps)) for share in keep)})
