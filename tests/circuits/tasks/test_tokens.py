"""Tokenizers without a BOS, padded ids, parts of characters, and models without a tokenizer."""

import warnings

import pytest
import torch
import transformer_lens
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

import circuits
from circuits import Task
from circuits.tasks.encoding import encode
from circuits.tasks.tokenizing import token_labels
from interventions import hooks
from tests.support import language, toys
from tests.support.oracle import close
from tests.support.tiers import hooked

QUIET = {"progress": False}
CLEAN, CORRUPT = ["The registered nurse said that", "The king ran", "The old man ran"], ["The man said that"] * 3


def tokens_of(model, task):
    return [list(pair.clean.tokens) for pair in encode(model, task)]


@pytest.fixture(scope="module")
def without_bos(tmp_path_factory):
    path = tmp_path_factory.mktemp("without_bos")
    toys.random_model("gpt2").save_pretrained(path)
    core = toys.tokenizer().backend_tokenizer
    transformers.PreTrainedTokenizerFast(tokenizer_object=core, eos_token=toys.BOS).save_pretrained(path)
    return path


@pytest.mark.parametrize("kind", ["bridge", *hooked("hooked")])
def test_a_tokenizer_without_a_bos_gets_none(without_bos, oracle, kind):
    model = circuits.load(without_bos) if kind == "bridge" else toys.hooked(without_bos, "gpt2", processed=False)
    hf, task = oracle(), Task(CLEAN[:1], CORRUPT[:1], " she", " he")
    clean, corrupt = (hf.logit_diff(hf.logits(hf.tokens(text[0], False)), task, 0) for text in (CLEAN, CORRUPT))
    close(circuits.total_effect(model, task, **QUIET).mean, corrupt - clean)
    assert tokens_of(model, Task(["<s><s>The"])) == [[0, 0, 9]]  # what the user wrote stays
    assert toys.BOS not in circuits.sinks(model, CLEAN, **QUIET).words


def test_windows_of_a_text_without_a_bos_do_not_repeat_its_first_token(without_bos):
    text, module = "The old nurse said that she ran", language.pretrained(without_bos)
    with pytest.warns(UserWarning, match="no BOS token, so the first token"):
        result = circuits.evals.perplexity(circuits.load(without_bos), text, window=4, stride=3, **QUIET)
    tokens = language.ids(text, bos=False)
    expected = -torch.cat([language.log_probs(module, tokens[:4]), language.log_probs(module, tokens[3:])]).mean()
    close(result.mean, expected.exp().detach(), 1e-4)


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("bos", [True, False])
def test_padded_ids_give_what_each_prompt_gives_alone(model, oracle, side, bos):
    hf = oracle()

    def padded(texts):
        rows = [torch.tensor(hf.tokens(text, bos)) for text in texts]
        return torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_side=side)

    task = Task(padded(CLEAN), padded(CLEAN[::-1]), " she", " he")
    expected = hf.effects(Task(CLEAN, CLEAN[::-1], " she", " he", bos), ["m0"])
    close(circuits.patch(model, task, ["m0"], **QUIET)["m0"], expected.mean())
    # Alone, the one padding token of the last row would pass for a BOS or an EOS.
    assert tokens_of(model, task[2]) == [hf.tokens(CLEAN[2], bos)]


def test_a_real_final_eos_is_no_padding(model):
    with warnings.catch_warnings(action="error"):
        for rows in [[0, 9, 31, 0]], [[0, 9, 31, 0], [0, 9, 32, 0]], [[0, 9, 0], [0, 9, 31, 32]], [[0]]:
            assert tokens_of(model, Task(rows)) == rows
    assert tokens_of(model, Task([[0, 0, 9, 0], [0, 9, 31, 32]])) == [[0, 9, 0], [0, 9, 31, 32]]


@pytest.mark.parametrize(
    ("family", "rows", "kept", "message"),
    [
        (None, torch.tensor([[0, 9, 31, 0]]), [0, 9, 31, 0], "kept as a real EOS"),
        (None, [[0, 9, 31, 0, 0, 0]], [0, 9, 31], "left out as padding"),
        ("bert", [[2, 9, 4, 3, 0, 0]], [2, 9, 4, 3, 0, 0], "run of 0, which would be kept"),
        ("bert", [[0, 0, 2, 9, 4, 3]], [0, 0, 2, 9, 4, 3], "run of 0, which would be kept"),
    ],
)
def test_ids_whose_padding_is_in_doubt_are_refused_unless_meant(model, toy, family, rows, kept, message):
    model = toy(family) if family else model
    with pytest.raises(ValueError, match=message):
        tokens_of(model, Task(rows))
    assert tokens_of(model, Task(rows, as_written=True)) == [kept]


