"""`direction`, against the activations of the Hugging Face model."""

import pytest
import torch

import circuits
from interventions import hooks
from tests.support import toys
from tests.support.oracle import close


def brute_force(hf, task, site, positions):
    def at(text, slot):
        activations = hf.activations(hf.tokens(text), [site])[site]
        who = slice(*(len(hf.tokens(text[:end].rstrip())) for end in slot))
        return activations[{"last": [-1], "all": slice(None), "who": who, "2+last": [2, -1]}[positions]].mean(0)

    pairs = zip(task.clean, task.corrupt, task.slots, strict=True)
    return torch.stack([at(a, slots["who"].clean) - at(b, slots["who"].corrupt) for a, b, slots in pairs]).mean(0)


@pytest.mark.parametrize(
    ("site", "positions"), [("r2", "last"), ("r3", "all"), ("a1.h2", "who"), ("m0", "2+last"), ("m1.n3", "last")]
)
def test_it_is_the_mean_of_clean_minus_corrupt(toy, oracle, task, engine, site, positions):
    chosen = {} if positions == "last" else {"positions": positions}
    vector = circuits.direction(toy("llama"), task, site, engine=engine, batch_size=4, **chosen)
    assert vector.dtype == torch.float32
    close(vector, brute_force(oracle("llama"), task, site, positions))


def test_adding_one_pairs_direction_turns_its_corrupt_run_into_its_clean_one(toy, oracle):
    model, hf, task = toy(), oracle(), circuits.Task(["The nurse said that"], ["The old king ran"])
    fwd = hooks.steer(model, "r3", circuits.direction(model, task, "r3"), positions="last")
    close(model.run_with_hooks(task.corrupt, fwd_hooks=fwd)[0, -1].detach(), hf.logits(hf.tokens(task.clean[0]))[-1])


def test_a_direction_that_cancels_out_is_refused(toy):
    with pytest.raises(ValueError, match="pairs cancel out"):
        circuits.direction(toy(), toys.known_task(), "r2")


def test_bad_arguments_are_refused(toy, task):
    for arguments, options, message in [
        ((circuits.Task(task.clean, task.corrupt), "r1"), {"positions": "answer"}, "needs a task with answers"),
        ((task, "r9"), {}, "Unknown site"),
        ((circuits.Task(task.clean), "r1"), {}, r"no corrupt prompts\. Add them\.$"),
        ((task, "r1"), {"positions": "each"}, "several scores"),
        ((circuits.Task(["The old king ran"], ["The man"]), "r1"), {"positions": 3}, "no position 3"),
    ]:
        with pytest.raises(ValueError, match=message):
            circuits.direction(toy(), *arguments, **options)


def test_the_checkpoint_of_steering_knows_a_chat_from_plain_prompts(chat_model, tmp_path):
    def run(prompts):
        options = {"judge": bool, "texts": ["The nurse said that", "The king ran"], "max_new_tokens": 2}
        vectors = {"r1": torch.arange(32.0)}
        return circuits.steering(chat_model, prompts, vectors, "r1", [1], checkpoint=tmp_path / "c.json", **options)

    run(["The nurse"])
    with pytest.raises(ValueError, match="another run"):
        run(circuits.Task(["The nurse"], chat=True))
