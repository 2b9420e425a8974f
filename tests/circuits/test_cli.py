import inspect
import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

import circuits
from circuits.cli import inputs, main
from circuits.cli.arguments import parser
from circuits.runs import Stages
from interventions import hooks
from tests.support import toys
from tests.support.oracle import close


@pytest.fixture
def run(folder, tmp_path):
    """Runs a verb on the toy with a known circuit, with its output in `tmp_path / "out"`."""
    pairs = toys.known_task().save(tmp_path / "pairs.json")
    shared = ["--model", str(folder("known")), "--task", str(pairs), "--out", str(tmp_path / "out")]
    return lambda verb, *options: main([verb, *shared, *options])


def test_patch_prints_a_table_and_writes_both_files(run, toy, tmp_path, capsys):
    assert run("patch", "--over", "nodes", "--positions", "who", "--metric", "nie", "--rows", "2") == 0
    expected = circuits.patch(toy("known"), toys.known_task(), "nodes", positions="who", metric="nie")
    close(circuits.read(tmp_path / "out").values, expected.values)
    assert [line.split()[0] for line in capsys.readouterr().out.splitlines()[2:4]] == expected.top(2)
    assert expected.top(1)[0] in (tmp_path / "out/report.html").read_text()
    assert run("greedy", "--size", "2") == 2 and "--overwrite" in capsys.readouterr().err
    assert run("greedy", "--size", "2", "--overwrite") == 0
    assert circuits.read(tmp_path / "out").sites[0] in toys.KNOWN_NODES


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--task", "iio"], "professions, ioi, greater_than"),
        (["--metric", "nei"], "Did you mean 'nie'"),
        (["--over", "a9.h9"], "a0.h0 to a1.h3"),
        (["--model", "/no/such/model"], "such as gpt2"),
        (["--dtype", "int8"], "float32, float64"),
        (["--device", "abacus"], "Try 'cpu'"),
        (["--words", "words.json"], "belongs to --task professions"),
        (["--out", "/dev/null/out"], "Cannot write in"),
    ],
)
def test_bad_input_is_a_message_and_no_traceback(run, capsys, options, message):
    assert run("patch", *options) == 2
    assert message in capsys.readouterr().err


def test_help_imports_nothing_heavy():
    output = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "circuits", "--help"], capture_output=True, text=True
    )
    assert "patch" in output.stdout and "torch" not in output.stderr


@pytest.mark.parametrize(
    ("verb", "options", "cut"),
    [
        ("attribute", "--over edges --steps 3", "--cut 4"),
        ("acdc", "--threshold 0.1 --prefilter 20", ""),
        ("prune", "--size 4 --steps 30 --validation 0.25 --patience 2", ""),
        ("nested", "--steps 60 --metric kl --lr 0.2", "--cut 4"),
        ("discover", "--size 4 --steps 10 --swaps 1", ""),
    ],
)
def test_a_circuit_from_any_verb_is_evaluated(run, tmp_path, verb, options, cut):
    assert run(verb, *options.split()) == 0
    assert sorted(path.name for path in (tmp_path / "out").iterdir()) == ["report.html", "results.json"]
    found = ["--circuit", str(tmp_path / "out"), "--out", str(tmp_path / "checked")]
    assert run("evaluate", *found, "--metric", "kl", *cut.split()) == 0
    assert circuits.read(tmp_path / "checked").mean < 1e-3


def commands(of):
    """Each verb and each study, with its parser."""
    for name, command in next(action for action in of._actions if isinstance(action.choices, dict)).choices.items():
        yield from commands(command) if name == "study" else [(name, command)]


@pytest.mark.parametrize("verb", [verb for verb, _ in commands(parser()) if verb != "check"])
def test_the_help_gives_the_defaults_of_the_function(verb):
    if verb in ("bias", "continual", "core", "reserve"):
        function = getattr(circuits.studies, verb).run
    else:
        function = getattr(
            circuits, {"nested": "nested_masks", "graph": "attribution_graph"}.get(verb, verb.replace("-", "_"))
        )
    parameters, compared = inspect.signature(function).parameters, 0
    for action in dict(commands(parser()))[verb]._actions:
        stated = re.search(r"\(default: ([^),]+)|([^ ]+) \(default\)", action.help)
        if not stated or action.dest not in parameters or parameters[action.dest].default is inspect.Parameter.empty:
            continue
        if action.dest == "chat":  # the command decides that itself, from --prefill
            continue
        said, default = stated[1] or stated[2], parameters[action.dest].default
        if default is None:  # it follows from the task, the circuit or the preset, which the help says in words
            assert " " in said or action.dest not in ("metric", "positions", "source"), action.dest
        elif isinstance(default, bool):
            assert said == ("yes" if default else "no"), action.dest
        elif isinstance(default, tuple):
            assert said in ("all", " ".join(default)), action.dest
        else:
            assert type(default)(said) == default, action.dest
        compared += 1
    assert compared


