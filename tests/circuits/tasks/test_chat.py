"""Chat tasks give the model exactly what its own template writes, and `tokenize` shows that."""

import json

import numpy as np
import pandas as pd
import pytest
import torch

import circuits
from circuits import Task
from circuits.tasks.conversations import template_settings, templated
from interventions import hooks
from interventions.core.errors import UnsupportedModel
from tests.support import toys
from tests.support.oracle import Oracle, close


def turns(*texts, system=None):
    messages = [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(texts)]
    return [{"role": "system", "content": system}] * (system is not None) + messages


def chat_task():
    """The template's own text has " nurse" too."""
    return Task.from_template(
        ["The {who} ran", turns("The {who} went", "she", "The old {place}", system="The king"), " The {who} "],
        [{"who": "nurse"}, {"who": "registered nurse", "place": "Paris"}, {"who": "pilot"}],
        [{"who": "old man"}, {"who": "king"}, {"who": "queen"}],
        [" she", " she", " he"],
        [" he", " he", " she"],
        prefill=["The {who} said", "she said that", "The {who} said that"],
    )


@pytest.fixture(scope="module")
def truth(chat_folder):
    return Oracle(chat_folder)


def expected_ids(tokenizer, prompt, prefill):
    messages = turns(prompt) if isinstance(prompt, str) else prompt
    ids = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=True)["input_ids"]
    return ids + tokenizer.encode(prefill, add_special_tokens=False)


def test_tokens_and_scores_are_those_of_hugging_face(chat_model, truth, engine):
    task = chat_task()
    clean = [expected_ids(truth.tokenizer, *prompt) for prompt in zip(task.clean, task.prefill, strict=True)]
    corrupt = [expected_ids(truth.tokenizer, *each) for each in zip(task.corrupt, task.corrupt_prefill, strict=True)]
    tokens = circuits.tokenize(chat_model, task)
    for ours, theirs in (tokens.clean, clean), (tokens.corrupt, corrupt):
        assert [row[mask > 0].tolist() for row, mask in zip(ours.ids, ours.attention_mask, strict=True)] == theirs
        assert all(ids.count(0) == 1 for ids in theirs)
    effects = [
        truth.logit_diff(truth.logits(b), task, i) - truth.logit_diff(truth.logits(a), task, i)
        for i, (a, b) in enumerate(zip(clean, corrupt, strict=True))
    ]
    close(circuits.total_effect(chat_model, task, engine=engine).per_pair[:, 0], effects)

    where = clean[2].index(toys.VOCABULARY.index(" pilot"))
    patched = truth.interchanged(clean[2], corrupt[2], ["m0"], [where])
    effect = truth.logit_diff(patched, task, 2) - truth.logit_diff(truth.logits(clean[2]), task, 2)
    close(circuits.patch(chat_model, task, "m0", positions="who", engine=engine).per_pair[2, 0], effect)


def test_slots_are_found_by_place_and_not_by_their_words(chat_model):
    tokens = circuits.tokenize(chat_model, chat_task())
    assert tokens.clean.line(0) == r"<s>|13| nurse|.|52|The|{who: nurse}| ran|.|01|\n|The|{who_2: nurse}| said"
    assert tokens.corrupt.line(0).endswith(r"The|{who: old| man}| ran|.|01|\n|The|{who_2: old| man}| said")
    frame = tokens.to_frame().query("pair == 1 and prompt == 'clean' and slot != ''")
    assert list(zip(frame["token"], frame["slot"], strict=True)) == [
        (" registered", "who"),
        (" nurse", "who"),
        (" Paris", "place"),
        (" that", "last"),
    ]
    assert "wrong   | he|" in repr(tokens)


def test_random_slots_cover_their_own_words(chat_model):
    rng, words = np.random.default_rng(0), [*toys.FEMALE, *toys.MALE]
    for _ in range(20):
        values = {name: " " + " ".join(rng.choice(words, rng.integers(1, 3))) for name in "abcd"}
        texts = ["The{a}" + " " * rng.integers(2), "he{b}", "\n" * rng.integers(2) + "The nurse{c}"]
        task = Task.from_template(turns(*texts), [values], prefill="The{d}")
        frame = circuits.tokenize(chat_model, task).to_frame()
        assert {name: "".join(frame["token"][frame["slot"].str.startswith(name)]) for name in values} == values


