"""Filling in a page's template. Every page extends `base.html`, and loads nothing from elsewhere."""

from functools import cache
from html import escape
from typing import TYPE_CHECKING, Any

from pydantic_core import to_json

from medprompt_dspy.report import wording

if TYPE_CHECKING:
    import jinja2


@cache
def _templates() -> "jinja2.Environment":
    import jinja2

    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("medprompt_dspy.report"),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
        undefined=jinja2.StrictUndefined,
    )
    environment.filters |= wording.FILTERS
    environment.policies["json.dumps_function"] = lambda value, **_: to_json(value).decode()
    return environment


def render(template: str, **values: Any) -> str:
    """The page from a template in this folder, or from one named by its path in the package."""
    return _templates().get_template(template).render(**values)


def inline(page: str) -> str:
    """The page in a frame of its own, for a notebook."""
    frame = 'title="Report" sandbox="allow-scripts allow-downloads" style="width:100%;height:720px;border:0"'
    return f'<div><iframe {frame} srcdoc="{escape(page)}"></iframe></div>'
