"""`generate`, against Hugging Face's own `generate` on one unpadded prompt at a time, with plain PyTorch hooks."""

import json
import pickle
from collections import Counter
from contextlib import ExitStack

import numpy as np
import pytest
import torch
import transformers
from tokenizers import decoders

import circuits
from circuits.methods.steer import generating
from interventions import hooks
from interventions.model.running.decoding import Mode
from tests.support import families, toys
from tests.support.oracle import Oracle, close
from tests.support.tiers import hooked

TEXTS = ["The king ran", "The old registered nurse said that", "she", "The young man went home", "The nurse said"]
VECTOR = torch.from_numpy(np.random.default_rng(0).normal(size=32))
STEPS = 5
TEMPLATE = (
    "<s>{% for turn in messages %}{{ ' he' if turn.role == 'user' else ' it' }}\n{{ turn.content }}<end>\n{% endfor %}"
    "{% if add_generation_prompt %} it\n{% endif %}"
)


@pytest.fixture(scope="module", params=["bridge", *hooked("hooked")])
def model(request, folder, toy):
    return toy("llama") if request.param == "bridge" else toys.hooked(folder("llama"), "llama", processed=False)


@pytest.fixture
def hf(oracle):
    return oracle("llama")


@pytest.fixture(params=["cached", "uncached"])
def mode(request, monkeypatch):
    """The second is how a model runs that fails the probe."""
    if request.param == "uncached":
        monkeypatch.setattr(generating, "mode_of", lambda *_: Mode(cached=False, padded=False))


def reference(hf, prompt, edits=None, steps=STEPS, **options):
    """The new tokens and their log-probabilities. An edit gets a site of the stream and the positions that it holds."""

    def attach(site, edit):
        seen = 0

        def edited(module, inputs):
            nonlocal seen
            seen += inputs[0].shape[1]
            return edit(inputs[0], torch.arange(seen - inputs[0].shape[1], seen)[:, None]), *inputs[1:]

        return hf.model.get_submodule(hf._locate(site)[0]).register_forward_pre_hook(edited)

    tokens, options = torch.tensor([prompt]), {"return_dict_in_generate": True, "output_logits": True, **options}
    with ExitStack() as stack:
        for site, edit in (edits or {}).items():
            stack.enter_context(attach(site, edit))
        found = hf.model.generate(tokens, attention_mask=torch.ones_like(tokens), max_new_tokens=steps, **options)
    new = found.sequences[0, len(prompt) :]
    return new, torch.cat(found.logits).log_softmax(-1).gather(1, new[:, None])[:, 0]


def check(result, row, expected):
    new, log_probs = expected
    assert result.tokens[row][result.tokens[row] >= 0].tolist() == new.tolist()
    close(result.log_probs[row, : len(new)], log_probs, 1e-4)


def chosen(positions, length, at):
    masks = {"all": at >= 0, "prompt": at < length, "generated": at >= length, "last": at == length - 1, 1: at == 1}
    return masks[positions]


@pytest.mark.parametrize("seed", range(5))
def test_any_hooks_and_batches_give_the_texts_of_hugging_face(model, hf, mode, seed):
    rng = np.random.default_rng(seed)
    texts, scales = rng.choice(TEXTS, 3).tolist(), torch.from_numpy(rng.normal(0, 2, 3))
    places, on = ["all", "prompt", "generated", "last", 1], ["both", "prompt", "generated"][seed % 3]
    steered, projected, unit = places[seed % 5], places[rng.integers(5)], VECTOR / VECTOR.norm()
    fwd = hooks.steer(model, "r1", VECTOR, scales, positions=steered)
    fwd += hooks.project_out(model, "r2", VECTOR, positions=projected)
    fwd += [("blocks.0.hook_resid_pre", lambda x, hook: x.mul_(1.5))]
    result = circuits.generate(model, texts, fwd, STEPS, on=on, batch_size=[None, 2][seed % 2])
    for row, prompt in enumerate(map(hf.tokens, texts)):

        def where(positions, at, prompt=prompt):
            return chosen(positions, len(prompt), at) & chosen(on.replace("both", "all"), len(prompt), at)

        edits = {
            "r0": lambda x, at: x + 0.5 * x * where("all", at),
            "r1": lambda x, at, scale=scales[row]: x + scale * VECTOR * where(steered, at),
            "r2": lambda x, at: x - (x @ unit)[..., None] * unit * where(projected, at),
        }
        check(result, row, expected := reference(hf, prompt, edits))
        assert result[row] == hf.tokenizer.decode(expected[0], skip_special_tokens=True)


