"""Whether the model does the task: what it predicts after each clean and each corrupt prompt.

margin = value(answer) - value(wrong answer), which is the metric `logit_diff`
accuracy = the share of clean prompts whose margin is above 0

Both prompts of a pair are scored on the clean prompt's answer. So where the corruption works, the margin is positive
after the clean prompt and negative after the corrupt one. The cost is one forward pass over each prompt.

A behaviour such as "answers in French" has no one right answer. With a judge, the model writes a reply to each prompt,
and the accuracy is the judge's mean verdict on those.
"""

from functools import partial
from typing import Any, Unpack

import torch
from jaxtyping import Float
from torch import Tensor

from circuits.methods.steer.generating import Judge, check_judge, generate, judged
from circuits.results.behaviour import Behaviour
from circuits.runs import Chunk, Options, PairBatch, PairRun, start, takes_options
from circuits.runs.checkpoints import beside
from circuits.tasks import Task
from circuits.tasks.answers import Answers
from circuits.tasks.task import as_fields
from circuits.tasks.tokenizing import output_labels
from interventions.core.errors import check_count
from interventions.model import Model, shape_of
from interventions.model.anatomy.outline import output_count

_MEASURES = 3  # the log-probabilities of the answer and of the wrong answer, and the answer's rank


@takes_options(without=["positions", "metric", "source", "direction", "reference"])
def behaviour(
    model: Model,
    task: Task,
    *,
    top: int = 5,
    judge: Judge | None = None,
    max_new_tokens: int = 30,
    **options: Unpack[Options],
) -> Behaviour:
    """The answer's margin, probability and rank, and the likeliest next tokens, after both prompts of every pair.

    Run it before looking for a circuit, and go on with `.passing()`. The task needs only clean prompts, and answers
    or a judge.

    Args:
        top: How many of the likeliest next tokens to keep.
        judge: Gets a reply, which is decoded greedily, and returns whether it shows the behaviour, or a number from
            0 to 1. A pair passes from 0.5 on.
        max_new_tokens: The length of the replies that are judged.
    """
    check_count("top", top)
    has_answers = getattr(task, "answers", ()) is not None
    if judge is not None:
        check_judge(judge)
    elif not has_answers:
        raise ValueError("The task has no answers, so the model cannot be right or wrong. Give it some, or a judge=.")
    sides = 1 if getattr(task, "corrupt", None) is None else 2
    source = "corrupt" if sides == 2 else "zero"  # nothing is patched, but the source decides which prompts are run
    metric = "log_prob" if has_answers else "kl"
    run = start("behaviour", model, task, {**options, "metric": metric, "source": source}, warn=False)
    top = min(int(top), len(shape_of(model).labels) or output_count(model))
    run.resume(top=top)
    verdicts = {} if judge is None else _judged(run, judge, max_new_tokens)

    chunk = Chunk(range(sides * (_MEASURES + 2 * top)), partial(_measure, top))
    means = run.mean([chunk], label="Behaviour", keep_pairs=True)
    table = means.values.T.unflatten(1, (sides, -1))
    measures, top_ids, top_log_probs = table.split([_MEASURES, top, top], -1)
    right, wrong, ranks = measures.unbind(-1)
    if not has_answers:
        right = torch.full_like(right, torch.nan)
    if task.wrong_answers is None:
        wrong = torch.full_like(right, torch.nan)
    seen = top_ids.long().unique().tolist()
    about = run.provenance({"metric": "accuracy" if judge is None else "verdict", "source": "", "direction": ""})
    return Behaviour(
        margins=right - wrong,
        probabilities=right.exp(),
        wrong_probabilities=wrong.exp(),
        ranks=ranks.long(),
        top_ids=top_ids.long(),
        top_probabilities=top_log_probs.exp(),
        labels=dict(zip(map(str, seen), output_labels(model, seen), strict=True)),
        content=as_fields(task),
        **verdicts,
        **about,
    )


def _judged(run: PairRun, judge: Judge, max_new_tokens: int) -> dict[str, Any]:
    """The fields that hold the replies and the verdicts. A noised prompt cannot be continued, so it gets none."""
    task, replies, verdicts = run.task, [], []
    sides = {"clean": task} | ({"corrupt": task.swapped()} if task.corrupt and task.noise is None else {})
    shared: Any = {name: run.options[name] for name in ("batch_size", "progress")}
    for side, prompts in sides.items():
        checkpoint = beside(run.options["checkpoint"], f"-{side}-replies")
        replies.append(list(generate(run.model, prompts, None, max_new_tokens, checkpoint=checkpoint, **shared)))
        verdicts.append(judged(judge, replies[-1]))
    run.settings["max_new_tokens"] = int(max_new_tokens)
    return {"replies": tuple(replies), "verdicts": torch.stack(verdicts, 1)}


def _measure(top: int, batch: PairBatch) -> Float[Tensor, "measure pair"]:
    runs = [logits for logits in (batch.context.clean, batch.corrupt_logits) if logits is not None]
    found = torch.cat([_predictions(logits, batch.context.scoring, top) for logits in runs])
    return batch.finite(found.cpu().double())


def _predictions(logits: Float[Tensor, "read vocab"], answers: Answers, top: int) -> Float[Tensor, "measure pair"]:
    """The measures of one side's prompts, the ids of their top tokens, and those tokens' log-probabilities."""
    next_token = answers.next_token(logits)
    top_logits, top_ids = next_token.topk(top)
    top_log_probs = top_logits - next_token.logsumexp(-1, keepdim=True)
    measures = top_log_probs.new_zeros(_MEASURES, len(next_token))
    if answers.pairs[0].answers:
        values = answers.values(logits[None], normalise=True)[:, 0]  # without wrong answers this has only one row
        measures = torch.stack([values[0], values[-1], answers.ranks(logits).to(values)])
    return torch.cat([measures, top_ids.T.to(measures), top_log_probs.T])
