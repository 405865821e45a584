"""A view as one page that loads nothing from elsewhere, and as the files that lie beside that page."""

import os
import re
from base64 import b64encode
from collections.abc import Iterator
from functools import cache, partial
from html import escape
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import quote

from pydantic_core import to_json

from medprompt_dspy.report.charts import Chart
from medprompt_dspy.report.listing import QuestionList, listing
from medprompt_dspy.report.text import as_csv, as_latex, as_markdown, as_terminal
from medprompt_dspy.report.view import DataTable, SuspectList, Text, View
from medprompt_dspy.support.outputs import mark_of, signed

if TYPE_CHECKING:
    import jinja2

PAGE = "report.html"


class Viewable:
    """A result. It prints as a summary, and shows in a notebook as its page."""

    def view(self) -> View:
        raise NotImplementedError

    def report(self) -> str:
        """One HTML page that loads nothing from elsewhere."""
        return as_page(self.view())

    def _repr_html_(self) -> str:
        frame = 'title="Report" sandbox="allow-scripts allow-downloads" style="width:100%;height:720px;border:0"'
        return f'<div><iframe {frame} srcdoc="{escape(self.report())}"></iframe></div>'

    def __repr__(self) -> str:
        return as_terminal(self.view())


def as_page(view: View, home: Path | None = None) -> str:
    """Rows link to their runs if the page has a `home`, which is the folder that it will lie in."""
    link = partial(_link, home)
    doubts = [doubt for suspects in view.blocks(SuspectList) for doubt in suspects.doubts]
    questions = next(iter(view.blocks(QuestionList)), None)
    page = _template().render(
        view=view,
        mark=mark_of("page"),
        link=link,
        listing=listing(questions, doubts, link) if questions or doubts else None,
        lists_questions=questions is not None,
    )
    return signed(page, "page")


def files_of(view: View, home: Path | None = None) -> dict[str, bytes]:
    """The page, and each of its tables and charts, by their names in a folder."""
    files = {PAGE: as_page(view, home).encode()}
    files |= {f"{table.file}.csv": as_csv(table) for table in view.blocks(DataTable) if table.file}
    for chart in view.blocks(Chart):
        files[f"{chart.file}.svg"] = chart.svg
        if not chart.small:
            files[f"{chart.file}.png"] = chart.saved("png")
    return files


def files_for_papers(view: View, name: str = "table") -> dict[str, bytes]:
    return {f"{name}.md": as_markdown(view).encode(), f"{name}.tex": as_latex(view).encode()}


def _link(home: Path | None, run: Path | None) -> str:
    if home is None or run is None:
        return ""
    page, home = run.resolve() / PAGE, home.resolve()
    return quote(os.fsencode(Path(os.path.relpath(page, home)).as_posix())) if page.drive == home.drive else ""


def _sheets(table: DataTable) -> Iterator[DataTable]:
    """In parts that fit across a sheet of paper. Columns that are headed by a model need more room."""
    return table.split([1] * len(table.columns), 5 if table.groups else 7)


def _around_terms(text: Text) -> list[str]:
    """Its words in pieces, of which every second is the first use of a term."""
    pieces = [text.words]
    for term in text.terms:
        pieces[-1:] = re.split(rf"\b({re.escape(term)})\b", pieces[-1], maxsplit=1)
    return pieces


@cache
def _template() -> jinja2.Template:
    import jinja2

    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("medprompt_dspy.report"),
        autoescape=True,
        auto_reload=False,
        trim_blocks=True,
        lstrip_blocks=True,
        undefined=jinja2.StrictUndefined,
    )
    environment.filters |= {
        "around_terms": _around_terms,
        "base64": lambda content: b64encode(content).decode(),
        "csv": as_csv,
        "kind": lambda block: type(block).__name__,
        "percent": "{:.1%}".format,
        "sheets": _sheets,
    }
    environment.policies["json.dumps_function"] = lambda value, **_: to_json(value).decode()
    return environment.get_template("page.html")
