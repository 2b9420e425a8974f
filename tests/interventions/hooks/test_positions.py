"""A mask, an index or a slot means the same tokens in a list as in each prompt alone, or else it is refused.

What a prompt gives alone is worked out on the Hugging Face model, from the indices of the chosen tokens.
"""

import random

import pytest
import torch

import circuits
from interventions import hooks
from tests.support import toys
from tests.support.oracle import close
from tests.support.tiers import hooked

VECTOR = torch.linspace(-3, 3, 32)
WHO = ["king", "nurse", "old man", "young registered nurse"]
REST = ["ran", "said that", "went home", "went home because they"]
STEPS = 3


@pytest.fixture(scope="module", params=["bridge", *hooked("hooked")])
def model(request, folder, toy):
    return toy() if request.param == "bridge" else toys.hooked(folder("gpt2"), "gpt2", processed=False)


def padded(rows, side):
    return torch.nn.utils.rnn.pad_sequence(list(map(torch.tensor, rows)), batch_first=True, padding_side=side)


class Case:
    """Some prompts of unequal lengths, and one way to choose tokens in them."""

    def __init__(self, model, hf, way, seed):
        self.hf, self.rng = hf, random.Random(f"{way} {seed}")
        pairs = {(WHO[0], REST[0]), *self.rng.sample([(who, rest) for who in WHO for rest in REST], 3)}
        rows = [{"who": who, "rest": rest} for who, rest in self.rng.sample(sorted(pairs), len(pairs))]
        self.task = circuits.Task.from_template("The {who} {rest}", clean=rows)
        self.texts, self.options = list(self.task.clean), {}
        self.prompts = [hf.tokens(text) for text in self.texts]
        if way == "slot":
            self.options["positions"] = circuits.tokenize(model, self.task).clean.slots["who"]
            self.chosen = [list(range(2, 2 + len(row["who"].split()))) for row in rows]
        elif way == "indices":
            self.options["positions"] = [1, self.rng.choice([-1, -2])]
            self.chosen = [[i % len(prompt) for i in self.options["positions"]] for prompt in self.prompts]
        else:
            self.chosen = [self.rng.sample(range(len(prompt)), 2) for prompt in self.prompts]
            marks = [[i in own for i in range(len(p))] for p, own in zip(self.prompts, self.chosen, strict=True)]
            real = padded([[1] * len(prompt) for prompt in self.prompts], way)
            self.options = {
                "positions": padded(marks, way),
                "tokens": padded(self.prompts, way),
                "attention_mask": real,
            }

    def hooks(self, model, kind):
        """One hook function on r1, and what it does to a chosen token."""
        unit = VECTOR / VECTOR.norm()
        if kind == "gate" and "tokens" in self.options:  # a gate for each token, in place of the mask
            given = {**self.options, "positions": "all"}
            return hooks.gate(model, {"r1": 0.5 * self.options["positions"]}, **given), lambda x: x / 2
        made, edit = {
            "steer": (lambda: hooks.steer(model, "r1", VECTOR, **self.options), lambda x: x + VECTOR),
            "ablate": (lambda: hooks.ablate(model, "r1", **self.options), torch.zeros_like),
            "gate": (lambda: hooks.gate(model, {"r1": 0.5}, **self.options), lambda x: x / 2),
            "interchange": (
                lambda: hooks.interchange(model, "r1", unit[:, None], "zero", **self.options),
                lambda x: x - (x @ unit.to(x))[:, None] * unit,
            ),
        }[kind]
        return made(), edit

    def alone(self, row, edit, more=()):
        """The log-probabilities after one prompt, and after each of the tokens that follow it."""
        at, prompt = torch.tensor(self.chosen[row]), self.prompts[row]
        logits = self.hf.logits([*prompt, *more], {"r1": lambda x: x.index_put((at,), edit(x[at]))})
        return logits[len(prompt) - 1 :].log_softmax(-1)