_LONG_ROPE = {
    "rope_type": "longrope",
    "rope_theta": 100.0,
    "short_factor": [1.0] * 4,
    "long_factor": [5.0] * 4,
    "original_max_position_embeddings": 8,
}


@pytest.mark.parametrize("kind", ["gpt2", "gemma2", "recurrent_gemma", "llama"])
def test_learned_positions_windows_recurrent_layers_and_rotations_that_depend_on_length(tmp_path, kind):
    by_length = kind == "llama"
    folder = families.save(kind, tmp_path, **({"rope_parameters": _LONG_ROPE} if by_length else {}))
    model, hf = circuits.load(folder, device="cpu"), families.FamilyOracle(folder)
    prompts = [*families.TASK.clean, [0, 9], families.TASK.corrupt[1], [9]]
    result = circuits.generate(model, prompts, hooks.steer(model, "r1", VECTOR, 0.3), STEPS)
    assert result.settings["key_value_cache"] != by_length
    for row, prompt in enumerate(prompts):
        edit = {"r1": lambda x, at: x + 0.3 * VECTOR.float()}
        # Hugging Face's own cache goes stale when the rotation changes, and in RecurrentGemma under a lone token.
        check(result, row, reference(hf, prompt, edit, use_cache=not by_length and len(prompt) > 1))


def test_a_model_that_mishandles_padding_is_found_out(folder, oracle):
    model = circuits.load(folder("gpt2"), device="cpu")
    forward = model.forward
    model.forward = lambda tokens, attention_mask, **more: forward(tokens, **more)
    result = circuits.generate(model, TEXTS[:2], max_new_tokens=STEPS)
    for row, text in enumerate(TEXTS[:2]):
        check(result, row, reference(oracle(), oracle().tokens(text)))


def test_hooks_with_a_row_for_each_prompt_follow_their_prompts_into_batches(model, hf, mode):
    others = ["The old queen", "he", "The man said that", "The pilot", "The young young dancer ran because"]
    recorder = hooks.record(model, "r2", generated=False)
    circuits.generate(model, others, recorder, 2, batch_size=3)
    lengths = torch.tensor([len(hf.tokens(text)) for text in TEXTS])
    real = torch.arange(lengths.max()) < lengths[:, None]  # padded on the right, unlike the run
    places, gates = torch.tensor([2, 4, 0, 1, 3]), torch.linspace(0.2, 1, 5)
    mask = torch.arange(lengths.max()) == places[:, None]
    fwd = hooks.patch(model, "r2", recorder.result, positions="last") + hooks.gate(model, {"r0": gates / 2})
    fwd += hooks.steer(model, "r1", VECTOR, positions=mask, attention_mask=real)
    fwd += hooks.gate(model, {"r1": mask * gates[:, None]}, attention_mask=real)
    result = circuits.generate(model, TEXTS, fwd, STEPS, batch_size=2)
    for row, (text, other) in enumerate(zip(TEXTS, others, strict=True)):
        source = hf.activations(hf.tokens(other), ["r2"])["r2"][-1]
        edits = {
            "r0": lambda x, at, i=row: x * (1 - gates[i] / 2),
            "r1": lambda x, at, i=row: torch.where(at == places[i], (x + VECTOR) * (1 - gates[i]), x),
            "r2": lambda x, at, i=row, source=source: torch.where(at == lengths[i] - 1, source, x),
        }
        check(result, row, reference(hf, hf.tokens(text), edits))


