"""A report: one HTML page that explains itself, needs no network and sends nothing anywhere."""

from collections.abc import Iterator, Mapping, Sequence
from html import escape
from pathlib import Path
from typing import Any

import pandas as pd
from plotly.graph_objects import Figure
from plotly.io.json import to_json_plotly
from plotly.offline import get_plotlyjs

from circuits import files
from circuits.results import words
from circuits.results.report import stacking
from circuits.results.report.pages import Section, Viewable, number
from circuits.tasks import Task

_UNLISTED = ("labels", "costs", "claims", "prompts", "position_labels", "about")
_POLICY = "connect-src 'none'; form-action 'none'"  # so that the browser itself refuses to send anything


def report(path: files.PathLike, *parts: Viewable | Section, task: Task | None = None, overwrite: bool = False) -> Path:
    """Write one page with the results' tables and figures. It needs no network.

    Each result says what was run and on which prompts. With `task`, the page ends with that task's first pairs.
    """
    results = [part for part in parts if isinstance(part, Viewable)]
    if not results or not all(isinstance(part, Viewable | Section) for part in parts):
        raise TypeError("Give the path and then one or more results, as in circuits.report('report.html', scores).")
    title, shown = escape(_heading(results[0])), list[Any]()
    body = [f"<h1>{title}</h1>"]
    for index, part in enumerate(parts):
        if isinstance(part, Section):
            body.append(_section(part, "h2"))
        else:
            body += _result(part, "h2" if index else "", shown)
    if task is not None:
        body += ["<h2>The first pairs of the task</h2>", _prompts(task[:5].to_frame())]
    style, script = (
        (Path(__file__).parent / "templates/report").with_suffix(end).read_text("utf-8") for end in (".css", ".js")
    )
    body.append(f"<script>{script}</script>")
    head = (
        '<meta charset="utf-8"><meta name="viewport" content="width=device-width"><link rel="icon" href="data:,">'
        f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">'
        f"<title>{title}</title><style>{style}</style><script>{get_plotlyjs()}</script>"
    )
    page = f'<!DOCTYPE html>\n<html lang="en"><head>{head}</head><body>{"".join(body)}</body></html>\n'
    return files.write(path, page, overwrite)


def _heading(result: Viewable) -> str:
    """The result's title, after the behaviour if its task names one."""
    if not (task := result.provenance()["settings"].get("about")):
        return result.title
    behaviour = task["behaviour"]
    return f"{behaviour[:1].upper()}{behaviour[1:]}. {result.title}"


def _result(result: Viewable, heading: str, shown: list[Any]) -> Iterator[str]:
    """Without a `heading`, the page's own title serves. What is among those `shown` is folded away or left out."""
    about = result.provenance()
    first, *others = result.sections()
    opening = [_paragraph([result.finding()], "finding")]
    if (tested := words.what_is_tested(about)) not in shown:
        opening.append(_paragraph(tested))
        shown.append(tested)
    opening.append(_paragraph(words.what_was_run(about)))
    if prompts := about["settings"].get("prompts"):
        table = _prompts(pd.DataFrame(prompts))
        opening.append(f"<details{' open' * (prompts not in shown)}><summary>Some prompts</summary>{table}</details>")
        shown.append(prompts)
    yield _section(first, heading, "".join(opening))
    yield from (_section(other, "h3") for other in others)
    yield f"<details><summary>How this was made</summary>{_settings(about)}</details>"


def _settings(about: Mapping[str, Any]) -> str:
    return _table(pd.DataFrame(_setting_rows(about), columns=["setting", "value"]))


def _setting_rows(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    """A row for each setting. A group of them, such as those of the scores behind a circuit, gets its name in front."""
    for key, value in values.items():
        name = prefix + str(key).replace("_", " ")
        if key in _UNLISTED or value == "":
            continue
        if key == "parts" and isinstance(value, list):  # the circuits that one was combined from
            value = dict(enumerate(value, 1))
        if isinstance(value, Mapping):
            yield from _setting_rows(value, prefix if key in ("settings", "versions") else f"{name}: ")
        elif isinstance(value, list | tuple):
            yield name, "; ".join(map(str, value)) or "none"
        else:
            yield name, str(value)


def _prompts(frame: pd.DataFrame) -> str:
    """Quotation marks show a text's spaces."""
    quoted = frame.map(lambda cell: text if len(text := repr(cell)) < 250 else f"{text[:247]}...")
    note = "A clean prompt shows the behaviour, and the corrupt one is like it but does not."
    return _table(quoted) + _paragraph([note] * ("corrupt" in frame), "note")


def _section(part: Section, heading: str, opening: str = "") -> str:
    title = f"<{heading}>{escape(part.title)}</{heading}>" if heading else ""
    table = (part.html or _table(part.table)) + _columns(part) + _paragraph(part.notes, "note")
    return title + part.widget + opening + table + "".join(map(_figure, part.figures))


def _columns(part: Section) -> str:
    if part.columns is None:
        return ""
    meanings = words.meanings(part.table.columns, part.columns)
    entries = "".join(f"<dt>{escape(name)}</dt><dd>{escape(meaning)}</dd>" for name, meaning in meanings.items())
    return f"<dl>{entries}</dl>" if entries else ""


def _figure(figure: Figure) -> str:
    """`reports.js` draws it. Plotly's JSON escapes `<`, so no text can end the script."""
    content = to_json_plotly({**figure.to_dict(), "stacked": stacking.stacked(figure)})
    box = f'<div class="figure"><script type="application/json">{content}</script><div></div></div>'
    caption = figure.layout.meta.get("caption", "") if isinstance(figure.layout.meta, dict) else ""
    return f"<figure>{box}<figcaption>{escape(caption)}</figcaption></figure>"


def _paragraph(sentences: Sequence[str], kind: str = "") -> str:
    text = " ".join(sentences)
    return f'<p class="{kind}">{escape(text)}</p>' if text else ""


def _table(frame: pd.DataFrame) -> str:
    table = frame.to_html(index=False, border=0, float_format=number, justify="left", na_rep="")
    return f'<div class="table">{table}</div>' if len(frame.columns) else ""