@pytest.mark.parametrize("chat", [False, True])
def test_the_tensors_give_hook_functions_the_methods_numbers(chat_model, chat):
    task = chat_task()[1:] if chat else toys.mixed_task()
    tokens = circuits.tokenize(chat_model, task)
    clean, corrupt = tokens.clean, tokens.corrupt

    def margins(prompts, fwd):
        logits = chat_model.run_with_hooks(prompts.ids, attention_mask=prompts.attention_mask, fwd_hooks=fwd)
        last = logits[prompts.slots["last"]].detach()
        return (last.gather(1, tokens.answers[:, None]) - last.gather(1, tokens.wrong_answers[:, None]))[:, 0]

    recorder = hooks.record(chat_model, "m1", tokens=corrupt.ids)
    margins(corrupt, recorder)
    patch = hooks.patch(chat_model, "m1", recorder.result, positions="last", tokens=clean.ids)
    ablate = hooks.ablate(chat_model, "m0", positions=clean.slots["who"])
    for fwd, site, options in (
        (patch, "m1", {"positions": "last"}),
        (ablate, "m0", {"positions": "who", "source": "zero"}),
    ):
        expected = circuits.patch(chat_model, task, site, **options).per_pair[:, 0]
        close(margins(clean, fwd) - margins(clean, []), expected)


def test_texts_alone_are_tokenised_and_long_answers_have_no_single_id(chat_model):
    assert circuits.tokenize(chat_model, "The man").clean.labels == [["<s>", "The", " man"]]
    assert circuits.tokenize(chat_model, ["The man"], chat=True).clean.labels[0][-3:] == [".", "01", "\n"]
    with pytest.raises(ValueError, match=r"\| New\| York\|, which is not one token"):
        _ = circuits.tokenize(chat_model, Task(["The man"], answers=" New York")).answers


@pytest.mark.parametrize("suffix", [".json", ".csv", ".xlsx"])
@pytest.mark.parametrize("prefilled", [False, True])
def test_a_chat_task_is_saved_and_reopened(tmp_path, suffix, prefilled):
    full, path = chat_task(), tmp_path / f"task{suffix}"
    if prefilled:
        options = {"prefill": full.prefill, "corrupt_prefill": full.corrupt_prefill}
        task = full if suffix == ".json" else Task(full.clean, full.corrupt, " she", **options)
    else:
        task = Task(["The man"], ["The king"], "she", chat=True)
    again = Task.read(task.save(path) if suffix == ".json" else task.to_table(path))
    assert again == task and again.chat and again.digest == task.digest


def test_messages_and_prefills_are_read_as_people_write_them(tmp_path):
    messages = turns("The man", system="The king")
    expected = Task([messages], None, " he", prefill="The")
    record = {"messages": messages, "Prefill": "The", "answer": " he"}
    files = {
        "one.jsonl": json.dumps(record),
        "list.json": json.dumps([record]),
        "settings.json": json.dumps({"prefill": "The", "prompts": [{"clean": messages, "answers": " he"}]}),
        "columns.json": json.dumps({"chat": True, "prefill": "The", "clean": [messages], "answers": [" he"]}),
        "pandas.csv": pd.DataFrame([record]).to_csv(),
    }
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    pd.DataFrame([record]).to_parquet(tmp_path / "frame.parquet")
    for path in tmp_path.iterdir():
        assert Task.read(path) == expected, path.name
    with pytest.raises(ValueError, match="prefills of its own"):
        Task.read(tmp_path / "pandas.csv", prefill="he")
    assert Task.read(pd.DataFrame({"prompt": ["a"], "answer": ["b"], "chat": [True]})).chat
    with pytest.raises(ValueError, match="looks like messages"):
        Task.read(pd.DataFrame({"prompt": ['[{"role": "user", "content": "a"']}))


def test_parts_of_a_chat_task_keep_their_prefills(chat_model):
    task = chat_task()
    whole = circuits.tokenize(chat_model, task)
    assert circuits.tokenize(chat_model, task[2]).corrupt.line(0) == whole.corrupt.line(2)
    assert circuits.tokenize(chat_model, task.swapped()).clean.line(0) == whole.corrupt.line(0)
    assert task.swapped().swapped() == task
    assert sorted(text for part in task.split(1) for text in part.corrupt_prefill) == sorted(task.corrupt_prefill)
    spaced = Task(["a ", "b"], None, ["x", "y"], prefill=["It is ", ""]).spaced()
    assert spaced == Task(["a ", "b"], None, [" x", "y"], prefill=["It is", ""])


def test_digests_and_checkpoints_tell_chat_tasks_apart(chat_model, tmp_path, monkeypatch):
    kinds = [{}, {"chat": True}, {"prefill": "The"}, {"prefill": "The", "corrupt_prefill": "he"}]
    tasks = [Task(["The man"], ["The queen"], " he", " she", **options) for options in kinds]
    assert len({task.digest for task in tasks}) == 4 and tasks[0] != tasks[1]
    assert tasks[0].digest == "72c74eb7ba843d76"  # as in the first release
    circuits.total_effect(chat_model, tasks[2], checkpoint=(path := tmp_path / "c.json"))
    with pytest.raises(ValueError, match="its task_hash"):
        circuits.total_effect(chat_model, tasks[3], checkpoint=path)
    monkeypatch.setattr(chat_model.tokenizer, "chat_template", "{{ messages[0].content }}.")
    with pytest.raises(ValueError, match="its template_hash"):
        circuits.total_effect(chat_model, tasks[2], checkpoint=path)