def test_an_encoders_padding_is_left_out_and_slots_stay_on_their_tokens(toy, model):
    with warnings.catch_warnings(action="error", category=UserWarning):
        assert tokens_of(toy("bert"), Task([[2, 9, 4, 3, 1]], None, [9])) == [[2, 9, 4, 3]]
    (pair,) = encode(model, Task([[0, 0, 0, 9, 31]], slots=[{"who": ((4, 5), (4, 5))}], as_written=True))
    assert pair.clean.slots == {"who": range(2, 3)}


@pytest.mark.parametrize(
    ("clean", "corrupt", "answer", "message"),
    [
        ("The nurse said", "The man said ", " she", "the corrupt prompt ends in a space"),
        ("The nurse said ", "The man said ", None, "the clean prompt ends in a space"),
        ("The nurse said", "The man said ", 22, "the corrupt prompt ends in a space"),
        ("The nurse said", "The man said\n", " she", "ends in the white space"),
        ("The nurse\n", "The man said", "she", "no leading space.*The man said"),
    ],
)
def test_stray_spaces_are_refused_in_either_prompt(model, clean, corrupt, answer, message):
    with pytest.raises(ValueError, match=message):
        encode(model, Task([clean], [corrupt], answer and [answer]))


def byte_tokenizer():
    vocabulary = [toys.BOS, *sorted(pre_tokenizers.ByteLevel.alphabet()), "Ġä", "Ġä\xb8"]
    core = Tokenizer(models.BPE({piece: i for i, piece in enumerate(vocabulary)}, [("Ġ", "ä"), ("Ġä", "\xb8")]))
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, bos_token=toys.BOS, eos_token=toys.BOS)


def test_parts_of_characters_are_shown_as_bytes_and_counted_apart(tmp_path):
    tokenizer, text = byte_tokenizer(), "a 中🙂"
    toys.random_model("gpt2", vocab_size=len(tokenizer)).save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    model = circuits.load(tmp_path)
    labels = ["a", " <0xE4><0xB8>", "<0xAD>", *(f"<0x{byte:02X}>" for byte in "🙂".encode())]
    table = circuits.sinks(model, [text], count=len(labels), bos=False, **QUIET).tokens(0, 0)
    assert dict(zip(table["token"], table["count"], strict=True)) == dict.fromkeys(labels, 1)
    assert len(set(circuits.plot_attention(model, text, "a0.h0", bos=False).layout.xaxis2.ticktext)) == len(labels)
    explorer = circuits.explore(
        model, Task([text], ["b 中🙃"], "1", "2"), circuits.Circuit.of(model, ["a0.h0"]), **QUIET
    )
    assert list(explorer.tokens[1:]) == labels


def test_sentencepiece_tokens_get_distinct_labels():
    pieces = ["the", "▁the", "<0xE4>", "<0xB8>", "A", "<0x41>"]
    core = Tokenizer(models.BPE({piece: i for i, piece in enumerate(pieces)}, [], byte_fallback=True))
    core.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    )
    labels = token_labels(transformers.PreTrainedTokenizerFast(tokenizer_object=core), range(7))
    assert labels == ["the", " the", "<0xE4>", "<0xB8>", "A (id 4)", "A (id 5)", "6"]


@pytest.mark.hooked
def test_a_model_without_a_tokenizer_works_with_ids():
    sizes = {"n_layers": 2, "d_model": 16, "n_ctx": 12, "d_head": 8, "d_vocab": 12, "d_vocab_out": 11}
    config = transformer_lens.HookedTransformerConfig(**sizes, act_fn="relu", normalization_type=None, device="cpu")
    with torch.random.fork_rng(devices=[]):
        model = toys.randomised(transformer_lens.HookedTransformer(config))
    clean, corrupt = [3, 0, 11], [4, 0, 11]
    logits = model(torch.tensor([clean, corrupt]))[:, -1].detach()
    differences = logits[:, 3] - logits[:, 4]
    close(circuits.total_effect(model, Task([clean], [corrupt], [3], [4]), **QUIET).mean, differences.diff()[0])
    for task, message in [
        (Task([clean], [corrupt], [11], [4]), "pair 0: the token id 11 is an answer.*0 to 10"),
        (Task([[12]], [corrupt], [3], [4]), "pair 0: the token id 12 is outside"),
        (Task([clean], [corrupt], " she", " he"), "has no tokenizer"),
    ]:
        with pytest.raises(ValueError, match=message):
            circuits.total_effect(model, task, **QUIET)
    assert set(circuits.sinks(model, Task([clean]), count=3, **QUIET).words) == {"3", "0", "11"}
    assert circuits.plot_attention(model, clean, "a0.h0").layout.xaxis2.ticktext == ("3", "0", "11")

    recorder, steps = hooks.record(model, "m1"), []
    with model.hooks(fwd_hooks=[*recorder, ("blocks.1.hook_mlp_out", lambda x, hook: steps.append(x))]):
        model.generate(torch.tensor([[3]]), 4, stop_at_eos=False, do_sample=False, verbose=False)
    close(recorder.result["m1"], torch.cat(steps, 1))
