"""Continue prompts under hooks, to see what an intervention does to whole texts.

next token = argmax(logits / temperature + Gumbel noise)

That is a sample from the softmax (the Gumbel-max trick). At temperature 0 there is no noise, so decoding is greedy. The
noise of a prompt comes from the seed and its own tokens, so its text does not depend on the other prompts. Each repeat
of a prompt gets new noise. The cost is one pass over the prompts, and one pass over a single token for each new token.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from itertools import count, groupby
from numbers import Real
from typing import Any, Unpack

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from circuits import processes
from circuits.results.generation import Generation
from circuits.runs import Options, Run, fingerprints, takes_options
from circuits.runs.checkpoints import Fingerprint
from circuits.runs.run import checked_hooks
from circuits.tasks import Task
from circuits.tasks.conversations import template_settings
from circuits.tasks.prompting import as_task, check_bos, end_of_turn, is_one, new_text, prompt_tokens
from circuits.tasks.texts import digest
from circuits.tasks.tokenizing import token_labels
from interventions.core.errors import UnsupportedModel, check_choice, check_count
from interventions.core.rows import Tokens
from interventions.hooks import described
from interventions.hooks.passes import STAGES, confined
from interventions.model import Hook, Model, Runner, hooked_modules, name_of, shape_of, without_user_hooks
from interventions.model.anatomy.state import hook_functions
from interventions.model.running.decoding import Decoding, end_tokens, left_padded, mode_of
from interventions.model.running.forward_calls import Part
from interventions.tensors.devices import full_precision, upload
from interventions.tensors.layers import widen
from interventions.tensors.memory import Budget, batched

# A row holds -1 and NaN after its text has ended.
Written = tuple[Int[Tensor, "prompt step"], Float[Tensor, "prompt step"]]
Judge = Callable[[str], float]

_CPU_PROMPTS = 64  # a larger batch is no faster on a CPU
_CHECKED = 3  # the prompts, and the new tokens of each, by which a checkpoint knows its hooks again


@takes_options(without=["positions", "metric", "source", "direction", "reference", "engine"])
def generate(
    model: Model,
    prompts: str | Iterable[Any] | Task,
    hooks: Iterable[Hook] | None = None,
    max_new_tokens: int = 20,
    *,
    on: str = "both",
    chat: bool = False,
    prefill: str | Iterable[str] | None = None,
    bos: bool = True,
    stop: str | Iterable[str] = (),
    temperature: float = 0.0,
    top_k: int | None = None,
    top_p: float = 1.0,
    **options: Unpack[Options],
) -> Generation | str:
    """The new text for one prompt, or for a list of them a `Generation`, which is the list of their new texts.

    A text ends at the model's end-of-text token or its chat template's end of turn. Nothing else is taken from the
    model's `generation_config`, so there is no sampling or repetition penalty unless you ask for it.

    Args:
        prompts: Texts or token ids, which are read as a `Task` reads them. A task gives its clean prompts.
        hooks: `(name, function)` pairs. Hooks that the model carries take effect too.
        on: Which tokens `hooks` may change: `"prompt"`, `"generated"` or `"both"`. The first new token is chosen from
            the prompt's activations. A recorder sees all tokens either way.
        chat: Whether a prompt is the user's turn, or a list of messages, for the model's chat template.
        prefill: The start of the assistant's turn: one text, or one for each prompt. It counts as part of the prompt.
        bos: Whether a plain text starts with the beginning-of-sequence token. A chat template decides that itself.
        stop: Texts at which a new text is cut off, such as a line break.
        temperature: Above 0, tokens are sampled. `seed` and the prompt decide the sample. Each repeat of a prompt
            in the list gets a sample of its own.
        top_k, top_p: Sample only from so many of the likeliest tokens, or from those that make up this probability.
    """
    run, single = Run("generate", model, options, checked_hooks(hooks)), is_one(prompts)
    if not shape_of(model).causal:
        raise UnsupportedModel(f"{name_of(model)} is an encoder, so it writes no text. Use a causal model, like gpt2.")
    check_count("max_new_tokens", max_new_tokens)
    check_choice("on", on, STAGES)
    given, sampling = run.hooks, Sampling(temperature, top_k, top_p, run.seed)
    task = as_task([prompts] if single else prompts, bos, chat, prefill)
    check_bos(task, bos)
    if chat and not task.chat:
        raise ValueError("The task is no chat. Make it with chat=True, or leave chat= out here.")
    (tokens, shown), chat = prompt_tokens(model, task), task.chat
    _check_prompts(model, tokens, max_new_tokens)
    ending = Ending(model, end_tokens(model) | (end_of_turn(model) if chat else set()), _checked_stops(stop))

    carried = [function for module in hooked_modules(model) for function in hook_functions(module)]
    records = any(hasattr(function, "records") for function in [*carried, *(function for _, function in given)])
    if records and options["checkpoint"] is not None:
        raise ValueError("A checkpoint does not keep what hooks.record has recorded. Leave one of the two out.")
    writer = Writer(model, tokens, [confined(model, hook, on) for hook in given], int(max_new_tokens), sampling, ending)
    settings: dict[str, Any] = {"max_new_tokens": writer.steps, "on": on, "chat": bool(chat)}
    settings |= {"stop": ending.texts, **sampling.settings}
    key = {"seed": run.seed, "prompts": digest(tokens), "ends": sorted(ending.tokens)}
    if given and options["checkpoint"] is not None:  # the fingerprint runs them on only a few of the prompts
        key["hooks_hash"] = digest(described(model, given))
    with processes.alone() if records else nullcontext():  # so that each process's recorder has all the prompts
        run.resume(key, fingerprint=writer.fingerprint, **settings)
        new, log_probs = writer.write_all(run)

    written = [row[row >= 0].tolist() for row in new]
    texts = [ending.text(prompt, row) for prompt, row in zip(tokens, written, strict=True)]
    if single:
        return texts[0]
    steps, template = max(map(len, written)), template_settings(model.tokenizer) if chat else {}
    return Generation(
        prompts=tuple(shown),
        texts=tuple(texts),
        stopped=torch.tensor(list(map(ending.reached, tokens, written)), device="cpu"),
        tokens=new[:, :steps],
        log_probs=log_probs[:, :steps],
        words=tuple(token_labels(model.tokenizer, [token for row in written for token in row])),
        **run.provenance({"engine": "hooks"}, **template, key_value_cache=writer.mode.cached),
    )


def check_judge(judge: object) -> None:
    if not callable(judge):
        raise TypeError(f"judge must be a function of a reply, as in lambda text: 'Paris' in text, not {judge!r:.80}.")


def judged(judge: Judge, texts: Iterable[str]) -> Float[Tensor, " text"]:
    """The judge's verdict on each text."""
    verdicts: list[float] = []
    for text in texts:
        verdict = judge(text)
        if not isinstance(verdict, Real | np.bool_ | Tensor) or not 0 <= float(verdict) <= 1:
            raise ValueError(
                f"The judge gave {verdict!r:.80} for the reply {text!r:.80}. Return True or False, or a number from "
                "0 to 1."
            )
        verdicts.append(float(verdict))
    return torch.tensor(verdicts, dtype=torch.float64, device="cpu")


