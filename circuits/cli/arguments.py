"""The command's options. One that is not given is left out, so that the method's own default applies."""

import argparse
from pathlib import Path
from typing import Any

_FLAG = {"action": "store_true"}
_OPTIONS: dict[str, dict[str, Any]] = {
    "over": {"nargs": "+", "help": "heads, mlps, nodes, neurons, residual, qkv, patterns, edges, or their names"},
    "positions": {"nargs": "+", "help": "all, last, each, token indices or slots; for edges, spans"},
    "source": {"help": "corrupt, zero, mean or position_mean"},
    "metric": {"help": "logit_diff, prob_diff, log_prob, kl, nie or accuracy"},
    "direction": {"help": "noise or denoise"},
    "effect": {"help": "indirect or direct"},
    "together": {**_FLAG, "help": "patch all the sites at once"},
    "top": {"type": int, "help": "screen by attribution, and patch until this many leaders are exact"},
    "size": {"type": int, "help": "how many members the circuit has"},
    "steps": {"type": int, "help": "steps of training, or of integrated gradients"},
    "path": {"help": "what integrated gradients interpolates: inputs or activations"},
    "method": {"help": "gradient, relp, gim, expected, qk_fix or atp*"},
    "threshold": {"type": float, "help": "the rise in the loss that keeps an edge"},
    "absolute": {**_FLAG, "help": "also keep edges whose removal helps"},
    "prefilter": {"type": int, "nargs": "?", "const": True, "help": "approximate: test only the best edges"},
    "preset": {"help": "short or paper"},
    "divergence": {"help": "bernoulli or categorical"},
    "ratio": {"help": "paper or patched"},
    "candidates": {"type": int, "help": "train only this many members, chosen by attribution"},
    "constraint": {"help": "held or lagrangian"},
    "swaps": {"type": int, "help": "the most rounds of exact swaps"},
    "lr": {"type": float, "help": "the learning rate"},
    "validation": {"type": float, "metavar": "SHARE", "help": "hold out this share of the pairs to choose the mask"},
    "patience": {"type": int, "help": "stop after this many validations without improvement"},
    "site": {"help": "a head, an MLP or a neuron, such as a9.h9, m3 or m3.n120"},
    "circuit": {"metavar": "FILE", "help": "a saved result, an --out folder, or an EAP-IG graph"},
    "sizes": {"type": int, "nargs": "+", "help": "the stops of the slider (default: ten, up to 400 edges)"},
    "example": {"type": int, "help": "the pair whose attention is shown"},
    "describe": {"type": int, "metavar": "PAIRS", "help": "for the nodes' panels, or 0 for none"},
    "cut": {"type": int, "metavar": "SIZE", "help": "make a circuit of this size from scores"},
    "export": {"type": Path, "metavar": "FILE", "help": "the circuit as .graphml, .json or .pt (EAP-IG), .csv or .svg"},
    "tests": {"nargs": "+", "help": "some of equivalence, independence, sufficiency, necessity and minimality"},
    "references": {"type": int, "help": "how many random circuits, or random members, a test compares with"},
    "alpha": {"type": float, "help": "the level at which each test rejects"},
    "quantile": {"type": float, "help": "the share of the references that the circuit should beat"},
    "margin": {"type": float, "help": "for equivalence: how far from a half the chance to beat the model may be"},
}
# What the help says of an option for which the verb names no default. Some options are then required.
_UNSET = {"metric": "follows the task", **dict.fromkeys(("positions", "source"), "what --circuit was found with")}
_REQUIRED = "size", "site", "circuit"