def test_the_hypothesis_tests_have_a_command(run, toy, tmp_path, capsys):
    model, task = toy("known"), toys.known_task()
    scores = circuits.attribute(model, task, "edges", steps=3)
    options = ["--circuit", str(scores.save(tmp_path / "scores.json")), "--references", "29"]
    options += ["--tests", "sufficiency", "necessity"]
    assert run("hypothesis-tests", *options) == 2 and "Give its size with --cut" in capsys.readouterr().err
    assert run("hypothesis-tests", *options, "--cut", "4") == 0
    tests = circuits.hypothesis_tests(model, task, scores.circuit(4), tests=["sufficiency", "necessity"], references=29)
    assert circuits.read(tmp_path / "out").to_frame().equals(tests.to_frame())


@pytest.mark.parametrize(
    "command",
    ["evaluate", "evaluate --cut 3", "hypothesis-tests --cut 3 --tests equivalence", "explore --sizes 3 --describe 0"],
)
def test_a_check_takes_its_defaults_from_the_task_and_the_circuit(run, toy, tmp_path, command):
    known = toys.known_task()
    task = circuits.Task(known.clean, known.corrupt, known.answers)
    scores = circuits.attribute(toy("known"), task, "nodes", source="mean", positions="last")
    files = ["--task", str(task.save(tmp_path / "task.json")), "--circuit", str(scores.save(tmp_path / "scores.json"))]
    assert run(*command.split(), *files) == 0
    checked = circuits.read(tmp_path / "out")
    assert (checked.metric, checked.source, checked.settings["positions"]) == ("log_prob", "mean", "last")


def test_from_a_spreadsheet_without_spaces_to_an_exported_circuit(run, tmp_path, capsys):
    task = toys.known_task()
    frame = task.to_frame().map(str.strip)
    frame.assign(clean=frame["clean"] + " ").to_excel(tmp_path / "typed.xlsx")
    typed, exported = ["--task", str(tmp_path / "typed.xlsx"), "--spaced"], tmp_path / "circuit.json"
    assert run("attribute", *typed, "--part", "train", "--over", "edges", "--steps", "3", "--seed", "4") == 0
    check = [*typed, "--part", "test", "--circuit", str(tmp_path / "out"), "--out", str(tmp_path / "checked")]
    assert run("evaluate", *check, "--export", str(exported)) == 2 and "--cut" in capsys.readouterr().err
    assert run("evaluate", *check, "--export", "circuit.doc") == 2 and ".graphml" in capsys.readouterr().err
    assert run("evaluate", *check, "--export", str(exported), "--cut", "4") == 0
    assert set(circuits.Circuit.from_mib(exported)) == toys.KNOWN_EDGES
    halves = circuits.Task(task.clean, task.corrupt, task.answers, task.wrong_answers).split()
    assert [circuits.read(tmp_path / name).task_hash for name in ("out", "checked")] == [h.digest for h in halves]


def test_diffmask_and_the_curve_of_a_mib_file(run, toy, tmp_path):
    assert run("diffmask", "--size", "1", "--steps", "40") == 0
    assert circuits.read(tmp_path / "out").mask.nodes[0] in toys.KNOWN_NODES
    path = circuits.attribute(toy("known"), toys.known_task(), "edges").to_mib(tmp_path / "importances.json")
    assert run("evaluate", "--circuit", str(path), "--overwrite") == 0
    assert circuits.read(tmp_path / "out").size_for(0.9) <= 11


@pytest.mark.parametrize("name", ["report.html", "circuit.graphml", "table.csv"])
def test_a_command_is_repeated_after_any_failed_write(run, toy, tmp_path, monkeypatch, capsys, name):
    found = circuits.Circuit.of(toy("known"), toys.KNOWN_EDGES).save(tmp_path / "found.json")
    options = ["--circuit", str(found), "--table", str(tmp_path / "table.csv")]
    options += ["--export", str(tmp_path / "circuit.graphml")]
    with monkeypatch.context() as patch:
        fill_the_disk_at(patch, name)
        assert run("evaluate", *options) == 2 and "No space left" in capsys.readouterr().err
    kept = circuits.read(tmp_path / "out").mean
    assert run("evaluate", *options, "--metric", "kl") == 2 and "results.json exists" in capsys.readouterr().err
    assert run("evaluate", *options) == 0 and circuits.read(tmp_path / "out").mean == kept
    assert sorted(path.name for path in (tmp_path / "out").iterdir()) == ["report.html", "results.json"]
    assert (tmp_path / "table.csv").exists() and (tmp_path / "circuit.graphml").exists()
    assert run("evaluate", *options) == 2 and "results.json exists" in capsys.readouterr().err