def _checked_stops(stop: object) -> list[str]:
    texts: list[Any] = list(stop) if isinstance(stop, Iterable) and not isinstance(stop, str) else [stop]
    if not all(isinstance(text, str) and text for text in texts):
        raise ValueError(f"stop must be a text or a list of texts, none of them empty, not {stop!r:.80}.")
    return texts


def _check_prompts(model: Model, prompts: Sequence[Tokens], steps: int) -> None:
    context, longest = shape_of(model).n_ctx, max(prompts, key=len)
    room = context - len(longest) + 1  # the last new token is never run
    if steps > room:
        raise ValueError(
            f"Prompt {prompts.index(longest)} has {len(longest)} tokens, so the model's context of {context} has room "
            f"for {room} new ones, not {steps}. Lower max_new_tokens, or shorten the prompt."
        )


@dataclass(frozen=True)
class Sampling:
    """How the next token is chosen. At temperature 0 it is the likeliest."""

    temperature: float
    top_k: int | None
    top_p: float
    seed: int

    def __post_init__(self) -> None:
        if not isinstance(self.temperature, Real) or not 0 <= self.temperature < math.inf:
            raise ValueError(f"temperature must be 0, for greedy decoding, or above 0, not {self.temperature!r}.")
        if self.top_k is not None:
            check_count("top_k", self.top_k)
        if not isinstance(self.top_p, Real) or not 0 < self.top_p <= 1:
            raise ValueError(f"top_p must be a probability above 0 and at most 1, not {self.top_p!r}.")
        if not self.temperature and (self.top_k is not None or self.top_p < 1):
            raise ValueError("top_k and top_p are for sampling, but decoding is greedy. Pass temperature=1.0 too.")

    @property
    def settings(self) -> dict[str, float | None]:
        top_k = None if self.top_k is None else int(self.top_k)
        return {"temperature": float(self.temperature), "top_k": top_k, "top_p": float(self.top_p)}

    def generator(self, prompt: Tokens, repeat: int) -> np.random.Generator:
        """The noise for a prompt that the list has already held `repeat` times."""
        return np.random.default_rng([self.seed, len(prompt), *prompt, *([repeat] if repeat else [])])

    def choose(
        self, logits: Float[Tensor, "batch vocab"], generators: Sequence[np.random.Generator]
    ) -> Int[Tensor, " batch"]:
        from transformers import TopKLogitsWarper, TopPLogitsWarper

        if not self.temperature:
            return logits.argmax(-1)
        scores = (logits - logits.amax(-1, keepdim=True)) / self.temperature
        if self.top_k is not None:
            scores = TopKLogitsWarper(int(self.top_k))(None, scores)
        if self.top_p < 1:
            scores = TopPLogitsWarper(self.top_p)(None, scores)
        # With noise for each token, rounding changes a sample only where the two best tokens all but tie.
        gumbel = -np.log([generator.standard_exponential(scores.shape[1]) for generator in generators])
        return (scores + upload(gumbel, scores.device, scores.dtype)).argmax(-1)


