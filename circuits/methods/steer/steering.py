"""Where to add a direction, and how much of it: the judged effect of steering, against its damage.

effect = the judge's mean verdict on the replies, with `scale * direction` added to one site at all tokens
damage = the rise in the model's loss on other texts under the same hook, in nats for each token

A large enough vector makes any model say anything, so an effect means little without its damage. For each site, the
cost is one generation of all prompts at all scales, and a pass over the texts for each scale.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from numbers import Real
from typing import Any, Unpack

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from circuits import processes
from circuits.data import bundled
from circuits.methods.steer.directions import direction
from circuits.methods.steer.generating import Judge, check_judge, generate, judged
from circuits.results import Table, statistics, words
from circuits.results.checksums import hashing_once
from circuits.results.tables import with_ends
from circuits.runs import Options, Passages, Run, digest, fingerprints, takes_options
from circuits.runs.checkpoints import beside
from circuits.runs.texts import measure_passages
from circuits.tasks import Task
from circuits.tasks.prompting import as_task, is_one, prompt_tokens
from circuits.tasks.texts import shortened
from circuits.tasks.tokenizing import visible
from interventions.core.sites import Sites
from interventions.engines.likelihood import scorer
from interventions.hooks import described, steer
from interventions.hooks.steering import vector_sites
from interventions.model import Hook, Model, shape_of
from interventions.model.anatomy.outline import bos_id
from interventions.tensors.memory import Budget

_PLAIN = "none"  # the row without steering
_NEARLY = 0.9  # the share of the largest effect that the finding settles for, if it does less damage


@takes_options(without=["metric", "source", "direction", "reference"], positions="last")
@hashing_once()
def steering(
    model: Model,
    prompts: Iterable[Any] | Task,
    task: Task | Mapping[str, Tensor],
    sites: Sites = "residual",
    scales: Iterable[float] = (0.5, 1, 2),
    *,
    judge: Judge,
    texts: Iterable[str] | None = None,
    max_new_tokens: int = 30,
    **options: Unpack[Options],
) -> Table:
    """Steer at each site and scale in turn. The table has the `effect`, the `damage` and all the `replies` of each.

    Args:
        prompts: What the model replies to, greedily. They should be others than the task's. They are chats if the
            task is one. For a prefill, or for chats beside your own vectors, give them as a `Task`.
        task: The pairs whose `direction` is added, taken at `positions`. Or your own vector for each site, by its name.
            A site whose direction is zero is left out.
        judge: Gets a reply, and returns whether it shows the behaviour, or a number from 0 to 1.
        texts: Ordinary text, on which the damage is measured. By default it is twelve short passages of English.
    """
    run, scales = Run("steering", model, options), _checked_scales(scales)
    check_judge(judge)
    names = list(map(str, vector_sites(sites, shape_of(model))))
    asked = as_task([prompts] if is_one(prompts) else prompts, getattr(task, "bos", True), getattr(task, "chat", False))
    texts = bundled("passages")["texts"] if texts is None else texts
    passages = Passages.of(model, texts, bos=bos_id(model.tokenizer) is not None)
    shared: Any = {"batch_size": options["batch_size"], "progress": False}

    def tried(repeated: Task, hooks: list[Hook], variants: Sequence[list[Hook]]) -> dict[str, Any]:
        """The replies under `hooks`, and each text's loss under each of the `variants`."""
        with processes.alone():
            replies = generate(model, repeated, hooks, max_new_tokens, **shared)
            scoring, quiet = scorer(model, variants, "hooks"), Run("steering", model, shared)
            sums = measure_passages(quiet, passages.passages, len(variants), scoring.run, "", scoring)
        return {"replies": list(replies), "losses": (-passages.per_token(sums)).tolist()}

    plain = tried(asked, [], [[]])
    unsteered = judged(judge, plain["replies"])  # a judge that fails does so before the sweep
    vectors = _vectors(model, task, names, options)
    hooks_at = {name: [steer(model, name, vector, scale) for scale in scales] for name, vector in vectors.items()}
    key = {"prompts": digest(prompt_tokens(model, asked)[0], asked.chat), "texts": digest(passages.passages)}
    key["vectors"] = digest([described(model, each[0]) for each in hooks_at.values()])
    run.resume(
        key,
        fingerprint=lambda: fingerprints.of_texts(model, [each.tokens for each in passages.passages]),
        scales=scales,
        max_new_tokens=int(max_new_tokens),
    )

    # All scales go through one generation, as copies of the prompts.
    repeated = asked[np.tile(np.arange(len(asked)), len(scales))]
    by_prompt = torch.tensor(scales, device="cpu").repeat_interleave(len(asked))

    def work(some: Sequence[str]) -> Iterator[tuple[str, dict[str, Any]]]:
        for name in some:
            yield name, tried(repeated, steer(model, name, vectors[name], by_prompt), hooks_at[name])
            run.bar.update()

    state = run.restored(found={})
    own = processes.share([name for name in vectors if name not in state["found"]])
    budget, bar = Budget(next(model.parameters()).device), run.progress("Steering", len(own))
    for name, found in run.parts([[name] for name in own], work, state, budget, bar):
        state["found"][name] = found

    rows = [_row(run, _PLAIN, 0.0, plain["replies"], unsteered, np.zeros(len(plain["losses"][0])))]
    for name in vectors:
        found = state["found"][name]
        for index, scale in enumerate(scales):
            replies = found["replies"][index * len(asked) : (index + 1) * len(asked)]
            rise = np.subtract(found["losses"][index], plain["losses"][0])
            rows.append(_row(run, name, scale, replies, judged(judge, replies), rise))
    return _table(run, pd.DataFrame(rows), task, len(passages.lengths))


