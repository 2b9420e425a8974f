import copy
import shutil
from dataclasses import replace

import pytest
import torch
import transformers
from torch import nn

import circuits
from circuits.cli import main
from circuits.continual import METHODS, Learner, Prescale, Settings, learn, methods, read_sequence
from circuits.continual.learner import Example
from circuits.results.base import unmeasured
from circuits.studies import continual
from circuits.tuning.weights import Recipe, fit
from tests.support import toys
from tests.support.oracle import close
from tests.support.sequences import TASKS, resumed
from tests.support.tiers import slow

QUICK = Settings(Recipe(0.01, 2, 8), Recipe(0.01, 3, 8), max_length=16, memory=8)


@pytest.mark.parametrize("corrected", [True, False])
def test_fit_is_adamw_as_written_out(corrected):
    generator = torch.Generator().manual_seed(0)
    x, y = torch.randn(6, 3, generator=generator).double(), torch.randn(6, 1, generator=generator).double()
    ours, batches = nn.Linear(3, 1).double(), []
    theirs = copy.deepcopy(ours)

    def loss(indices, rng):
        batches.append(indices)
        yield (ours(x[indices]) - y[indices]).square().mean()

    recipe = Recipe(0.1, 3, 4, weight_decay=0.3, warmup=0.3, clip=0.5, eps=0.01, bias_correction=corrected)
    fit(ours, loss, recipe.batches(range(6)), recipe)
    assert all(sorted([*a, *b]) == [*range(6)] for a, b in zip(batches[::2], batches[1::2], strict=True))
    moments = [[0, 0], [0, 0]]
    for step, (indices, lr) in enumerate(zip(batches, [0.05, 0.1, 0.1, 0.075, 0.05, 0.025], strict=True), 1):
        gradients = torch.autograd.grad((theirs(x[indices]) - y[indices]).square().mean(), [*theirs.parameters()])
        scale = min(1, 0.5 / torch.cat([g.flatten() for g in gradients]).norm())
        for p, g, m, decay in zip(theirs.parameters(), gradients, moments, (0.3, 0), strict=True):
            m[:] = 0.9 * m[0] + 0.1 * scale * g, 0.999 * m[1] + 0.001 * (scale * g) ** 2
            first, second = (m[0] / (1 - 0.9**step), m[1] / (1 - 0.999**step)) if corrected else m
            p.data = p.data * (1 - lr * decay) - lr * first / (second.sqrt() + 0.01)
    close(ours.weight.detach(), theirs.weight.detach(), 1e-5)
    close(ours.bias.detach(), theirs.bias.detach(), 1e-5)


def test_prescale_is_its_formula_and_starts_as_the_mean():
    generator = torch.Generator().manual_seed(0)
    hidden, tokens = torch.randn(1, 5, 8, generator=generator), torch.tensor([[2, 9, 7, 3, 1]])
    classes, inputs, h = nn.Linear(8, 3), (hidden, tokens, tokens != 1), hidden[0, :4]
    with torch.no_grad():
        for pooling in "learned", "uniform":
            close(Prescale(classes, pooling).eval()(*inputs)[0], classes(h.mean(0)))
        close(Prescale(classes, "sink", [2, 3]).eval()(*inputs)[0], classes(h[[0, 3]].mean(0)))
        head = Prescale(classes).eval()
        head.weight.normal_(generator=generator), head.bias.normal_(generator=generator)
        attention = (classes.weight @ (h @ head.weight.T + head.bias).T / 8**0.5).softmax(1)
        close(head(*inputs)[0], (classes.weight * (attention @ h)).sum(1) + classes.bias)


def test_agem_removes_only_a_conflict():
    for gradient, expected in ([1.0, -2.0], [1.5, -1.5]), ([1.0, 2.0], [1.0, 2.0]):
        parameters = [nn.Parameter(torch.zeros(1)) for _ in gradient]
        for parameter, value in zip(parameters, gradient, strict=True):
            parameter.grad = torch.tensor([value])
        methods.remove_conflict(parameters, [torch.ones(1), torch.ones(1)])
        assert [float(parameter.grad) for parameter in parameters] == expected