@pytest.mark.parametrize("way", ["slot", "indices", "left", "right"])
@pytest.mark.parametrize(("seed", "kind"), list(enumerate(["steer", "ablate", "gate", "interchange"])))
def test_a_list_gives_what_each_prompt_gives_alone(model, oracle, way, seed, kind):
    case = Case(model, oracle(), way, seed)
    fwd, edit = case.hooks(model, kind)
    order = case.rng.sample(range(len(case.texts)), len(case.texts) - seed % 2)  # shuffled, and perhaps only a part
    texts, prompts = [case.texts[row] for row in order], [case.prompts[row] for row in order]

    for side in "left", "right":
        real = padded([[True] * len(prompt) for prompt in prompts], side)
        logits = model.run_with_hooks(padded(prompts, side), attention_mask=real.long(), fwd_hooks=fwd).detach()
        for row, found, tokens in zip(order, logits, real, strict=True):
            close(found[tokens][-1].log_softmax(-1), case.alone(row, edit)[0])

    ours = circuits.generate(model, texts, fwd, STEPS, batch_size=case.rng.choice([1, 2, 4]), progress=False)
    for row, new, log_probs in zip(order, ours.tokens, ours.log_probs, strict=True):
        new = new[new >= 0]
        close(log_probs[: len(new)], case.alone(row, edit, new[:-1].tolist()).gather(1, new[:, None])[:, 0])

    options = {"do_sample": False, "stop_at_eos": False, "verbose": False, "use_past_kv_cache": seed < 2}
    with model.hooks(fwd_hooks=fwd):
        output = model.generate(texts, max_new_tokens=STEPS, output_logits=True, return_type="tokens", **options)
    for row, logits in zip(order, torch.stack(output.logits, 1), strict=True):
        close(logits.log_softmax(-1), case.alone(row, edit, logits[:-1].argmax(-1).tolist()))

    # In a method, the positions leave out the first token of the long answer, which is run after the prompt.
    task, (first, second) = circuits.Task(texts, None, " New York"), case.hf.tokens(" New York", bos=False)
    engine = ["fused", "hooks"][seed % 2]
    with model.hooks(fwd_hooks=fwd):
        options = {"metric": "log_prob", "source": "zero", "engine": engine, "batch_size": 2, "progress": False}
        effects = circuits.patch(model, task, "m2", **options).per_pair.flatten()
    for row, effect in zip(order, effects, strict=True):
        at, tokens = torch.tensor(case.chosen[row]), [*case.prompts[row], first]
        edits = {"r1": lambda x, at=at: x.index_put((at,), edit(x[at]))}
        both = [case.hf.logits(tokens, edits | more).log_softmax(-1) for more in ({"m2": torch.zeros_like}, {})]
        patched, plain = (logs[-2, first] + logs[-1, second] for logs in both)
        close(effect, patched - plain, 1e-4)


@pytest.fixture
def slotted():
    clean = [{"who": "old nurse", "rest": "said that"}, {"who": "king", "rest": "went home because"}]
    corrupt = [{"who": "man", "rest": "said that"}, {"who": "young registered nurse", "rest": "went home because"}]
    return circuits.Task.from_template("The {who} {rest}", clean, corrupt, " she", " he")


def test_a_slot_is_found_in_the_corrupt_prompts_too(model, oracle, slotted):
    hf, who = oracle(), circuits.tokenize(model, slotted).clean.slots["who"]
    with model.hooks(fwd_hooks=hooks.ablate(model, "m0", positions=who)):
        effect = circuits.total_effect(model, slotted, progress=False)
        assert hooks.described(model) == ["ablate(m0; source=zero; positions=slot who)"]

    def margin(text, words, pair):
        return hf.logit_diff(hf.patched(hf.tokens(text), {"m0": 0}, list(range(2, 2 + words))), slotted, pair)

    changes = [margin(slotted.corrupt[i], n, i) - margin(slotted.clean[i], m, i) for i, m, n in [(0, 2, 1), (1, 1, 3)]]
    close(effect.mean, sum(changes) / 2)


def test_a_slot_is_recorded_and_patched_on_either_side(model, oracle):
    rows = [[{"who": who, "rest": rest} for rest in ("ran", "went home because")] for who in ("king", "nurse")]
    task, hf = circuits.Task.from_template("The {who} {rest}", *rows), oracle()
    recorder = hooks.record(model, "r1", positions=circuits.tokenize(model, task).corrupt.slots["who"])
    circuits.generate(model, task.corrupt, recorder, 2, batch_size=1, progress=False)
    logits = model.run_with_hooks(list(task.clean), fwd_hooks=hooks.patch(model, "r1", recorder.result)).detach()
    for row, clean, corrupt in zip(logits, map(hf.tokens, task.clean), map(hf.tokens, task.corrupt), strict=True):
        source = hf.activations(corrupt, ["r1"])["r1"][2]
        close(row[: len(clean)], hf.logits(clean, {"r1": lambda x, s=source: x.index_put((torch.tensor(2),), s)}))