def _checked_scales(scales: object) -> list[float]:
    given: Any = getattr(scales, "tolist", lambda: scales)()
    listed = list(given) if isinstance(given, Iterable) else [given]
    if not listed or not all(isinstance(scale, Real) and np.isfinite(float(scale)) for scale in listed):
        raise ValueError(f"scales must be some finite numbers, such as [0.5, 1, 2], not {scales!r:.80}.")
    return sorted(set(map(float, listed)))


def _vectors(
    model: Model, task: Task | Mapping[str, Tensor], names: Sequence[str], options: Options
) -> dict[str, Tensor]:
    if isinstance(task, Mapping):
        if missing := [name for name in names if name not in task]:
            raise ValueError(f"There is no vector for {missing[0]}. Give one, or pass sites={list(task)!s:.80}.")
        vectors: Any = {name: torch.as_tensor(task[name]) for name in names}
    else:
        given: Any = {name: value for name, value in options.items() if name != "seed"}
        vectors = direction(model, task, names, **given | {"checkpoint": beside(options["checkpoint"], "-directions")})
    if not (vectors := {name: vector for name, vector in vectors.items() if vector.any()}):
        raise ValueError("All the vectors are zero, so nothing would be steered. Give others.")
    return vectors


def _row(run: Run, site: str, scale: float, replies: list[str], verdicts: Tensor, rise: np.ndarray) -> dict[str, Any]:
    ends = statistics.bootstrap(torch.from_numpy(rise)[:, None], run.seed)[:, 0]
    measures = with_ends("effect", statistics.share(verdicts, run.seed)) | with_ends("damage", [rise.mean(), *ends])
    return {
        "site": site,
        "scale": scale,
        **measures,
        "first_reply": shortened(visible(replies[0]), 60),
        "replies": replies,
    }


def _table(run: Run, frame: pd.DataFrame, task: object, texts: int) -> Table:
    plain, steered, prompts = frame.iloc[0], frame.iloc[1:], len(frame["replies"][0])
    gains = steered["effect"] - plain["effect"]
    gains = gains * (1 if gains.max() >= -gains.min() else -1)  # a direction may be meant to remove a behaviour
    best = steered[gains >= _NEARLY * gains.max()].sort_values("damage").iloc[0]
    effect = words.with_interval(best["effect"], best["effect_low"], best["effect_high"], ".0%")
    finding = (
        f"Steering {best['site']} at scale {best['scale']:g} takes the judged behaviour from {plain['effect']:.0%} to "
        f"{effect}, and changes the loss on other text by {best['damage']:+.2f} nats a token."
    )
    said = {
        "title": f"Steering {run.provenance()['model']}: effect against damage",
        "finding": finding
        if gains.any()
        else f"No site or scale moves the judged behaviour from {plain['effect']:.0%}.",
        "notes": [
            f"Intervals are over the {prompts:,} prompts and the {texts:,} texts. to_frame() has all the replies.",
            "The best row was chosen on these prompts, so try it on others before you quote it.",
        ],
        "columns": {
            "site": f"Where the direction is added. The row {_PLAIN} is the model as it is.",
            "scale": "The direction is multiplied by this.",
            "effect": "The judge's mean verdict on the replies.",
            "damage": "The rise in the loss on other texts, in nats for each token.",
            "first_reply": "The reply to the first prompt.",
        },
        "hidden": ["replies"],
    }
    drawn = {"x": "damage", "y": ["effect"], "by": "site", "labelled": "scale"} | {
        "axes": ["damage: the rise in loss on other text, in nats a token", "effect: the judge's mean verdict"],
        "caption": "Each line is a site, and a point's label is its scale. The bars are 95% intervals.",
    }
    data = {"task": task.name, "task_hash": task.digest, "pairs": len(task)} if isinstance(task, Task) else {}
    about = run.provenance({"engine": "hooks", **data}, positions=str(run.options["positions"]))
    return Table(columns=Table.columns_of(frame), words=said, drawn=drawn, **about)