@pytest.mark.parametrize(
    ("kind", "names"),
    [("bert", [name for name in METHODS if not METHODS[name].comparator]), ("roberta", ["finetune", "prescale"])],
)
@pytest.mark.slow
def test_every_method_learns_each_task_in_its_turn(encoders, kind, names):
    state, learners = torch.get_rng_state(), {}
    result = learn(
        encoders[kind],
        TASKS[:2],
        names,
        settings=replace(QUICK, tune=Recipe(0.004, 7, 8)),
        finished=lambda n, _, x: learners.update({n: x}),
    )
    assert torch.equal(state, torch.get_rng_state())
    start = Learner.of(encoders[kind], TASKS).encoder.state_dict()
    for name in names:
        matrix = result.matrix(name).to_numpy()
        unchanged = all(torch.equal(start[key], value) for key, value in learners[name].encoder.state_dict().items())
        assert unchanged == (name == "probe")
        if name != "probe":
            assert min(matrix[-1] if name == "multitask" else matrix.diagonal()) > 90, name
    assert not (result.accuracy[..., 1] > result.accuracy[..., 0]).any()
    assert "with prescale" not in " ".join(result.collapses())


def test_a_learner_that_gives_every_text_one_class_is_named(encoders, monkeypatch):
    monkeypatch.setattr(Learner, "predict", lambda self, examples: torch.zeros(len(examples), len(self.labels)))
    tasks = [TASKS[0].sample(2, 5), TASKS[1].sample(2, 7)]  # odd sizes, so that each has its own commonest share
    result = learn(encoders["bert"], tasks, "finetune", orders=2, settings=QUICK)
    assert f"in 2 of 2 order(s), {result.model} with finetune ends no better on any task" in repr(result)
    assert result.finding().startswith("No run ends better")
    for order in 0, 1:
        better = result.accuracy.clone()
        better[0, order, -1, 0, 0] = result.settings["majority"][result.orders[order, 0]] + 1
        assert "in 1 of 2 order(s)" in repr(replace(result, accuracy=better))


@pytest.mark.parametrize(("name", "sizes"), [("finetune", [8]), ("replay", [14]), ("agem", [8, 6])])
def test_only_the_stored_examples_of_earlier_tasks_return(encoders, monkeypatch, name, sizes):
    batches, loss = [], Learner.loss
    monkeypatch.setattr(Learner, "loss", lambda self, examples: batches.append(examples) or loss(self, examples))
    learn(encoders["bert"], TASKS, name, orders=[[2, 0, 1]], settings=replace(QUICK, tune=Recipe(0.01, 1, 8), memory=3))
    last = batches[-4 * len(sizes) :]
    earlier = {id(example): example.classes.start for batch in last for example in batch if 2 not in example.classes}
    assert list(map(len, last)) == sizes * 4
    assert sorted(earlier.values()) == ([] if name == "finetune" else [0, 0, 0, 4, 4, 4])


@pytest.mark.parametrize("stop", [57, *slow(14)])
def test_a_resumed_run_repeats_an_unbroken_one(encoders, tmp_path, stop):
    def run(**options):
        weights = {}
        result = learn(
            encoders["bert"],
            TASKS[:2],
            ["prescale", "agem"],
            settings=replace(QUICK, cache_features=True),
            finished=lambda name, _, learner: weights.update({name: learner.head.classes.weight}),
            **options,
        )
        return result.accuracy, weights["agem"]

    found, steps = resumed(run, stop, tmp_path / "run.safetensors")
    assert all(map(torch.equal, found, run())) and steps == 65
    with pytest.raises(ValueError, match="another run: its"):
        run(checkpoint=tmp_path / "run.safetensors", seed=1)


@pytest.mark.parametrize("kind", toys.ENCODERS)
def test_a_learner_is_the_same_in_transformer_lens_and_from_cached_features(folder, kind):
    learner, pairs = Learner.of(folder(kind), TASKS, "learned"), [("The nurse ran", "he said"), ("she", "went")]
    examples = [Example(tuple(learner.tokenizer(*pair)["input_ids"]), 0, range(2)) for pair in pairs]
    with torch.no_grad():
        close(learner.classifier()(pairs), learner(examples))
        close(learner(learner.with_features(examples)), learner(examples))


def test_a_step_in_parts_of_like_length_has_the_gradient_of_the_padded_batch(folder, monkeypatch):
    monkeypatch.setattr("circuits.runs.texts._TOKENS", (20, 20))
    learner = Learner.of(folder("bert"), TASKS, "learned")
    texts = ["she ran " * count for count in (1, 5, 2, 1, 4, 3)]
    examples = [Example(tuple(learner.tokenizer(text)["input_ids"]), i % 2, range(2)) for i, text in enumerate(texts)]
    parts, parameters = list(learner.losses(examples)), list(learner.parameters())
    ours, whole = (torch.autograd.grad(loss, parameters) for loss in (sum(parts), learner.loss(examples)))
    assert 1 < len(parts) < len(examples)
    for found, expected in zip(ours, whole, strict=True):
        close(found, expected)


