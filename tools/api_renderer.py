"""How `make docs` shows a function or class. nbdev's own renderer fails on names imported only for type checking."""

import inspect
import re
import textwrap
from functools import cached_property
from itertools import groupby

from nbdev.process import Processor

import hubnotes as hn
from hubnotes.report.report import Report


def _signature(name, function):
    try:
        signature = inspect.signature(function)
    except ValueError:  # an exception class
        return name
    shown = [each for each in signature.parameters.values() if each.name not in ("self", "cls")]
    # The types are in the source; here they would bury the names and defaults.
    bare = signature.replace(parameters=[each.replace(annotation=each.empty) for each in shown])
    text = re.sub(r" -> .*", "", f"{name}{bare}")
    return textwrap.fill(text, 90, subsequent_indent="    ")


def _description(value):
    """A docstring as Markdown, with a table for each numpydoc section."""
    text = inspect.cleandoc(value.__doc__ or "")
    summary, *sections = re.split(r"\n\n(\w+)\n-+\n", text)
    parts = [summary]
    for section, body in zip(sections[::2], sections[1::2], strict=True):
        entries = [(head, " ".join(meaning.split())) for head, meaning in re.findall(r"(?m)^(\S.*)((?:\n +.*)*)", body)]
        if section == "Returns":
            parts += [f"**Returns** {kind}: {meaning}" for kind, meaning in entries]
            continue
        rows = ["| `{}` | {} | {} |".format(*head.partition(" : ")[::2], meaning) for head, meaning in entries]
        parts.append("\n".join([f"| {section.lower()[:-1]} | type and default | meaning |", "|--|---|------|", *rows]))
    return "\n\n".join(parts)


def _entry(name, value):
    heading = name if name == "Report" or isinstance(value, property | cached_property) else _signature(name, value)
    return f"```python\n{heading}\n```\n\n{_description(value)}"


class DefinitionsInOrder(Processor):
    """nbdev lists the definitions of one cell last to first."""

    def begin(self):
        runs = groupby(self.nb.cells, lambda cell: bool(cell.get("has_sd")))
        self.nb.cells = [cell for shown, cells in runs for cell in list(cells)[:: -1 if shown else 1]]


class Renderer:
    def __init__(self, value, **_):
        self.value = getattr(value, "py_func", value)  # the function behind a numba kernel

    def _repr_markdown_(self):
        name = self.value.__name__
        entries = [f"### {name}", _entry(name, self.value)]
        kinds = getattr(self.value, "__mro__", ())[: -1 if name == "Report" else 1]  # a report inherits its tables
        for member, value in {member: value for kind in kinds for member, value in vars(kind).items()}.items():
            value = value if isinstance(value, cached_property) else getattr(self.value, member, None)
            is_scikit_learns = member.startswith("set_") and member.endswith("_request")
            documented = (inspect.isroutine(value) or isinstance(value, property)) and value.__doc__
            if documented and not member.startswith("_") and not is_scikit_learns:
                entries.append(_entry(f"{name}.{member}", value))
        return "\n\n".join(entries)


class PublicNames(Processor):
    """A cell that is only the heading ### `name` gets that public name's description."""

    def cell(self, cell):
        if cell.cell_type == "markdown" and (heading := re.fullmatch(r"### `(\w+)`", cell.source.strip())):
            cell.source = Renderer(Report if heading[1] == "Report" else getattr(hn, heading[1]))._repr_markdown_()