def fill_the_disk_at(patch, name):
    replace = Path.replace

    def failing(self, target):
        if Path(target).name == name:
            raise OSError(28, "No space left on device")
        return replace(self, target)

    patch.setattr(Path, "replace", failing)


def test_a_study_is_repeated_after_a_failed_write(model, tmp_path, monkeypatch):
    result = circuits.Circuit.of(model, ["input->logits"])
    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space left"):
        fill_the_disk_at(patch, "results.json")
        Stages(tmp_path, overwrite=False).finish(result)
    Stages(tmp_path, overwrite=False).finish(result)
    assert circuits.read(tmp_path) == result


def test_a_table_too_long_for_excel_is_refused_before_the_work(run, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("circuits.tasks.spreadsheets._MOST_ROWS", 20)
    assert run("attribute", "--over", "edges", "--table", str(tmp_path / "edges.xlsx")) == 2
    assert "an Excel sheet holds 20" in capsys.readouterr().err and not list((tmp_path / "out").iterdir())


def test_a_pt_file_is_evaluated_and_cut(run, toy, tmp_path):
    scores = circuits.patch(toy("known"), toys.known_task(), "edges")
    path, exported = scores.circuit(8).to_mib(tmp_path / "circuit.pt"), tmp_path / "cut.pt"
    assert run("evaluate", "--circuit", str(path), "--cut", "4", "--export", str(exported)) == 0
    assert set(circuits.Circuit.from_mib(exported)) == toys.KNOWN_EDGES


def test_spaced_takes_the_words_and_not_another_tokenizers_ids(run, tmp_path):
    task = toys.known_task()
    frame = task.to_frame().map(str.strip)
    frame.assign(answers_idx=5000, wrong_answers_idx=5001).to_csv(tmp_path / "both.csv")
    assert run("patch", "--task", str(tmp_path / "both.csv"), "--spaced") == 0
    expected = circuits.Task(task.clean, task.corrupt, task.answers, task.wrong_answers)
    assert circuits.read(tmp_path / "out").task_hash == expected.digest


def test_behaviour_writes_the_pairs_that_pass(run, tmp_path, capsys):
    task = circuits.Task(
        ["The nurse said that"] * 3, "The man said that", [" she", " it", " he"], [" he", " he", " it"]
    )
    options, table, saved = ["--task", str(task.save(tmp_path / "own.json"))], tmp_path / "a.csv", tmp_path / "b.json"
    assert run("behaviour", *options, "--passing", str(table)) == 0 and "accuracy 66.7%" in capsys.readouterr().out
    assert circuits.Task.read(table) == circuits.read(tmp_path / "out").passing() == task[:2]
    assert run("behaviour", *options, "--passing", str(saved), "--require", "top", "flips", "--overwrite") == 0
    assert circuits.Task.read(saved) == task[0]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--prefill The --task ioi", "--prefill belongs to a task from a file"),
        ("--require top", "Give --passing"),
        ("--passing kept.csv", "would lose this task's slots"),
        ("--group", "--part or --validation"),
    ],
)
def test_behaviour_refuses_options_that_do_not_fit(run, capsys, monkeypatch, tmp_path, options, message):
    monkeypatch.chdir(tmp_path)
    assert run("behaviour", *options.split()) == 2 and message in capsys.readouterr().err


def test_from_unpaired_questions_to_held_out_halves_of_a_chat_task(run, chat_folder, chat_model, tmp_path):
    prompts, answers = [f"The {word}" for word in toys.FEMALE + toys.MALE], [" she"] * 4 + [" he"] * 4
    rows = "".join(f"{prompt},{answer.strip()},x\n" for prompt, answer in zip(prompts, answers, strict=True))
    (tmp_path / "own.csv").write_text(f"prompt,answer,note\n{rows}")
    options = ["--task", str(tmp_path / "own.csv"), "--model", str(chat_folder), "--chat", "--prefill", "he said"]
    assert run("behaviour", *options, "--spaced", "--pair-up", "--part", "test", "--seed", "3") == 0
    _, test = circuits.pair_up(chat_model, prompts, answers, prefill="he said").split()
    assert circuits.read(tmp_path / "out").task_hash == test.digest