def test_a_mask_whose_tokens_cannot_be_known_is_refused(model, slotted):
    task = circuits.Task.from_template("The {who} {rest}", [{"who": "king", "rest": rest} for rest in REST[:2]])
    clean, texts = circuits.tokenize(model, task).clean, list(task.clean)
    both, edited = clean.slots["who"] | clean.slots["last"], circuits.tokenize(model, task).clean.slots["who"]
    edited[:, 1] = True
    for fwd, message in [
        (hooks.steer(model, "r1", VECTOR, positions=both), "padded on either side"),
        (hooks.steer(model, "r1", VECTOR, positions=edited), "padded on either side"),
        (hooks.steer(model, "r1", VECTOR, 2.0 * both), "padded on either side"),
        (
            hooks.ablate(model, "r1", positions=circuits.tokenize(model, slotted).clean.slots["who"]),
            "'who' is not known",
        ),
    ]:
        with pytest.raises(ValueError, match=message):
            circuits.generate(model, texts, fwd, 1)
        with pytest.raises(ValueError, match=message), model.hooks(fwd_hooks=fwd):
            model.generate(texts, max_new_tokens=1, verbose=False)
    final = (torch.arange(5) == 4).expand(2, -1)
    with pytest.raises(ValueError, match="chooses only padding"):
        model.run_with_hooks(texts, fwd_hooks=hooks.ablate(model, "r1", positions=final))


def test_what_would_depend_on_a_methods_batches_is_refused(model, slotted, engine):
    recorder = hooks.record(model, "m0", positions="last")
    model.run_with_hooks(list(slotted.corrupt), fwd_hooks=recorder)
    for fwd, message in [
        (hooks.steer(model, "r1", VECTOR, torch.tensor([0.0, 1.0])), "scale has a row for each of 2 prompts"),
        (hooks.patch(model, "m0", recorder.result), "cache has a row for each of 2 prompts"),
        (hooks.ablate(model, "m0", positions=torch.arange(7)[None] == 2), "has 7 tokens, but this method runs"),
        (hooks.ablate(model, "m0", "mean"), "depend on the other prompts"),
    ]:
        with pytest.raises(ValueError, match=message), model.hooks(fwd_hooks=fwd):
            circuits.total_effect(model, slotted, engine=engine, progress=False)


def test_a_mean_over_only_the_running_prompt_is_refused(model):
    text, whole, last = "The king ran", hooks.record(model, "m0"), hooks.record(model, "m0", positions="last")
    model.run_with_hooks(text, fwd_hooks=whole + last)
    for prompts, options in [
        (text, {"source": "position_mean"}),
        ([text, text], {"source": "position_mean", "positions": "last"}),
        (text, {"source": "position_mean", "cache": whole.result}),
        (text, {"source": "position_mean", "cache": model.run_with_cache(text)[1]}),
        (text, {"source": "mean", "cache": last.result, "positions": "last"}),
    ]:
        fwd = hooks.ablate(model, "m0", **options)
        with pytest.raises(ValueError, match="only the prompt that is running"):
            model.run_with_hooks(prompts, fwd_hooks=fwd)
        if "cache" in options:
            assert not torch.equal(model.run_with_hooks("The man ran", fwd_hooks=fwd), model("The man ran"))


def test_last_is_refused_in_an_encoder_where_it_is_not_the_final_token(toy):
    with pytest.raises(ValueError, match="In an encoder, 'last' is the token that is read"):
        hooks.ablate(toy("bert"), "m0", positions="last")


def test_sinks_that_depend_on_later_tokens_are_refused_in_scoring(model):
    texts = ["The king ran because the nurse said that"]
    with pytest.raises(ValueError, match="would leak into their own predictions"):
        circuits.evals.perplexity(model, texts, hooks=hooks.drain(model, "a1.h2"))
    with pytest.raises(ValueError, match="would leak"), model.hooks(fwd_hooks=hooks.drain(model, "a1.h2")):
        circuits.evals.perplexity(model, texts)