# Each verb's summary and options. The help cannot read a method's defaults without importing torch, so they are
# repeated here after `=`, and a test compares them with the signatures.
_PATCHING, _STOPPING = "positions=all source=corrupt", "validation patience"
_CHECK = "circuit positions source metric"
_VERBS = {
    "patch": (
        "the exact effect of each site",
        f"over=heads {_PATCHING} metric direction=noise effect=indirect together top",
    ),
    "greedy": ("the few sites that do most together", f"over=heads size=10 {_PATCHING} metric direction=noise"),
    "attribute": (
        "estimated effects of all sites or edges at once",
        f"over=heads {_PATCHING} metric direction=noise steps path method=gradient",
    ),
    "acdc": ("a circuit of edges, by testing each in turn", f"{_PATCHING} metric=kl threshold=0.01 absolute prefilter"),
    "diffmask": (
        "the few sites whose patch best flips the answer",
        "over=heads size=10 positions=last source=corrupt preset=short divergence=bernoulli ratio=paper "
        f"steps lr {_STOPPING}",
    ),
    "prune": (
        "a subnetwork of a given size, by learned gates",
        f"over=edges size {_PATCHING} metric=kl candidates constraint=held steps=500 lr=0.2 {_STOPPING}",
    ),
    "nested": (
        "a ranking of all sites, by nested masks",
        f"over=edges {_PATCHING} metric steps=5000 lr=0.05 {_STOPPING}",
    ),
    "discover": (
        "the best circuit of a given size",
        f"over=edges size {_PATCHING} metric=kl candidates swaps=8 steps=300 lr=0.2 {_STOPPING}",
    ),
    "evaluate": ("a circuit's metric, or the faithfulness curve of scores", f"{_CHECK} cut export"),
    "hypothesis-tests": (
        "whether a circuit is sufficient, necessary and minimal beyond chance",
        f"{_CHECK} cut tests references=100 alpha=0.05 quantile=0.9 margin=0.1",
    ),
    "explore": ("an interactive report on the circuits of several sizes", f"{_CHECK} sizes example=0 describe=8"),
    "describe": ("one page on a site: what it attends to, what it writes, and its edges", f"site {_PATCHING} metric"),
}


def parser() -> argparse.ArgumentParser:
    main = argparse.ArgumentParser(prog="circuits", description="Find the parts of a model that cause a behaviour.")
    verbs = main.add_subparsers(dest="verb", required=True, metavar="VERB")
    _add_graph(_command(verbs, "graph", "why the model predicts what it does after one prompt: an attribution graph"))
    for verb, (summary, options) in _VERBS.items():
        _add_method(_command(verbs, verb, summary), options)
    _add_behaviour(_command(verbs, "behaviour", "whether the model does the task, and what it predicts for each pair"))
    _add_task(_command(verbs, "logit-lens", "what the model would predict if it stopped at each layer"))
    _add_logit_attribution(_command(verbs, "logit-attribution", "what each site adds to the logit difference"))
    _add_generate(_command(verbs, "generate", "continue prompts, also with sites steered or ablated"))
    _add_sinks(_command(verbs, "sinks", "attention sinks and over-smoothing, by layer"))
    _add_model(_command(verbs, "check", "which engine and which sites a model gets, and why not the others"), False)
    studies = verbs.add_parser("study", help="a published study").add_subparsers(dest="study", required=True)
    _add_continual(_command(studies, "continual", "attention sinks in learning tasks one after another"))
    _add_bias(_command(studies, "bias", "find the heads behind gender bias, fine-tune them, and measure the result"))
    _add_reserve(_command(studies, "reserve", "resilience to head masking, and classifying by paired perplexity"))
    _add_core(_command(studies, "core", "the heads that every subnetwork keeps, and whether they generalise"))
    return main


def _command(commands: Any, name: str, summary: str) -> argparse.ArgumentParser:
    return commands.add_parser(name, help=summary, description=summary, argument_default=argparse.SUPPRESS)


def _add_method(command: argparse.ArgumentParser, options: str) -> None:
    for option in options.split():
        name, _, default = option.partition("=")
        settings = dict(_OPTIONS[name])
        if default or name in _UNSET:
            settings["help"] += f" (default: {default or _UNSET[name]})"
        command.add_argument(f"--{name}", required=name in _REQUIRED and not default, **settings)
    _add_task(command)


def _add_graph(command: argparse.ArgumentParser) -> None:
    prompt = command.add_mutually_exclusive_group(required=True)
    prompt.add_argument("--prompt", metavar="TEXT", help="the text whose next token is explained")
    prompt.add_argument("--prompt-file", type=Path, metavar="FILE", help="a text file that is the prompt")
    command.add_argument("--encoding", help="of that file, if it is not Unicode, such as cp1252")
    command.add_argument("--chat", action="store_true", help="make the prompt a user's message to a chat model")
    command.add_argument("--prefill", metavar="TEXT", help="the start of the assistant's turn; it implies --chat")
    command.add_argument("--bos", action=argparse.BooleanOptionalAction, help="start with a BOS token (default: yes)")
    command.add_argument("--targets", "--target", nargs="+", metavar="TOKEN", help="in place of the likeliest tokens")
    command.add_argument("--against", metavar="TOKEN", help="explain why each of --targets beats this token")
    command.add_argument("--transcoders", metavar="FOLDER", help="or a hub name; their features replace the neurons")
    command.add_argument("--reads", help="what they read, if their files do not say: mlp_input, normalised or stream")
    command.add_argument("--max-nodes", type=int, help="the neurons or features that become nodes (default: 2000)")
    command.add_argument("--max-inputs", type=int, help="the edges that are kept into each node (default: 2000)")
    checked = "ablate so many nodes in the real model, or 0 for none (default: 30)"
    command.add_argument("--check", type=int, default=30, metavar="NODES", help=checked)
    export = command.add_argument_group("neuronpedia.json, which is written in --out")
    export.add_argument("--size", type=int, help="its neurons or features (default: those with 80%% of the influence)")
    export.add_argument("--scan", metavar="NAME", help="Neuronpedia's name for the model, such as gemma-2-2b")
    _add_model(command, batches=False).add_argument("--engine", help="auto (default), fused or hooks")
    _add_table(command).add_argument("--rows", type=int, default=10, help="rows to print (default: 10)")