@dataclass(frozen=True)
class Ending:
    """A text ends at one of these tokens or texts, which is no part of it."""

    model: Model
    tokens: set[int]
    texts: list[str]

    def reached(self, prompt: Tokens, new: Sequence[int]) -> bool:
        if new[-1] in self.tokens or not self.texts:
            return new[-1] in self.tokens
        written = new_text(self.model, prompt, new)
        return any(text in written for text in self.texts)

    def text(self, prompt: Tokens, new: Sequence[int]) -> str:
        written = new_text(self.model, prompt, new[:-1] if new[-1] in self.tokens else new)
        return written[: min((written.index(text) for text in self.texts if text in written), default=None)]


class Writer:
    """Continues each of some prompts by at most `steps` tokens, under hooks."""

    def __init__(
        self,
        model: Model,
        prompts: Sequence[Tokens],
        hooks: Sequence[Hook],
        steps: int,
        sampling: Sampling,
        ending: Ending,
    ) -> None:
        self.prompts, self.hooks, self.steps, self.sampling, self.ending = prompts, hooks, steps, sampling, ending
        self.runner, self.device = Runner(model), next(model.parameters()).device
        self.budget = Budget(self.device)
        self.mode = mode_of(self.runner, max(map(len, prompts)) + steps - 1)
        self._tokens, self._real = left_padded(prompts, self.device)
        counters = defaultdict[Tokens, Iterator[int]](count)
        self._repeats = [next(counters[prompt]) for prompt in prompts]

    def write_all(self, run: Run) -> Written:
        """The new tokens of all the prompts, and their log-probabilities."""
        state = run.restored(**dict(zip(("tokens", "log_probs"), self._blank(len(self.prompts)), strict=True)))
        tokens, log_probs = state["tokens"], state["log_probs"]

        def work(rows: Sequence[int]) -> Iterator[tuple[list[int], Written]]:
            yield list(rows), self._write(rows, run.bar.update)

        left = [index for index, first in enumerate(tokens[:, 0].tolist()) if first < 0]
        left.sort(key=lambda index: -len(self.prompts[index]))  # a lack of memory then shows at once
        own = processes.share(left)
        batches, bar = self._batches(own, run.options["batch_size"]), run.progress("generate", self.steps * len(own))
        for rows, written in run.parts(batches, work, state, self.budget, bar):
            tokens[rows], log_probs[rows] = written
        return tokens, log_probs

    @torch.no_grad()
    def _write(self, rows: Sequence[int], advance: Callable[[int], object]) -> Written:
        prompts, decoding = [self.prompts[row] for row in rows], self._begin(rows)
        generators = [self.sampling.generator(self.prompts[row], self._repeats[row]) for row in rows]
        tokens, log_probs = self._blank(len(rows))
        running = [True] * len(rows)
        for step in range(self.steps):
            logits = widen(decoding.logits(self.hooks))
            chosen = self.sampling.choose(logits, generators)
            found = logits.log_softmax(-1).gather(1, chosen[:, None])[:, 0]
            for row, (token, log_prob) in enumerate(zip(chosen.tolist(), found.tolist(), strict=True)):
                if running[row]:
                    _check_finite(log_prob, rows[row])
                    tokens[row, step], log_probs[row, step] = token, log_prob
                    running[row] = not self.ending.reached(prompts[row], tokens[row, : step + 1].tolist())
            if not any(running):
                advance(len(rows) * (self.steps - step))
                break
            advance(len(rows))
            decoding.append(chosen, running)
        return tokens, log_probs

    def _blank(self, rows: int) -> Written:
        tokens = torch.full((rows, self.steps), -1, device="cpu")
        return tokens, torch.full_like(tokens, torch.nan, dtype=torch.float64)

    def _begin(self, rows: Sequence[int]) -> Decoding:
        width, chosen = max(len(self.prompts[row]) for row in rows), upload(rows, self.device)
        part = Part(self._tokens, self._real, self.steps, chosen, 0, torch.ones_like(chosen, dtype=torch.bool))
        return Decoding(self.runner, self._tokens[chosen, -width:], self._real[chosen, -width:], self.mode.cached, part)

    def _batches(self, rows: Sequence[int], size: int | None) -> Iterator[list[int]]:
        """Cut rows that are sorted by length. Each batch is in the order of the list, as the user's hooks expect."""
        for _, group in groupby(rows, key=lambda row: 0 if self.mode.padded else len(self.prompts[row])):
            if size is not None:
                yield from map(sorted, batched(group, size))
                continue
            alike = list(group)
            fitting = max(1, self.budget.bytes // self._bytes(len(self.prompts[alike[0]])))
            yield from map(sorted, batched(alike, min(fitting, _CPU_PROMPTS) if self.device.type == "cpu" else fitting))

    def _bytes(self, length: int) -> int:
        """About how much memory a prompt needs: its keys and values, one layer's activations, and the next logits."""
        shape, total = shape_of(self.runner.model), length + self.steps
        width = length if self.mode.cached else total
        cache = 2 * shape.n_layers * shape.n_kv_heads * shape.d_head * total
        layer = width * (8 * shape.d_model + 3 * shape.d_mlp + 3 * shape.n_heads * width)
        return 4 * (cache + layer + 6 * shape.d_vocab)

    @torch.no_grad()
    @full_precision()
    def fingerprint(self) -> Fingerprint:
        """What the model gives on a few prompts and the first tokens after them, without the hooks and with them."""
        rows = np.unique(np.linspace(0, len(self.prompts) - 1, _CHECKED).astype(int)).tolist()
        with without_user_hooks(self.runner.model):
            plain = fingerprints.of_texts(self.runner.model, [self.prompts[rows[0]]])
        numbers: list[float] = []
        for row in rows:
            decoding = self._begin([row])
            for _ in range(min(self.steps, _CHECKED)):
                logits = widen(decoding.logits(self.hooks))[0].nan_to_num(0, 0, 0)
                numbers += (logits - logits.mean())[:: max(1, len(logits) // 32)].tolist()
                decoding.append(decoding.tokens[:, -1], [True])  # a fixed token, which rounding cannot change
        return replace(plain, numbers={**plain.numbers, "the logits under the hooks": numbers})


def _check_finite(log_prob: float, index: int) -> None:
    if not math.isfinite(log_prob):
        raise FloatingPointError(
            f"Prompt {index}: the logits are not finite. If the model is in half precision, load it in float32; "
            "otherwise check the hooks, such as the scale of a steering vector."
        )
