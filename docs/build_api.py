"""Write `api.md` from the signatures and docstrings of the public names."""

import inspect
import re
import textwrap
from functools import cached_property
from importlib import import_module
from pathlib import Path

MODULES = [
    "circuits",
    *(f"circuits.{name}" for name in ("tasks", "metrics", "references", "evals", "data", "processes", "continual")),
    *(f"circuits.studies.{name}" for name in ("bias", "reserve", "core", "continual")),
    "interventions.hooks",
]
# A class is listed with the members of these bases, which have no entry of their own.
_BASES, _SHOWN_WITH = ("Means", "HasMembers"), {"Result": ("Viewable",)}
_INTRODUCTION = """# API reference

`make api` builds this page from the docstrings. Every result also has the members of [`Result`](#result).
"""


def reference():
    from circuits.results import Result

    parts, seen = [_INTRODUCTION, *_entry("Result", Result, "##")], set()
    for module in map(import_module, MODULES):
        parts += [f"## {module.__name__}", _prose(module.__doc__.split("\n\n")[0])]
        own = [name for name, value in vars(module).items() if getattr(value, "__module__", "") == module.__name__]
        for name in sorted(getattr(module, "__all__", own), key=lambda name: (name[0].isupper(), name)):
            value = getattr(module, name)
            if (inspect.isfunction(value) or inspect.isclass(value)) and name[0] != "_" and value not in seen:
                seen.add(value)
                parts += _entry(name, value, "###")
    return "\n\n".join(part.strip() for part in parts if part) + "\n"


def _entry(name, value, level):
    documented = value.__doc__ and not value.__doc__.startswith(f"{value.__name__}(")  # a dataclass writes its own
    if not inspect.isclass(value):
        return [f"{level} {name}", _signature(name, value), _prose(value.__doc__)]
    result = any(base.__name__ == "Result" for base in value.__mro__)
    parts = [f"{level} {name}", "" if result or "__init__" not in vars(value) else _signature(name, value)]
    parts.append(_prose(value.__doc__) if documented else "")
    owners = [base for base in value.__mro__ if base is value or base.__name__ in _SHOWN_WITH.get(name, _BASES)]
    for member, attribute in {k: v for owner in reversed(owners) for k, v in vars(owner).items()}.items():
        is_property = isinstance(attribute, property | cached_property)
        if member[0] == "_" or member.endswith("_request"):  # scikit-learn adds those to an estimator
            continue
        if not (is_property or inspect.isroutine(attribute)):
            continue
        text = (attribute if is_property else getattr(value, member)).__doc__
        if (
            text
            or name == "Result"
            or not (result and member in ("title", "summary", "notes", "figures", "text", "widget"))
        ):
            call = "" if is_property else _parameters(getattr(value, member))
            parts.append(f"**`{name}.{member}{call}`**" + (f"\n{_prose(text)}" if text else ""))
    return parts


def _parameters(function):
    found = [p.replace(annotation=p.empty) for p in inspect.signature(function).parameters.values() if p.name != "self"]
    return re.sub(r"=(\(.{50,}?\))(?=, \w+=|\)$)", "=(...)", str(inspect.Signature(found)))


def _signature(name, function):
    return "```text\n" + textwrap.fill(name + _parameters(function), 116, subsequent_indent="    ") + "\n```"


def _prose(docstring):
    """Markdown, with the Args as a list and the examples as code."""
    paragraphs = []
    for paragraph in inspect.cleandoc(docstring or "").split("\n\n"):
        head, _, body = paragraph.partition("\n")
        if head in ("Args:", "Attributes:"):
            paragraph = re.sub(r"^    (\w[\w, ]*):", r"- `\1`:", body, flags=re.M).replace("\n        ", "\n  ")
        elif paragraph.startswith((">>>", "    ")):
            paragraph = f"```text\n{textwrap.dedent(paragraph)}\n```"
        paragraphs.append(paragraph)
    return "\n\n".join(paragraphs)


if __name__ == "__main__":
    Path(__file__).with_name("api.md").write_text(reference(), encoding="utf-8")
