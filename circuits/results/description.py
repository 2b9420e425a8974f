"""What one head, MLP, neuron or feature does on a task: its tables, its findings, its page and its figure."""

import textwrap
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Annotated, Any, NamedTuple

import pandas as pd
from jaxtyping import Float
from plotly.graph_objects import Figure
from torch import Tensor

from circuits.results import effects, plots, words
from circuits.results.base import Result
from circuits.results.explorer import rounded
from circuits.results.pages import Section, render
from circuits.tasks.texts import shortened
from circuits.tasks.tokenizing import visible
from interventions.core.errors import check_choice

PARTS = (
    "effect",
    "attention",
    "writes",
    "promotes",
    "suppresses",
    "inputs",
    "outputs",
    "pairs",
    "activation",
    "contexts",
)
_VALUES, _RANKS = ["score", "low", "high"], ["rank", "top", "bottom"]
_EDGES, _TOKENS = 8, 6  # the bars in a panel of edges, and those of promoted and of suppressed tokens
_WIDTH = 120  # of the notes in a terminal
_PROMPT = 100  # the most characters of a prompt in a table
_NO_TABLE = pd.DataFrame()


class _Panel(NamedTuple):
    title: str
    bars: pd.DataFrame
    unit: str
    orientation: int = 1
    rounding: float = 0


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Description(Result):
    """One page on a site or a feature. It shows as text, in a notebook, and in `circuits.report`.

    Attributes:
        parts: The table that each row belongs to. `table` lists them.
        values: Each row's mean over pairs, and the low and high ends of its 95% interval.
        ranks: In the part `writes`, the median rank in the vocabulary, and the shares of pairs at its top and bottom.
        per_pair: Each pair's total effect and, if that was measured, its direct effect.
        examples: The pairs where the site matters most and least, with their texts.
        missing: The reason for each part that this model cannot give.
        contexts: A feature's strongest ones. Each has its `tokens`, their `activations`, and the index of the
            strongest as `peak`.
        density: The share of the texts' tokens on which a feature is active. It is None for a site.
        label: The user's for a feature, if there is one.
        link: To a feature's page on Neuronpedia, if its dictionary has an id there.
    """

    site: str
    parts: Annotated[tuple[str, ...], "row"]
    names: Annotated[tuple[str, ...], "row"]
    values: Float[Tensor, "row 3"]
    ranks: Float[Tensor, "row 3"]
    per_pair: Float[Tensor, "pair effect"]
    examples: tuple[dict[str, Any], ...]
    missing: dict[str, str]
    orientation: int
    contexts: tuple[dict[str, Any], ...] = ()
    density: float | None = None
    label: str = ""
    link: str = ""

    @property
    def title(self) -> str:
        return f"{self.site} of {self.subject} on {self.task} ({self.pairs:,} pairs)"

    def to_frame(self) -> pd.DataFrame:
        """Every part's rows, with the columns `part`, `name`, `score`, `low`, `high`, `rank`, `top` and `bottom`."""
        frame = pd.DataFrame({"part": self.parts, "name": self.names})
        frame[_VALUES], frame[_RANKS] = self.values.numpy(), self.ranks.numpy()
        return frame

    def table(self, part: str) -> pd.DataFrame:
        """One part of the page. It is empty if the site or the model does not have it.

        Args:
            part: `"effect"` has the total, direct and indirect effect. `"attention"` and `"writes"` have a row for each
                slot, and `"promotes"` and `"suppresses"` one for each token. `"inputs"` and `"outputs"` have the
                edges, strongest first. `"pairs"` has the pairs where the site matters most and least. A feature has
                no attention and no edges, but has its `"activation"` in each slot and its `"contexts"`.
        """
        check_choice("part", part, PARTS)
        if part == "contexts":
            rows = [(max(each["activations"]), each["tokens"][each["peak"]], _marked(each)) for each in self.contexts]
            return pd.DataFrame(rows, columns=["activation", "token", "context"])
        if part == "pairs":
            frame = pd.DataFrame(list(self.examples))
            for column, (name, values) in enumerate(zip(("total", "direct"), self.per_pair.T, strict=False), 1):
                frame.insert(column, name, values.numpy()[frame["pair"]])
            return frame
        frame = self.to_frame()
        frame = frame.loc[frame["part"] == part, ["name", *_VALUES, *(_RANKS if part == "writes" else [])]]
        if part in ("inputs", "outputs"):
            frame = frame.sort_values("score", key=abs, ascending=False, kind="stable")
        return frame.reset_index(drop=True)

    def summary(self, rows: int = 10) -> pd.DataFrame:
        return self.table("effect")

    def notes(self) -> list[str]:
        """The main numbers, in sentences."""
        effect = self.table("effect").set_index("name")
        total, low, high = effect.loc["total"]
        found = [
            f"Your label for it is {self.label!r}." if self.label else "",
            f"Patching {self.site} changes {self.metric} by {_signed(total)} in total.",
            effects.verdict(total, low, high, self.orientation, self.provenance()),
            f"Its direct effect is {_signed(effect.loc['direct', 'score'])}." if "direct" in effect.index else "",
            *(self._feature_findings() if self._is_feature else self._site_findings()),
        ]
        return [sentence for sentence in found if sentence]

    def plot(self) -> Figure:
        """A panel of bars for each part, with 95% intervals."""
        return self._figure(self.title)

    def figures(self) -> list[Figure]:
        return [self._figure("")]

    def sections(self) -> list[Section]:
        """The findings with the figure, and then each table with its notes."""
        first, *others = (replace(section, columns=None) for section in self._sections())
        return [replace(first, figures=self.figures()), *others]

    def text(self, rows: int = 10) -> str:
        wrapped = (replace(each, notes=textwrap.wrap(" ".join(each.notes), _WIDTH)) for each in self._sections(rows))
        return "\n\n".join(section.text() for section in wrapped)

    def _repr_html_(self) -> str:
        return "".join(section.cell() for section in self._sections())

    def panel(self) -> dict[str, Any]:
        """The findings and the main tables, as the plain data that the explorer shows beside a node."""
        contexts = [[_marked(each), *rounded([max(each["activations"])]), None, None] for each in self.contexts[:5]]
        tables = {"Its strongest contexts: activation": contexts}
        for title, table, unit, *_ in self._panels():
            rows = table[["name", *_VALUES]].to_numpy()
            tables[f"{title.capitalize()}: {unit}"] = [[name, *rounded(values)] for name, *values in rows]
        shown = [{"title": title, "rows": rows} for title, rows in tables.items() if rows]
        return {"pairs": self.pairs, "findings": self.notes(), "tables": shown}

    @property
    def _is_feature(self) -> bool:
        return self.density is not None

    def _site_findings(self) -> list[str]:
        found = []
        if len(attention := self.table("attention")):
            most = attention.loc[attention["score"].idxmax()]
            found.append(f"From {self._token}, {most['score']:.0%} of its attention goes to {_named(most['name'])}.")
        if len(writes := self.table("writes")):
            strongest = writes.loc[writes["score"].abs().idxmax()]
            if abs(strongest["score"]) <= effects.logit_rounding(self.provenance()):
                return [*found, "What it adds to the logits of each pair's own tokens is within rounding."]
            found.append(f"Among each pair's own tokens, it {_writing(strongest)}.")
            if strongest["name"] != "answer" == writes["name"][0]:
                found.append(f"It adds {writes['score'][0]:+.3g} to the answer's logit.")
        return found

    def _feature_findings(self) -> list[str]:
        texts = "the task's clean prompts" if self.settings["own_texts"] else "the given texts"
        found = [f"It is active on {self.density:.2%} of the tokens of {texts}."]
        if len(promoted := self.table("promotes")):
            found.append(f"It promotes {', '.join(map(repr, promoted['name'][:3]))} most.")
        if self.link:
            found.append(f"Its page on Neuronpedia is {self.link}")
        return found

    def _sections(self, rows: int = 10) -> list[Section]:
        """The page, with at most so many `rows` of contexts, of tokens and of edges."""
        intervals = "In the tables, a score is a mean over pairs, and low and high bound its 95% interval."
        link = render("description.html", link=self.link) if self.link else ""
        return [
            Section(self.title, _NO_TABLE, [*self.notes(), intervals], html=link),
            *self._contexts(rows),
            *self._activation(),
            self._effect(),
            *self._attention(),
            *self._tokens(rows),
            *self._edges(rows),
            *self._pairs(),
        ]

    def _contexts(self, rows: int) -> list[Section]:
        title, shown = "Its strongest contexts", self.contexts[:rows]
        if not self._is_feature:
            return []
        if not shown:
            return [Section(title, _NO_TABLE, ["It is active on none of these texts. Give others with texts=."])]
        notes = ["Each row is the strongest token of one text, which is marked, with the tokens around it."]
        contexts = [{**each, "tokens": list(map(visible, each["tokens"]))} for each in shown]
        html = render("description.html", contexts=contexts, largest=max(shown[0]["activations"]))
        return [Section(title, self.table("contexts").head(rows), notes, html=html)]

    def _activation(self) -> list[Section]:
        meaning = "The score is its largest activation among those tokens of the clean prompt."
        table = self.table("activation")
        return [Section("Where it is active on the task", table, [meaning])] if len(table) else []

    @property
    def _token(self) -> str:
        positions = self.settings["positions"]
        if positions in ("all", "last"):
            return words.read_token(self.settings)
        return f"the last token of positions={positions!r}"

    @property
    def _sign(self) -> str:
        side = "above" if self.orientation > 0 else "below"
        return f"What contributes to {effects.behaviour(self.provenance())} scores {side} 0."

    def _effect(self) -> Section:
        positions = self.settings["positions"]
        where = "at every position" if positions == "all" else f"at positions={positions!r}"
        source = words.SOURCES[self.source]
        total = f"total is the change in {self.metric} when {self.site} is set to {source}, {where}."
        direct = "direct is the change with all later heads and MLPs frozen, and indirect is total minus direct."
        if len(self.table("effect")) == 1 and "direct" not in self.missing:
            return Section("Its effect", self.table("effect"), [total, self._sign])
        notes = [total, self.missing.get("direct", direct), self._sign]
        return Section("Its direct and total effect", self.table("effect"), notes)

    def _attention(self) -> list[Section]:
        title, table = "What it attends to", self.table("attention")
        if "attention" in self.missing:
            return [Section(title, _NO_TABLE, [self.missing["attention"]])]
        notes = [
            f"The score is its attention from {self._token} of the clean prompt, summed over the named tokens.",
            *_changed(table),
            "own token is the one that attends. A token in a slot counts in none of the last three rows.",
        ]
        if (total := table["score"].sum()) < 0.99:
            notes.append(f"The rows add up to only {total:.2f}. A learned sink or a hook takes the remainder.")
        return [Section(title, table, notes)] if len(table) else []

    def _tokens(self, rows: int) -> list[Section]:
        title, settings = "Which tokens it promotes and suppresses", self.settings
        if "tokens" in self.missing:
            return [Section(title, _NO_TABLE, [self.missing["tokens"]])]
        writer = f"one unit of {self.site}" if self._is_feature else self.site
        meaning = [
            f"The score is what {writer} adds directly to a token's logit at {self._token} of the clean prompt, "
            "less its mean over the vocabulary. Above 0 it promotes the token."
        ]
        if settings["soft_cap"]:
            meaning.append(f"That is before the model's soft cap of {settings['soft_cap']:g} on its logits.")
        if settings.get("hooks"):
            meaning.append("Any later change that your hooks make to the stream is left out.")
        ends = "promotes", "suppresses"
        both = [_quoted(self.table(end).head(rows)).rename(columns={"name": end}) for end in ends]
        caveat = "These are means over all pairs, so a token that is written for only one pair hardly shows."
        overall = Section(title, pd.concat(both, axis=1), [*meaning, caveat])
        if not len(writes := self.table("writes")):
            return [overall]
        columns = (
            "A row with several tokens has their mean, and an answer counts by its first token. rank is the median "
            "place of the row's best token, where 1 is the most promoted of the vocabulary. top is the share of pairs "
            "in which the row has the most promoted token, and bottom the share in which it has the most suppressed."
        )
        shown = writes.assign(rank=writes["rank"].map("{:,.0f}".format))
        shown[["top", "bottom"]] = writes[["top", "bottom"]].map("{:.0%}".format)
        return [
            Section("Which of each pair's own tokens it writes", shown, [*meaning, *_changed(writes), columns]),
            overall,
        ]

    def _edges(self, rows: int) -> list[Section]:
        if self._is_feature:
            return []
        if "edges" in self.missing:
            return [Section("What feeds it, and what it feeds", _NO_TABLE, [self.missing["edges"]])]
        settings, metric = self.settings, self.metric
        meaning = f"The score is a first-order estimate of the change in {metric} when that edge alone is patched."
        if settings["halfway"]:
            meaning = (
                f"The score estimates that edge's share of the total effect. As {metric} has no gradient at the clean "
                f"run, the gradient is taken with {self.site} half patched."
            )
        sections = []
        for part, title in ("inputs", "What feeds it"), ("outputs", "What it feeds"):
            table = self.table(part)
            notes = [f"The strongest {min(rows, len(table))} of {len(table):,} edges.", meaning, self._sign]
            if table["name"].head(rows).str.endswith(">").any():
                notes.append("<q>, <k> and <v> are a head's query, key and value inputs.")
            if settings["shared_keys"] and table["name"].head(rows).str.endswith(("<k>", "<v>")).any():
                notes.append("The number in a <k> or <v> name is that of a key-value head, which several heads share.")
            if settings["shared_keys"] and part == "inputs":
                notes.append(f"Only the part of an edge that passes through {self.site} is counted.")
            sections.append(Section(title, table.head(rows), notes))
        return sections

    def _pairs(self) -> list[Section]:
        table = self.table("pairs")
        for name in table.columns.intersection(["clean", "corrupt", "answer", "attends", "promotes", "suppresses"]):
            table[name] = table[name].map(lambda text: repr(shortened(text, _PROMPT)))
        notes = ["These are all the pairs, in the order of their absolute total effect."]
        if len(table) < self.pairs:
            half = len(table) // 2
            notes = [f"The {half} pairs of largest absolute total effect come first, and then the {half} of smallest."]
        notes.append("pair is the index in the task.")
        if "attends" in table:
            notes.append("attends is the token that gets the most attention.")
        if "promotes" in table:
            notes.append("promotes and suppresses are the tokens whose logits it raises and lowers most in that pair.")
        sides = list(table.columns.intersection(["clean", "corrupt"]))
        prompts = [(row["pair"], side, row[side]) for _, row in table.iterrows() for side in sides]
        return [
            Section("Where it matters most and least", table.drop(columns=sides), notes),
            Section("The prompts of those pairs", pd.DataFrame(prompts, columns=["pair", "prompt", "text"])),
        ]

    def _panels(self) -> list[_Panel]:
        metric, tables = self.metric, {part: self.table(part) for part in PARTS}
        tokens = _quoted(pd.concat([tables["promotes"].head(_TOKENS), tables["suppresses"].head(_TOKENS)[::-1]]))
        patched = f"change in {metric}", self.orientation, effects.rounding(self.provenance())
        written = "added to the logit", 1, effects.logit_rounding(self.provenance())
        estimated = (
            f"estimated change in {metric}",
            self.orientation,
            effects.rounding(self.provenance(), estimated=True),
        )
        effect = _Panel("effect of patching it", tables["effect"], *patched)
        activation = _Panel("where it is active", tables["activation"], "activation")
        return [
            activation if self._is_feature else effect,  # a feature has one effect, and a single bar would say nothing
            _Panel("what it attends to", tables["attention"], "attention"),
            _Panel("each pair's own tokens", tables["writes"], *written),
            _Panel("tokens over all pairs", tokens, *written),
            _Panel("what feeds it", tables["inputs"].head(_EDGES), *estimated),
            _Panel("what it feeds", tables["outputs"].head(_EDGES), *estimated),
        ]

    def _figure(self, title: str) -> Figure:
        """Blue helps the behaviour or promotes a token, and red does the opposite."""
        panels = [panel for panel in self._panels() if len(panel.bars)]
        figure, cells = plots.panels([name for name, *_ in panels], title, gap=0.15)
        for (_, table, unit, orientation, rounding), cell in zip(panels, cells, strict=True):
            figure.add_trace(plots.bars(table, "", unit, orientation, rounding).data[0], **cell)
            figure.update_xaxes(title_text=plots.label(unit), **cell)
        figure.update_yaxes(type="category", autorange="reversed", dtick=1, tickfont_size=12)
        legend = "Blue helps the behaviour or promotes a token,<br>and red does the opposite. Grey is rounding."
        figure.add_annotation(text=legend, x=0.5, y=0, xref="paper", yref="paper", yshift=-95, showarrow=False)
        return figure.update_layout(showlegend=False, margin_b=105, height=figure.layout.height + 55)


def _marked(context: Mapping[str, Any]) -> str:
    """A context as plain text, with its strongest token in double brackets."""
    words = list(map(visible, context["tokens"]))
    words[context["peak"]] = f"[[{words[context['peak']]}]]"
    return "".join(words)


def _quoted(table: pd.DataFrame) -> pd.DataFrame:
    """Quotes show a token's spaces and line breaks."""
    return table.assign(name=list(map(repr, table["name"])))


def _signed(value: float) -> str:
    return f"{value:+.3g}" if value else "0"


def _named(name: str) -> str:
    return f"its {name}" if name == "own token" else name if name == "other tokens" else f"the {name}"


def _writing(row: pd.Series) -> str:
    verb, end, share = ("promotes", "top", row["top"]) if row["score"] > 0 else ("suppresses", "bottom", row["bottom"])
    found = f"{verb} {_named(row['name'])} most, by {abs(row['score']):.3g} logits"
    return f"{found}, and that is its {end} token in {share:.0%} of the pairs" if share else found


def _changed(table: pd.DataFrame) -> list[str]:
    note = "The task has no slots, so changed tokens are those in which the clean prompt differs from the corrupt one."
    return [note] if (table["name"] == "changed tokens").any() else []
