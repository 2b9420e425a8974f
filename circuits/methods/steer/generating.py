"""Continue prompts under hooks, to see what an intervention does to whole texts.

next token = argmax(logits / temperature + Gumbel noise)

That is a sample from the softmax (the Gumbel-max trick). At temperature 0 there is no noise, so decoding is greedy. The
noise of a prompt comes from the seed and its own tokens, so its text does not depend on the other prompts. Each repeat
of a prompt gets new noise. The cost is one pass over the prompts, and one pass over a single token for each new token.
"""

from collections.abc import Iterable, Sequence
from contextlib import nullcontext
from typing import Any, Unpack

import torch

from circuits import processes
from circuits.methods.steer.writing import Ending, Sampling, Writer
from circuits.results.generation import Generation
from circuits.runs import Options, Run, takes_options
from circuits.tasks.conversations import template_settings
from circuits.tasks.prompting import end_of_turn, is_one, prompt_tokens
from circuits.tasks.texts import digest
from circuits.tasks.tokenizing import token_labels
from interventions.core.errors import UnsupportedModel, check_choice, check_count
from interventions.core.rows import Tokens
from interventions.hooks.passes import STAGES, confined
from interventions.model import Hook, Model, hooked_modules, name_of, shape_of
from interventions.model.anatomy.state import hook_functions
from interventions.model.running.decoding import end_tokens


@takes_options(without=["positions", "metric", "source", "direction", "reference", "engine"])
def generate(
    model: Model,
    prompts: str | Iterable[Any],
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
        prompts: Texts or token ids, which are read as a `Task` reads them.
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
    run, single = Run("generate", model, options, _checked_hooks(hooks)), is_one(prompts)
    if not shape_of(model).causal:
        raise UnsupportedModel(f"{name_of(model)} is an encoder, so it writes no text. Use a causal model, like gpt2.")
    check_count("max_new_tokens", max_new_tokens)
    check_choice("on", on, STAGES)
    given, sampling = run.hooks, Sampling(temperature, top_k, top_p, options["seed"])
    tokens, shown = prompt_tokens(model, [prompts] if single else prompts, bos, chat, prefill)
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


def _checked_hooks(hooks: object) -> list[Hook]:
    listed: list[Any] = [] if hooks is None else list(hooks) if isinstance(hooks, Iterable) else [hooks]
    for hook in listed:
        if not (isinstance(hook, tuple | list) and len(hook) == 2 and callable(hook[1])):
            raise TypeError(
                f"hooks must be a list of (name, function) pairs, but it holds {hook!r:.80}. Join lists with +, as in "
                "hooks.steer(...) + hooks.record(...)."
            )
        if not isinstance(hook[0], str):
            raise TypeError("Give each hook by its name. For a filter of names, call generate within model.hooks(...).")
    return listed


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