def test_a_file_that_looks_mistaken_is_used_only_as_written(run, tmp_path, capsys):
    (path := tmp_path / "own.csv").write_text("clean,corrupt,answers,wrong_answers\nThe nurse,The man,she,he\n")
    assert run("behaviour", "--task", str(path)) == 2 and "--as-written" in capsys.readouterr().err
    assert run("behaviour", "--task", str(path), "--as-written") == 0


@pytest.mark.parametrize("name", ["professions", "agreement"])
def test_the_parts_of_a_built_in_task_share_no_prompt_at_any_seed(name):
    train, test = (
        inputs.task({"verb": "patch", "task": name, "part": part, "n": 700, "seed": seed})
        for seed, part in enumerate(["train", "test"])
    )
    assert len(test) == 700 and not {*test.clean} & {*train.clean, *train.corrupt}


def test_the_verbs_that_explain(run, toy, tmp_path, capsys):
    model, task = toy("known"), toys.known_task()
    assert run("logit-attribution", "--over", "heads") == 0
    close(circuits.read(tmp_path / "out").values, circuits.logit_attribution(model, task, "heads").values)
    assert run("logit-lens", "--overwrite") == 0
    close(circuits.read(tmp_path / "out").logit_diff, circuits.logit_lens(model, task).logit_diff)
    assert run("describe", "--site", "a1.h2", "--positions", "last", "--overwrite") == 0
    expected = circuits.describe(model, task, "a1.h2", positions="last")
    close(circuits.read(tmp_path / "out").per_pair, expected.per_pair)
    assert expected.notes()[0] in " ".join(capsys.readouterr().out.split())


def test_generate_steers_by_the_direction_of_a_task(folder, toy, tmp_path, capsys):
    model, task, prompts = toy("llama"), toys.mixed_task(), ["The nurse said", "The old man said that"]
    (tmp_path / "prompts.txt").write_text("\n".join(prompts))
    command = ["generate", "--model", str(folder("llama")), "--texts", str(tmp_path / "prompts.txt")]
    command += ["--max-new-tokens", "3", "--out", str(tmp_path / "out"), "--overwrite"]
    pairs, vector = ["--task", str(task.save(tmp_path / "pairs.json"))], circuits.direction(model, task, "r1")
    found = []
    for options, changes in [
        ([], []),
        (["--steer", "r1", "--scale", "9", *pairs], hooks.steer(model, "r1", vector, 9)),
        (
            ["--project-out", "r1", "--ablate", "m1", *pairs],
            hooks.ablate(model, "m1") + hooks.project_out(model, "r1", vector),
        ),
    ]:
        assert main(command + options) == 0
        found.append(circuits.read(tmp_path / "out").log_probs)
        close(found[-1], circuits.generate(model, prompts, changes, 3).log_probs)
    assert not found[0].allclose(found[1]) and not found[0].allclose(found[2])
    for options, message in (["--steer", "r1"], "Give --task"), (["--scale", "2"], "--steer"), (pairs, "--steer or"):
        assert main(command + options) == 2 and message in capsys.readouterr().err


def test_graph_writes_a_graph_its_checked_report_and_neuronpedias_file(folder, toy, tmp_path, capsys):
    (prompt := tmp_path / "prompt.txt").write_bytes(b"The nurse said that\r\n")
    command = ["graph", "--model", str(folder("gpt2")), "--prompt-file", str(prompt), "--out", str(tmp_path / "out")]
    command += ["--target", " she", "--against", " he", "--max-nodes", "20", "--check", "3", "--size", "5"]
    assert main(command) == 0
    expected = circuits.attribution_graph(toy("gpt2"), "The nurse said that", targets=[(" she", " he")], max_nodes=20)
    close(circuits.read(tmp_path / "out").influence, expected.influence)
    for text in capsys.readouterr().out, (tmp_path / "out/report.html").read_text("utf-8"):
        assert expected.top(1)[0] in text and "3 real ablations" in text
    assert len(json.loads((tmp_path / "out/neuronpedia.json").read_text())["nodes"]) == len(expected.prune(size=5))
    assert main(command) == 2 and "--overwrite" in capsys.readouterr().err
    assert main(["graph", "--prompt", "a", "--against", "b"]) == 2 and "needs --targets" in capsys.readouterr().err
