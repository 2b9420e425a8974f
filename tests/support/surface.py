"""The public names, signatures and flags of whichever `circuits` is importable, as plain data.

`fixtures/released.json` is what this module printed in a checkout of the first release.
"""

import argparse
import inspect
import json
from functools import cached_property
from importlib import import_module

_WITHIN = "tasks metrics references evals data processes continual results"
_STUDIES = "bias reserve core continual"
MODULES = [
    "circuits",
    *(f"circuits.{name}" for name in _WITHIN.split()),
    *(f"circuits.studies.{name}" for name in _STUDIES.split()),
    "interventions.hooks",
]


def parameters(function):
    """Each parameter as in a signature, such as `over='heads'`. A `*` precedes those that are only keywords."""
    found = inspect.signature(function).parameters.values()
    marks = {inspect.Parameter.KEYWORD_ONLY: "*", inspect.Parameter.VAR_POSITIONAL: "..."}
    return [
        marks.get(each.kind, "") + each.name + ("" if each.default is each.empty else f"={each.default!r:.60}")
        for each in found
        if each.kind is not each.VAR_KEYWORD
    ]


def names():
    """The parameters of every public function, class and method. Other names have None."""
    found, seen = {}, set()
    for module in map(import_module, MODULES):
        own = [name for name, value in vars(module).items() if getattr(value, "__module__", "") == module.__name__]
        for name in getattr(module, "__all__", [name for name in own if name[0] != "_"]):
            value, path = getattr(module, name), f"{module.__name__}:{name}"
            is_class = inspect.isclass(value) and not issubclass(value, dict | Exception)
            is_new = (is_class or inspect.isfunction(value)) and value not in seen
            found[path] = parameters(value) if is_new else None
            if is_new:
                seen.add(value)
                found |= {f"{path}.{member}": given for member, given in _members(value).items()} if is_class else {}
    return found


def _members(kind):
    found = {}
    for base in kind.__mro__:
        if base.__module__.startswith(("circuits", "interventions")) and (base is kind or base.__name__ != "Result"):
            for name, value in vars(base).items():
                if name[0] != "_" and isinstance(value, property | cached_property):
                    found[name] = None
                elif name[0] != "_" and inspect.isroutine(value):
                    found[name] = parameters(getattr(kind, name))
    return found


def flags(parser, command="circuits"):
    """The flags of a command and of all its verbs."""
    found = {command: [flag for action in parser._actions for flag in action.option_strings]}
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for verb, inner in action.choices.items():
                found |= flags(inner, f"{command} {verb}")
    return found


if __name__ == "__main__":
    from circuits.cli.arguments import parser

    entries = (f"{json.dumps(key)}: {json.dumps(value)}" for key, value in (names() | flags(parser())).items())
    print("{\n" + ",\n".join(entries) + "\n}")