def test_a_recording_has_each_prompts_own_steps(model, hf, mode):
    sites, stop = ["a1.h2", "r2"], circuits.generate(model, TEXTS[1], max_new_tokens=2)
    whole, steps = hooks.record(model, sites), hooks.record(model, sites, positions="last", generated=True)
    circuits.generate(model, TEXTS[:2], whole + steps, 2)  # the next call starts afresh
    with model.hooks(fwd_hooks=steps):
        result = circuits.generate(model, TEXTS, whole, STEPS, stop=stop, batch_size=2, on="generated")
    counts, last_ones = (result.tokens >= 0).sum(1), []
    assert counts[1] == 2 and counts.max() == STEPS
    assert steps.result["r2"].shape == (len(TEXTS), STEPS, 32) and not whole.result["r2"][~whole.result.real].any()
    for row, text in enumerate(TEXTS):
        expected = hf.activations(hf.tokens(text) + result.tokens[row, : counts[row] - 1].tolist(), sites)
        for site in sites:
            close(whole.result.per_prompt(site)[row], expected[site])
            close(steps.result.per_prompt(site)[row], expected[site][-counts[row] :])
        last_ones.append(expected["r2"][-counts[row] :])
    mean, prompt = torch.cat(last_ones).mean(0), hf.tokens(TEXTS[0])
    ablated = circuits.generate(model, TEXTS[:1], hooks.ablate(model, "r2", "mean", cache=steps.result), STEPS)
    check(ablated, 0, reference(hf, prompt, {"r2": lambda x, at: mean.expand_as(x)}))


@pytest.fixture(scope="module")
def chatty(tmp_path_factory):
    """A toy with a chat template. Its saved settings sample, penalise repeats and stop at " ran" too."""
    tokenizer, folder = toys.tokenizer(adds_bos=True), tmp_path_factory.mktemp("chat")
    tokenizer.add_special_tokens({"additional_special_tokens": ["<end>"]})
    tokenizer.chat_template = TEMPLATE
    module = toys.random_model("llama", vocab_size=len(tokenizer))
    module.generation_config.update(do_sample=True, repetition_penalty=3.0, eos_token_id=[0, 19])
    module.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return circuits.load(folder, device="cpu"), Oracle(folder)


def test_a_chat_has_exactly_the_templates_tokens(chatty):
    model, hf = chatty
    turns = [{"role": role, "content": text} for role, text in zip(("user", "assistant", "user"), TEXTS, strict=False)]
    conversations, prefills = [[{"role": "user", "content": TEXTS[3]}], turns], ["The old", ""]
    result = circuits.generate(model, [TEXTS[3], turns], max_new_tokens=STEPS, chat=True, prefill=prefills)
    plain = {"do_sample": False, "repetition_penalty": 1.0, "eos_token_id": [0, 19, len(toys.VOCABULARY)]}
    for row, conversation in enumerate(conversations):
        prompt = hf.tokenizer.apply_chat_template(conversation, add_generation_prompt=True)["input_ids"]
        check(result, row, reference(hf, prompt + hf.tokens(prefills[row], bos=False), **plain))
    assert circuits.generate(model, turns, max_new_tokens=STEPS, chat=True) == result[1]
    assert circuits.generate(model, TEXTS[3], max_new_tokens=STEPS, chat=True, prefill="The old") == result[0]


@pytest.mark.parametrize(
    ("token", "chat", "stops"), [(0, False, True), (19, False, True), (-1, True, True), (-1, False, False)]
)
def test_a_text_ends_at_the_models_stop_tokens(chatty, token, chat, stops):
    model, hf = chatty
    vector = hf.model.lm_head.weight[token] / hf.model.model.norm.weight
    fwd = hooks.steer(model, "r3", vector, 1e3, positions="generated")
    result = circuits.generate(model, TEXTS[:1], fwd, 3, chat=chat)
    assert result.tokens[0, 1] == token % len(hf.tokenizer) and result.stopped.tolist() == [stops]
    assert result.to_frame()["tokens"].tolist() == [2 if stops else 3]
    assert result[0] == hf.tokenizer.decode(result.tokens[0, :1])