def _add_behaviour(command: argparse.ArgumentParser) -> None:
    command.add_argument("--top", type=int, help="how many of the likeliest next tokens to keep (default: 5)")
    command.add_argument(
        "--passing", type=Path, metavar="FILE", help="write the pairs that pass as a task: .json, .csv, .tsv or .xlsx"
    )
    command.add_argument(
        "--require",
        nargs="+",
        choices=("top", "flips"),
        help="for --passing: the answer must also be the top choice, or must lose after the corrupt prompt",
    )
    _add_task(command)


def _add_logit_attribution(command: argparse.ArgumentParser) -> None:
    command.add_argument("--over", nargs="+", help="nodes (default), heads, mlps, neurons, or named sites")
    _add_task(command)


def _add_generate(command: argparse.ArgumentParser) -> None:
    prompts = command.add_mutually_exclusive_group(required=True)
    prompts.add_argument("--prompts", "--prompt", nargs="+", metavar="TEXT", help="the prompts to continue")
    prompts.add_argument("--texts", metavar="FILE", help="a .txt file with a prompt on each line, or a table")
    command.add_argument("--column", help="the column of that table that holds the prompts")
    command.add_argument("--max-new-tokens", type=int, help="for each prompt (default: 20)")
    command.add_argument("--stop", nargs="+", metavar="TEXT", help="cut a new text off here; \\n is a line break")
    command.add_argument("--temperature", type=float, help="above 0, sample (default: 0, which is greedy)")
    command.add_argument("--top-k", type=int, help="sample from only this many of the likeliest tokens")
    command.add_argument("--top-p", type=float, help="sample from the likeliest tokens that make up this probability")
    changes = command.add_argument_group("interventions")
    direction = changes.add_mutually_exclusive_group()
    direction.add_argument("--steer", metavar="SITE", help="add the direction of --task, clean minus corrupt, here")
    direction.add_argument("--project-out", metavar="SITE", help="remove that direction here")
    changes.add_argument("--scale", type=float, help="how many times the direction is added (default: 1)")
    changes.add_argument("--positions", help="where in the task's prompts the direction is read (default: last)")
    changes.add_argument("--ablate", nargs="+", metavar="SITE", help="set these sites to zero")
    changes.add_argument("--on", help="the tokens that are changed: both (default), prompt or generated")
    _add_task(command, required=False)


def _add_sinks(command: argparse.ArgumentParser) -> None:
    texts = "a built-in task, a file of labelled texts or of a task, or a .txt file with a text on each line"
    command.add_argument("--task", "--texts", required=True, metavar="NAME_OR_FILE", help=texts)
    command.add_argument("--n", type=int, help="how many texts (default: all of a file; 128 built in)")
    command.add_argument("--column", help="the column of a table that holds the texts")
    command.add_argument("--seed", type=int, default=0, help="for sampling (default: 0)")
    command.add_argument("--top", type=int, help="the keys in the top degree (default: 5)")
    command.add_argument("--count", type=int, help="the sinks of each head in each text (default: 1)")
    command.add_argument("--common", nargs="+", metavar="TOKEN", help="default: special tokens and the full stop")
    command.add_argument("--eigenvalues", action="store_true", help="compute the exact eigenvalue too, which is slow")
    command.add_argument("--max-length", type=int, help="the most tokens of a text (default: the model's context)")
    command.add_argument("--truncate", action=argparse.BooleanOptionalAction, help="cut longer texts (default: yes)")
    _add_file(command)
    _add_model(command)
    _add_table(command)


