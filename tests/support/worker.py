"""What each process of `test_processes` runs: every method and study, and then a call during which the second dies."""

import os
import signal
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np

import circuits
from circuits import processes
from circuits.cli import main
from circuits.continual import learn
from circuits.runs import sizing
from circuits.studies import bias, continual, core, planning, reserve
from tests.support import language, toys
from tests.support.calls import CALLS, TASK
from tests.support.results import QUICK, SPLITS


def studies(root, out):
    model, planted = circuits.load(root / "known"), toys.planted_task()
    small = replace(bias.PRESETS["smoke"], heads_lr=0.03)
    options = {"model": model, "data": root / "data", "size": 1, "variants": ["nie", "random", "all"]}
    train, test = planted[::2], planted[1::2]
    sets = {"classifier": model, "train": train, "test": test, "ood": test, "sparsities": [0.5], "seeds": 3}
    corpus = circuits.Corpus(language.SENTENCES[:10], "ab" * 5)
    tasks = [root / "a.csv", root / "b.csv"]
    return {
        "continual study": continual.run(out / "continual", model=root / "bert", sequence=tasks, compare=()),
        "bias": bias.run(out / "bias", small, **options, evaluations=["crows_pairs"]),
        "core": core.run(out / "core", **sets),
        "reserve": reserve.run(out / "reserve", models=[root / "known"], texts=corpus, kinds=["top"], prompt="The"),
        "continual": learn(
            root / "bert", SPLITS, ["probe", "finetune", "prescale"], settings=QUICK, checkpoint=out / "c.safetensors"
        ),
    }


def work(root):
    model, rank, seen, prepare = circuits.load(root / "gpt2"), os.environ["RANK"], [], sizing.prepare

    def watched(run, pairs, **options):
        seen.extend(pair.index for pair in pairs)
        if rank == "1" and run.metric.name == "log_prob" and len(seen) == 2:
            os.kill(os.getpid(), signal.SIGKILL)
        return prepare(run, pairs, **options)

    sizing.prepare = watched
    circuits.patch(model, TASK)
    (root / f"pairs {rank}").write_text(str(len(seen)))
    results = {name: call(model, checkpoint=root / f"{name}.safetensors") for name, call in CALLS.items()}
    for name, result in (results | studies(root, root / "shared")).items():
        path = root / f"{name} {rank}"
        np.save(path, result) if isinstance(result, np.ndarray) else result.save(f"{path}.json")

    try:
        circuits.patch(model, TASK[int(rank)])
    except ValueError as error:
        (root / f"refusal {rank}").write_text(str(error))
    with processes.alone():
        circuits.patch(model, TASK[int(rank)]).save(root / f"alone {rank}.json")
        circuits.export(model, root / f"exported {rank}")
    planning.announce(lambda: 14 * 86_400)
    assert (
        main(
            [
                "attribute",
                "--model",
                str(root / "gpt2"),
                "--task",
                "professions",
                "--n",
                "3",
                "--out",
                str(root / "cli"),
            ]
        )
        == 0
    )

    seen.clear()
    circuits.patch(model, TASK, metric="log_prob", batch_size=1, checkpoint=root / "dying.safetensors")


if __name__ == "__main__":
    work(Path(sys.argv[1]))