def test_a_text_is_cut_before_a_stop_text(model):
    whole = circuits.generate(model, TEXTS[0], max_new_tokens=STEPS)
    stop = whole[len(whole) // 2 :][:6]
    assert circuits.generate(model, TEXTS[0], max_new_tokens=STEPS, stop=["?", stop]) == whole.partition(stop)[0]


def test_the_bos_is_that_of_a_task_and_ids_need_no_tokenizer(model, hf, monkeypatch):
    check(circuits.generate(model, TEXTS[:1], None, STEPS, bos=False), 0, reference(hf, hf.tokens(TEXTS[0], False)))
    new, _ = reference(hf, hf.tokens(TEXTS[0]))
    assert circuits.generate(model, f"<s>{TEXTS[0]}", max_new_tokens=STEPS) == hf.tokenizer.decode(new)
    monkeypatch.setattr(model, "tokenizer", None)
    assert circuits.generate(model, torch.tensor(hf.tokens(TEXTS[0])), None, STEPS) == " ".join(map(str, new.tolist()))


def test_the_space_that_starts_a_text_is_kept(folder):
    model = circuits.load(folder("llama"), device="cpu")
    expected = circuits.generate(model, TEXTS, max_new_tokens=2)
    model.tokenizer.backend_tokenizer.decoder = decoders.Sequence([decoders.Fuse(), decoders.Strip(" ", 1, 0)])
    assert any(text.startswith(" ") for text in expected) and circuits.generate(model, TEXTS, None, 2) == expected


def test_a_sample_depends_only_on_its_prompt_and_seed(model):
    options, before = {"max_new_tokens": 3, "temperature": 1.5}, torch.get_rng_state()
    together = circuits.generate(model, TEXTS, seed=3, **options)
    assert together == [circuits.generate(model, text, seed=3, **options) for text in TEXTS]
    assert together != circuits.generate(model, TEXTS, seed=4, **options)
    assert torch.equal(before, torch.get_rng_state())
    repeated = circuits.generate(model, TEXTS[:1] * 5, seed=3, **options)
    assert repeated[0] == together[0] and len(set(repeated)) == 5
    assert repeated[:3] == circuits.generate(model, [TEXTS[1], *TEXTS[:1] * 3], seed=3, batch_size=2, **options)[1:]


@pytest.mark.parametrize("options", [{"temperature": 2.0}, {"top_k": 3}, {"top_p": 0.6}])
def test_samples_follow_the_distribution_of_hugging_face(model, hf, options):
    """A hook gives every prompt the logits of the first, so that 1,444 different prompts are as many draws."""
    prompt, options = hf.tokens(TEXTS[0]), {"temperature": 1.0, "top_k": None, **options}
    final = hf.activations(prompt, ["r3"])["r3"][-1].float()
    prompts = [[first, second] for first in range(1, 39) for second in range(1, 39)]
    fwd = [("blocks.2.hook_resid_post", lambda x, hook: final.expand_as(x))]
    counts = Counter(circuits.generate(model, prompts, fwd, 1, batch_size=2000, **options).tokens[:, 0].tolist())
    settings = transformers.GenerationConfig(max_new_tokens=1, output_scores=True, return_dict_in_generate=True)
    with torch.random.fork_rng(devices=[]):
        scores = hf.model.generate(torch.tensor([prompt]), settings, do_sample=True, **options).scores[0][0]
    expected = scores.softmax(0) * len(prompts)
    drawn = torch.tensor([counts[token] for token in range(len(expected))])
    assert ((drawn - expected).abs() <= 4 * expected.sqrt()).all()


def test_the_result_is_a_list_of_texts_with_a_table_a_figure_and_a_file(model, tmp_path):
    prompts = ["=1+1 <b>", *TEXTS]
    result = circuits.generate(model, iter(prompts), max_new_tokens=12)
    assert isinstance(result, list) and json.loads(json.dumps(result)) == result == pickle.loads(pickle.dumps(result))
    assert result.to_frame()[["prompt", "text"]].values.T.tolist() == [prompts, result]
    for suffix in ".json", ".safetensors":
        opened = circuits.read(result.save(tmp_path / f"texts{suffix}"))
        assert opened == result and opened.to_frame().equals(result.to_frame())
    figure = result.plot()
    assert figure.layout.yaxis.ticktext[0] == "=1+1 &lt;b&gt;"
    close(figure.data[0].z[1][:4], result.log_probs[0, 8:].exp())


def test_the_figure_names_long_prompts_by_what_differs(model):
    prompts = [f"The young man went home because the {who} said that they ran home to New York" for who in toys.MALE]
    names = circuits.generate(model, prompts, max_new_tokens=1).plot().layout.yaxis.ticktext
    assert all(who in name and len(name) < 50 for who, name in zip(toys.MALE, names, strict=True))


def test_a_checkpoint_knows_its_hooks(model, tmp_path):
    def run(scale):
        fwd = [("blocks.1.hook_resid_pre", lambda x, hook: x + scale * VECTOR.to(x))]
        return circuits.generate(model, TEXTS, fwd, 3, checkpoint=tmp_path / "checkpoint.json")

    def steered(scales):
        fwd = hooks.steer(model, "r1", VECTOR, torch.tensor(scales))
        return circuits.generate(model, TEXTS[:1] * 12, fwd, 3, checkpoint=tmp_path / "steered.json")

    steered([1] * 12)
    for prompt in range(12):  # also those that are not run again to check the hooks
        with pytest.raises(ValueError, match="another run"):
            steered([1] * prompt + [2] + [1] * (11 - prompt))

    assert run(1.0) == run(1.0)
    with pytest.raises(ValueError, match="the logits under the hooks have changed"):
        run(1.1)
    with pytest.raises(ValueError, match=r"does not keep what hooks\.record"):
        circuits.generate(model, TEXTS, hooks.record(model, "r1"), checkpoint=tmp_path / "other.json")


def test_the_whole_context_can_be_used_and_no_more(toy, oracle):
    prompt = oracle().tokens(TEXTS[1]) * 4
    endless = [("unembed.hook_out", lambda x, hook: x.index_fill(-1, torch.tensor([0]), -99))]
    assert circuits.generate(toy(), [prompt, [9]], endless, 5).tokens.ge(0).all()
    with pytest.raises(ValueError, match="Prompt 1 has 28 tokens, so the model's context of 32 has room for 5"):
        circuits.generate(toy(), [[9], prompt], max_new_tokens=6)


def test_bad_arguments_are_refused(model, chatty, toy):
    user = [{"role": "user", "content": "he"}]
    for prompts, options, message in [
        (TEXTS, {"chat": True}, "has no chat template"),
        ([user], {}, "Pass chat=True"),
        (TEXTS, {"prefill": "The"}, "Pass chat=True"),
        ([], {}, "empty"),
        (None, {}, "a text or a list of texts"),
        (TEXTS, {"max_new_tokens": 0}, "max_new_tokens must be"),
        (TEXTS, {"on": "all"}, "Valid: both, prompt, generated"),
        (TEXTS, {"stop": ""}, "none of them empty"),
        (TEXTS, {"temperature": -1}, "temperature must be"),
        (TEXTS, {"top_k": 5}, "decoding is greedy"),
        (TEXTS, {"hooks": [hooks.ablate(model, "m0")]}, r"Join lists with \+"),
        (TEXTS, {"hooks": hooks.ablate(model, "m0", "mean")}, "depend on the other prompts"),
        (TEXTS, {"hooks": hooks.steer(model, "r1", VECTOR, torch.ones(2)), "batch_size": 2}, "values for 2 prompts"),
        (TEXTS, {"hooks": hooks.ablate(model, "m0", tokens=torch.ones(5, 7).long())}, "made for prompts of"),
        (TEXTS, {"hooks": [("blocks.0.hook_resid_pre", lambda x, hook: x / 0)]}, "Prompt 0: the logits are not finite"),
    ]:
        with pytest.raises((ValueError, TypeError, FloatingPointError), match=message):
            circuits.generate(model, prompts, **options)
    for prompts, options, message in [
        (TEXTS, {"prefill": ["The"]}, "but 1 prefill"),
        ([[0, 9]], {}, "a list of messages such as"),
        ([*user, {"role": "assistant", "content": "it"}], {}, "give its text as the prefill"),
    ]:
        with pytest.raises(ValueError, match=message):
            circuits.generate(chatty[0], prompts, chat=True, **options)
    with pytest.raises(ValueError, match="is an encoder"):
        circuits.generate(toy("bert"), TEXTS)