def _add_continual(command: argparse.ArgumentParser) -> None:
    command.add_argument("--model", help="a BERT or RoBERTa (default: bert-base-cased)")
    command.add_argument("--sequence", nargs="+", help="db (default), news, yahoo, or a file or folder for each task")
    command.add_argument("--methods", nargs="+", help="their names, or all (default: the preset's)")
    command.add_argument("--rivals", nargs="*", metavar="MODEL", help="encoders that learn the same tasks too")
    command.add_argument("--orders", type=int, help="how many orders of the tasks (default: the preset's)")
    command.add_argument("--compare", nargs="*", metavar="MODEL", help="for their sinks (default: roberta-base)")
    _add_study(command, "continual")


def _add_bias(command: argparse.ArgumentParser) -> None:
    variants = "nie, diffmask, acdc, random, those with _layers, acdc_circuit, last_attention, attention or all"
    command.add_argument("--model", help="a causal language model (default: gpt2)")
    command.add_argument("--pairs", "--task", metavar="FILE", help="your own prompt pairs (default: Professions)")
    command.add_argument("--corpus", metavar="FILE", help="your own texts to train on (default: balanced BUG)")
    command.add_argument("--variants", nargs="+", help=f"what to train: {variants} (default: the preset's)")
    command.add_argument("--evaluations", nargs="*", help="those of circuits.evals (default: the preset's)")
    command.add_argument("--runs", type=int, help="fine-tunes of each variant (default: the preset's)")
    command.add_argument("--size", type=int, help="how many heads (default: 10)")
    command.add_argument("--scoring", help="published (default) or summed")
    _add_spaced(command)
    _add_study(command, "bias")


def _add_reserve(command: argparse.ArgumentParser) -> None:
    command.add_argument("--models", "--model", nargs="+", help="causal language models (default: the preset's)")
    command.add_argument("--kinds", nargs="+", help="of curves: bidirectional, top, bottom, random or embedding")
    command.add_argument("--shares", nargs="+", type=float, help="from 0 to 1 (default: the preset's)")
    command.add_argument("--draws", type=int, help="how many random masks (default: the preset's)")
    command.add_argument("--running-sum", action="store_true", help="rank heads as the authors' code does")
    command.add_argument("--prompt", help="what the damaged models continue")
    own = command.add_argument_group("your own texts, in place of the stand-in")
    own.add_argument("--texts", metavar="PATH", help="a table of id, text and label, or a folder of .txt or .cha files")
    own.add_argument("--test", metavar="PATH", help="the held-out texts (default: two fifths of the speakers)")
    own.add_argument("--labels", metavar="FILE", help="for folders: a table of id and label (default: the subfolders)")
    own.add_argument("--columns", nargs="+", metavar="FIELD=NAME", help="a table's own column names")
    own.add_argument("--speaker", metavar="TIER", help="of CHAT transcripts (default: PAR)")
    own.add_argument("--verbatim", action="store_true", help="keep a transcript's fillers and retraced words")
    own.add_argument("--group", metavar="REGEX", help="the part of an id that names the speaker, such as '^[0-9]+'")
    own.add_argument("--long", help="for texts past the context: window (default) or truncate")
    own.add_argument("--show-text", action="store_true", help="put the texts in the report")
    _add_study(command, "reserve")


def _add_core(command: argparse.ArgumentParser) -> None:
    command.add_argument(
        "--task", help="mnli (default), tested on HANS; qqp, tested on PAWS; or qqp-overlap, on a stand-in"
    )
    command.add_argument("--model", help="the BERT or RoBERTa to fine-tune (default: the preset's)")
    command.add_argument("--seeds", type=int, help="subnetworks at each sparsity (default: the preset's)")
    command.add_argument("--sparsities", nargs="+", type=float, help="shares removed (default: the paper's two)")
    command.add_argument("--checkpoints", type=int, help="of fine-tuning, for effective sizes (default: the preset's)")
    own = command.add_argument_group("your own classifier and files")
    own.add_argument("--classifier", nargs="+", metavar="FOLDER", help="already trained; several are its checkpoints")
    own.add_argument("--labels", nargs="+", help="the names of its outputs, in order, if it does not say")
    own.add_argument("--train", metavar="FILE", help="labelled texts to fine-tune and prune on")
    own.add_argument("--test", nargs="+", metavar="FILE", help="in-domain texts")
    own.add_argument("--ood", nargs="+", metavar="FILE", help="out-of-domain texts; HANS is split by subcase")
    _add_spaced(own)
    _add_study(command, "core")