def test_the_scores_of_a_matrix(tmp_path):
    matrix = torch.tensor([[90, 99, 50], [96, 80, 40], [70, 60, 100]]).double()
    about = unmeasured("continual", "bert", train=[1], test=[1], cut=0, max_length=9)
    accuracy = torch.stack([matrix, matrix / 2], -1)[None, None]
    result = circuits.continual.Continual(
        methods=("m",), tasks=tuple("abc"), orders=torch.tensor([[2, 0, 1]]), accuracy=accuracy, **about
    )
    again = circuits.read(result.save(tmp_path / "result.json"))
    close(again.to_frame().loc[0, ["acc", "fgt", "fgt_best", "fgt_agnostic"]].tolist(), [230 / 3, 20, 23, 10])
    assert again.matrix("m").loc["a", "c"] == 96 and list(again.plot().data[1].y) == [90, 88, 230 / 3]
    assert again.finding() == "m ends with a mean accuracy of 76.7%."
    twice = replace(again, methods=("m", "n"), accuracy=accuracy.expand(2, -1, -1, -1, -1))
    assert twice.finding() == "m and n tie for the highest mean accuracy, 76.7%."


def test_many_methods_get_a_panel_each():
    about = unmeasured("continual", "bert", train=[1], test=[1], cut=0, max_length=9)
    accuracy = torch.arange(10.0).view(5, 1, 1, 1, 2).expand(5, 1, 2, 2, 2)
    orders = torch.tensor([[0, 1]])
    figure = circuits.continual.Continual(
        methods=tuple("vwxyz"), tasks=("a", "b"), orders=orders, accuracy=accuracy, **about
    ).plot()
    assert [title.text for title in figure.layout.annotations] == list("vwxyz")
    lines = {line.name: list(line.y) for line in figure.select_traces({"mode": "lines+markers"}, row=2, col=1)}
    assert lines == {"task-aware": [6, 6], "task-agnostic": [7, 7]}


def test_the_study_runs_on_the_users_files(encoders, tmp_path, capsys):
    for task in TASKS[:2]:
        rows = "".join(f"{text};<b>{label}\n" for text, label in zip(task.train.texts, task.train.labels, strict=True))
        (tmp_path / f"{task.name}.csv").write_text("Sentence;Label\n" + rows)
    files = [str(tmp_path / name) for name in ("a.csv", "b.csv")]
    models = ["--model", str(encoders["bert"]), "--compare", str(encoders["roberta"])]
    command = ["study", "continual", *models, "--sequence", *files, "--out", str(tmp_path / "out")]
    assert main(command) == 0 and "probe_finetune" in capsys.readouterr().out
    assert circuits.read(tmp_path / "out").settings["train"] == [24, 24]
    before, after = (circuits.read(tmp_path / f"out/sinks_{name}.json") for name in ("pretrained", "finetune"))
    assert before.task_hash == after.task_hash and not torch.equal(before.sums, after.sums)
    assert "before and after" in (tmp_path / "out/report.html").read_text()
    assert main(command) == 2 and "--overwrite" in capsys.readouterr().err
    assert main(["sinks", *models[:2], "--task", files[0], "--n", "5"]) == 0 and "5 texts" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("train", "test", "message"),
    [
        ("text,label\nhe,a\n ,b\n", "text,label\nhe,a\n", r"train.csv: text 1 is ' '"),
        ("text,label\nhe,a\nshe,\n", "text,label\nhe,a\n", "text 1: Unknown label ''"),
        ("text,label\nhe,a\nshe,b\n", "text,label\nhe,a\nit,c\n", "test text 1: Unknown label 'c'. Valid: a, b"),
        ("text,label\nhe,a\nshe,a\n", "text,label\nhe,a\n", "only the class 'a'"),
        ("text,label\nhe,Pos\nshe,pos\n", "text,label\nhe,pos\n", "'Pos' and 'pos' look like one label"),
        ("review,label\nhe,a\n", "text,label\nhe,a\n", "no column for the text. The file has: review, label"),
        ('"1","A","he"\n"2","B","she"\n', '"1","A","he"\n', "no training text of the class 'Z'"),
        ('"1","A","he"\n"4","B","she"\n', '"1","A","he"\n', "line 2 should be a class from 1 to 3"),
    ],
)
def test_bad_files_are_named(tmp_path, train, test, message):
    for name, text in {"train.csv": train, "test.csv": test, "classes.txt": "X\nY\nZ\n"}.items():
        (tmp_path / name).write_text(text)
    with pytest.raises(ValueError, match=message):
        read_sequence([tmp_path])


