import copy
import warnings

import pytest
from tokenizers import AddedToken

import circuits
from circuits import Task
from circuits.tasks.encoding import encode
from tests.support import toys


def pieces(tokens):
    return [toys.VOCABULARY[token] for token in tokens]


def test_exactly_one_bos_or_none_whatever_the_tokenizer_adds(any_model):
    for pair in encode(any_model, Task(["The man", "<s>The man", "<s><s>The man"])):
        assert pieces(pair.clean.tokens) == ["<s>", "The", " man"]
    (pair,) = encode(any_model, Task(["The man"], ["The king"], [" New York"], bos=False))
    assert (pieces(pair.corrupt.tokens), pieces(pair.answers[0])) == (["The", " king"], [" New", " York"])


def test_slots_meet_slots_when_several_change_length(model):
    task = Task.from_template(
        "The {a} said the {b} ran", [{"a": "old man", "b": "king"}], [{"a": "nurse", "b": "young queen"}]
    )
    (pair,) = encode(model, task)
    source = pieces(pair.corrupt.tokens)
    assert (
        "".join(source[pos] for pos in pair.clean.aligned_to(pair.corrupt)) == "<s>The nurse nurse said the queen ran"
    )
    assert pair.clean.slots == {"a": range(2, 4), "b": range(6, 7)}


@pytest.mark.parametrize(
    ("prompt", "answer", "wrong", "message"),
    [
        ("The nurse said that", "she", " he", "no leading space.*Write ' she'"),
        ("The nurse said that ", "she", "he", "ends in a space"),
        ("The nurse said that", " she", " she", "the same tokens"),
    ],
)
def test_answers_that_erase_the_signal_are_refused_unless_meant(model, tmp_path, prompt, answer, wrong, message):
    task, meant = (Task([prompt], None, [answer], [wrong], as_written=as_written) for as_written in (False, True))
    with pytest.raises(ValueError, match=f"pair 0: .*{message}.*as_written=True"):
        encode(model, task)
    with pytest.raises(ValueError, match=message):
        circuits.evals.minimal_pairs(model, task)
    (pair,) = encode(model, Task.read(meant[:1].save(tmp_path / "task.json")))
    assert list(pair.answers[0]) == model.tokenizer.encode(answer, add_special_tokens=False)
    assert meant.digest == task.digest  # so that a checkpoint from either resumes


def test_a_set_may_hold_both_spellings_and_bare_prompts_may_end_anyhow(model):
    (pair,) = encode(model, Task(["The nurse said"], None, [[" she", "she"]]))
    assert len(pair.answers) == 2
    assert len(encode(model, Task(["The nurse ", "The\xa0man"]))) == 2


def test_the_rest_of_a_number_needs_no_space(model):
    with warnings.catch_warnings(action="error"):
        (pair,) = encode(model, Task(["The 13"], None, ["52"], ["01"]))
    assert pieces(pair.answers[0]) == ["52"]


def test_what_the_model_cannot_run_names_the_pair(model):
    with pytest.raises(ValueError, match=r"pair 1: 33 tokens \(<s>\| man.*context of 32"):
        encode(model, Task(["The", " man" * 31], None, [" he", " New York"]))
    with pytest.raises(ValueError, match="pair 0: the token id 999"):
        encode(model, Task(["The"], None, [999]))


def test_a_classifiers_text_is_cut_only_if_asked(folder):
    model = circuits.load(folder("bert-classifier"), labels=["yes", "no", "maybe"])
    texts = circuits.Labelled(["he said", "he said " * 600], ["yes", "no"])
    with pytest.raises(ValueError, match=r"text 1 of task .* pass max_length="):
        circuits.tasks.for_classifier(model, texts)
    assert len(circuits.tasks.for_classifier(model, texts, 8).clean[1]) == 8


def test_an_answer_at_a_mask_needs_its_space_where_the_tokenizer_keeps_spaces(toy, monkeypatch):
    model, prompts = toy("bert"), ["The nurse said [MASK] ran"]
    assert encode(model, Task(prompts, None, "she"))[0].answers == encode(model, Task(prompts, None, " she"))[0].answers
    roberta_like = copy.deepcopy(model.tokenizer)
    roberta_like.add_tokens(AddedToken(" she", normalized=False))
    monkeypatch.setattr(model, "tokenizer", roberta_like)
    with pytest.raises(ValueError, match=r"pair 0: the answer 'she' has no leading space.*at the mask"):
        encode(model, Task(prompts, None, "she"))