def _add_study(command: argparse.ArgumentParser, name: str) -> None:
    command.add_argument("--preset", help=f"smoke (default), cpu, {'tiny, ' * (name == 'continual')}reported or paper")
    command.add_argument(
        "--data", metavar="DIR", help="the folder of public data (default: CIRCUITS_DATA, or download)"
    )
    command.add_argument("--device", help="default: cuda if there is one, else cpu")
    command.add_argument("--seed", type=int, help="for samples and training (default: 0)")
    _add_file(command)
    _add_output(command, Path("out", name))


def _add_model(command: argparse.ArgumentParser, batches: bool = True) -> Any:
    model = command.add_argument_group("model")
    model.add_argument("--model", default="gpt2", help="a hub name or a folder, also of an adapter (default: gpt2)")
    model.add_argument("--revision", help="a branch, tag or commit on the hub, such as step1000")
    model.add_argument("--device", default=None, help="default: cuda if there is one, else cpu; auto spreads the model")
    model.add_argument("--trust-remote-code", action="store_true", help="run Python code that comes with the model")
    model.add_argument("--dtype", default="float32", help="float32 (default), float64, bfloat16 or float16")
    if batches:
        model.add_argument("--batch-size", type=int, help="pairs in a batch, or in a step of training")
    return model


def _add_task(command: argparse.ArgumentParser, required: bool = True) -> None:
    command.add_argument("--seed", type=int, default=0, help="for sampling, training and the bootstrap (default: 0)")
    model = _add_model(command)
    model.add_argument("--engine", help="auto (default), fused or hooks")
    model.add_argument("--precision", help="auto (default), full, or fast for products in half precision")
    task = command.add_argument_group("task")
    task.add_argument(
        "--task",
        required=required,
        metavar="NAME_OR_FILE",
        help="professions, ioi, greater_than, agreement, induction, or a CSV, TSV, Excel, Parquet or JSON file",
    )
    task.add_argument("--n", type=int, help="how many pairs (default: all of a file; 128 built in, or 16 for acdc)")
    task.add_argument("--part", choices=("train", "test"), help="use one half of the pairs, the same at any seed")
    task.add_argument(
        "--group",
        action=argparse.BooleanOptionalAction,
        help="for --part and --validation: keep pairs that share a prompt in one part (default: yes)",
    )
    task.add_argument("--pair-up", action="store_true", help="make pairs of a file's prompts, which have only answers")
    task.add_argument(
        "--chat",
        action=argparse.BooleanOptionalAction,
        help="put the prompts into the model's chat template (default: if there are messages or a prefill)",
    )
    task.add_argument("--prefill", metavar="TEXT", help="the start of the assistant's turn, which the answer continues")
    _add_spaced(task)
    task.add_argument("--words", metavar="FILE", help="the word list for professions")
    task.add_argument("--corruption", help="for ioi: names (default) or subject")
    task.add_argument("--bos", action=argparse.BooleanOptionalAction, help="start with a BOS token (default: yes)")
    task.add_argument("--columns", nargs="+", metavar="FIELD=NAME", help="a file's own column names")
    _add_file(task)
    _add_table(command).add_argument("--rows", type=int, default=10, help="rows to print (default: 10)")


def _add_spaced(group: Any) -> None:
    group.add_argument("--spaced", action="store_true", help="put a space before each answer, and none after a prompt")


def _add_file(group: Any) -> None:
    group.add_argument("--encoding", help="of a text file that is not Unicode, such as cp1252")
    group.add_argument("--sheet", help="of a workbook, if several have such a table")
    group.add_argument("--as-written", action="store_true", help="use a file even if its rows or answers look mistaken")


def _add_table(command: argparse.ArgumentParser) -> Any:
    output = _add_output(command)
    output.add_argument("--table", metavar="FILE", type=Path, help="every row as .csv, .tsv, .xlsx or .tex")
    return output


def _add_output(command: argparse.ArgumentParser, default: object = argparse.SUPPRESS) -> Any:
    output = command.add_argument_group("output")
    contents = "for results.json, report.html and any checkpoint"
    output.add_argument("--out", metavar="DIR", type=Path, default=default, help=contents)
    output.add_argument("--overwrite", action="store_true", default=False, help="replace results that are there")
    output.add_argument("--quiet", dest="progress", action="store_false", help="show no progress bar")
    return output