def test_the_copies_of_a_text_are_on_one_side(tmp_path):
    rows = [f"{word} {number},{word}\n" for number in range(10) for word in ("he", "she")]
    (tmp_path / "one.csv").write_text("text,label\n" + "".join(3 * row for row in rows) + "HE  4,he\n")
    (task,) = read_sequence([tmp_path / "one.csv"])
    assert set(task.test.texts) == {"he 4", "HE  4", "he 9", "she 4", "she 9"} and len(task.train) == 48

    for name, part in {"train.csv": rows[:16], "test.csv": rows[14:]}.items():
        (tmp_path / name).write_text("text,label\n" + "".join(part))
    with pytest.warns(UserWarning, match="2 of the 6 test texts"):
        (task,) = read_sequence([tmp_path])
    assert task.test.texts == ["he 8", "she 8", "he 9", "she 9"]


def test_roberta_has_its_own_rate_unless_one_is_given(encoders, tmp_path):
    tasks = [task.sample(1, 2) for task in TASKS[:2]]
    for settings, expected in (
        (Settings(max_length=8), (1e-5, 5)),
        (Settings(tune=Recipe(2e-5), max_length=8), (2e-5, 3)),
    ):
        recipe = learn(encoders["roberta"], tasks, "finetune", settings=settings).settings["tune"]
        assert (recipe["lr"], recipe["epochs"]) == expected
    for name, preset in continual.PRESETS.items():
        rates = [preset.settings.tuning(kind).lr for kind in ("bert", "roberta")]
        assert rates == ([1e-4, 5e-5] if name == "tiny" else [2e-5, 1e-5])
    deep = shutil.copytree(encoders["roberta"], tmp_path / "deep")
    transformers.AutoModel.from_config(
        transformers.AutoConfig.from_pretrained(deep, num_hidden_layers=6)
    ).save_pretrained(deep)
    with pytest.raises(ValueError, match="6 layers, and would collapse"):
        continual.run(tmp_path / "out", "tiny", model=deep)


def test_missing_public_data_says_where_it_goes(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"yahoo_answers/train\.csv is missing"):
        read_sequence("yahoo", tmp_path)


def test_the_public_sequences(data):
    db, news = (read_sequence(name, data) for name in ("db", "news"))
    assert [(len(task.train), len(task.test)) for task in db] == [(700, 280)] * 7
    assert db[0].classes == ["Building", "NaturalPlace"] and sum(len(task.classes) for task in news) == 10
    assert [(len(task.train), len(task.test)) for task in news] == [(2000, 800), (10000, 872), (2490, 277), (3668, 408)]
    assert [isinstance(task.test.texts[0], tuple) for task in news] == [True, False, True, True]
    assert sorted(db[0].sample(5, 3).train.labels) == ["Building"] * 5 + ["NaturalPlace"] * 5


@pytest.mark.parametrize("method", ["agem", *slow("prescale", "replay")])
def test_batches_halve_when_memory_runs_out(encoders, monkeypatch, method):
    """Without dropout, a step in parts has the gradient of the whole step."""
    monkeypatch.setattr(nn.Module, "train", lambda self, mode=True, train=nn.Module.train: train(self, False))
    settings = Settings(Recipe(0.01, 1, 16), Recipe(0.01, 1, 16, eps=1e-2), 16, cache_features=True, memory=8)
    weights, inputs = [], Learner._inputs

    def learned():
        def keep(method, order, learner):
            weights.append(nn.utils.parameters_to_vector(learner.parameters()).detach())

        return learn(encoders["bert"], TASKS[:2], method, settings=settings, finished=keep).accuracy

    expected = learned()
    monkeypatch.setattr(
        Learner, "_inputs", lambda self, batch: torch.empty(2**50) if batch[5:] else inputs(self, batch)
    )
    with pytest.warns(UserWarning, match="ran out of memory"):
        close(learned(), expected)
    close(*weights, 1e-4)


def test_a_folder_with_two_training_files_is_refused(tmp_path):
    for name in "train.csv", "train.old.csv", "test.csv":
        (tmp_path / name).write_text(f"text,label\nhe {name},a\nshe {name},b\n")
    with pytest.raises(ValueError, match=r"train\.csv and train\.old\.csv"):
        read_sequence([tmp_path])