def test_a_template_does_not_write_the_eos_that_stands_in_for_a_missing_bos(chat_model, monkeypatch):
    monkeypatch.setitem(chat_model.tokenizer.init_kwargs, "bos_token", None)
    assert circuits.tokenize(chat_model, "The man", chat=True).clean.labels[0][0] == "13"


def test_a_model_without_a_template_is_refused(model):
    with pytest.raises(UnsupportedModel, match="has no chat template"):
        circuits.patch(model, chat_task())


def test_a_chat_is_not_scored_as_a_plain_sentence(chat_model):
    with pytest.raises(ValueError, match="cannot be scored as sentences"):
        circuits.evals.minimal_pairs(chat_model, Task(["The man"], None, " he", " she", prefill="The king said"))


def test_a_slot_that_the_template_drops_is_refused(chat_model, monkeypatch):
    monkeypatch.setattr(chat_model.tokenizer, "chat_template", "{{ messages[-1].content }}.")
    with pytest.raises(ValueError, match=r"pair 1.*drops or rewrites"):
        circuits.tokenize(chat_model, chat_task())


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: Task([turns("a", "b")]), "ends with a message of the assistant"),
        (lambda: Task([[{"from": "human", "value": "a"}]]), "list of messages such as"),
        (lambda: Task([[{"role": "User", "content": "a"}]]), "role 'User'"),
        (lambda: Task(turns("a")), "each prompt may be a list of messages"),
        (lambda: Task([[1, 2]], chat=True), "give the user's turn as text"),
        (lambda: Task(["a"], chat=False, prefill="b"), "only a chat task"),
        (lambda: Task(["a", "b"], prefill=["c"]), "2 clean prompts but 1 prefill"),
        (lambda: Task(["a"], prefill=[3]), "pair 0: prefill is 3"),
        (lambda: Task(["a"], corrupt_prefill="b"), "no corrupt prompts"),
        (lambda: Task.from_template("{a}", [{"a": "x"}], prefill='{"b": '), "For a brace itself"),
        (lambda: Task([[{"role": "tool", "content": "a"}]]), r"pair 0.*refuses these messages \(no tools"),
    ],
)
def test_bad_chat_tasks_are_refused(chat_model, build, message):
    with pytest.raises(ValueError, match=message):
        circuits.tokenize(chat_model, build())


@pytest.mark.parametrize(
    ("answer", "prefill", "message"),
    [
        (" he", "", "first word of the assistant's turn"),
        ("he", "she said", "no leading space"),
        (" he", "she said ", "prefill ends in a space"),
        (" he", "The man said", "repeats 'man'"),
    ],
)
def test_mistakes_around_the_prefill_are_refused(chat_model, answer, prefill, message):
    with pytest.raises(ValueError, match=message):
        circuits.tokenize(chat_model, Task(["The man "], ["The queen"], answer, prefill=prefill))


def test_a_role_is_refused_unless_the_template_knows_it(chat_model, monkeypatch):
    task = Task([[{"role": "human", "content": "The man"}]])
    monkeypatch.setattr(chat_model.tokenizer, "chat_template", "{{ messages[0].role }}: {{ messages[0].content }}")
    with pytest.raises(ValueError, match="does not know the role 'human'"):
        circuits.tokenize(chat_model, task)
    template = "{% if messages[0].role == 'human' %}{{ messages[0].content }}{% endif %}"
    monkeypatch.setattr(chat_model.tokenizer, "chat_template", template)
    assert circuits.tokenize(chat_model, task).clean.labels == [["The", " man"]]


def test_a_template_gets_the_same_date_every_day(chat_model, monkeypatch):
    tokenizer, messages = chat_model.tokenizer, turns("The man")
    assert set(template_settings(tokenizer)) == {"template_hash"}
    asks = """{% if strftime_now is defined %}{{ strftime_now("%d %b %Y") }}, {{ strftime_now('%A') }}{% endif %}"""
    monkeypatch.setattr(tokenizer, "chat_template", asks)
    assert templated(tokenizer, messages) == "26 Jul 2024, Friday"
    assert template_settings(tokenizer)["template_date"] == "2024-07-26"
    monkeypatch.setattr(tokenizer, "chat_template", "{% set layout = '%Y' %}{{ strftime_now(layout) }}")
    with pytest.raises(ValueError, match="would change daily"):
        templated(tokenizer, messages)


def test_tokens_are_made_on_the_models_device(chat_model):
    with torch.device("meta"):
        tokens = circuits.tokenize(chat_model, chat_task())
        assert not any(x.is_meta for x in (tokens.answers, tokens.clean.ids, *tokens.clean.slots.values()))
