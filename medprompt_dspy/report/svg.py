"""A figure as SVG that can sit in a page beside others."""

import io
import re
from xml.etree import ElementTree

from matplotlib.figure import Figure

from medprompt_dspy.report.figure import any_script
from medprompt_dspy.report.palette import VARIABLES
from medprompt_dspy.support.digests import digest

_COLOUR = re.compile("|".join(VARIABLES))


def inline_svg(figure: Figure, description: str, css_class: str) -> str:
    """It takes the page's font and colours, and a labelled point tells its name when pointed at."""
    named = [line for axes in figure.axes for line in axes.lines if not str(line.get_label()).startswith("_child")]
    tips = {f"tip{number}": str(line.get_label()) for number, line in enumerate(named)}
    for line, gid in zip(named, tips, strict=True):
        line.set_gid(gid)
    file = io.BytesIO()
    with any_script():
        figure.savefig(file, format="svg", transparent=True)
    root = ElementTree.fromstring(file.getvalue())
    # Its metadata has the time of day, and its style sheet would apply to the whole page.
    for part in [*root.findall("{*}metadata"), *root.findall("{*}defs/{*}style/..")]:
        root.remove(part)
    prefix = digest(description, css_class, tips)[:6]  # Ids are shared by the whole page.
    for element in list(root.iter()):
        if tip := tips.get(element.get("id", "")):
            ElementTree.SubElement(element, "title").text = tip
        element.tag = element.tag.rpartition("}")[2]
        element.attrib = {
            name.rpartition("}")[2]: _for_page(name, value, prefix)
            for name, value in element.items()
            if (element.tag, name) != ("g", "id")
        }
    root.attrib = {"viewBox": root.attrib["viewBox"], "class": css_class, "role": "img", "aria-label": description}
    return ElementTree.tostring(root, encoding="unicode")


def _for_page(name: str, value: str, prefix: str) -> str:
    if name == "style":
        return _COLOUR.sub(lambda colour: f"var({VARIABLES[colour[0]]})", value)
    return f"c{prefix}{value}" if name == "id" else value.replace("#", f"#c{prefix}")
