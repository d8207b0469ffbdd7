"""The pieces of a self-contained page. All text is escaped here, and nowhere else."""

import base64
import io
from collections.abc import Iterable, Sequence
from html import escape
from pathlib import Path

from dmast.report.drawing import Figure

_OPENING = (
    '<!doctype html>\n<html lang="en"><head><meta charset="utf-8"><meta name="generator" content="dmast">'
)
_POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"
_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; color: #1c1c1c; background: white; max-width: 1100px;
       margin: 2em auto; padding: 0 1em; overflow-wrap: anywhere }
h1 { font-size: 1.7em; margin-bottom: 0.2em }
h2 { font-size: 1.35em; margin-top: 2em; border-bottom: 2px solid #1f4e79 }
h3 { font-size: 1.05em; margin: 1.6em 0 0.2em }
p { margin: 0.2em 0 0.7em; color: #444 }
img { display: block; width: 100%; height: auto; margin: 0.4em 0 }
table { border-collapse: collapse; font-variant-numeric: tabular-nums; margin: 0.5em 0 }
th, td { padding: 0.2em 1.6em 0.2em 0; border-bottom: 1px solid #e2e2e2; text-align: left;
         vertical-align: top; white-space: pre-line }
th { font-weight: 600; overflow-wrap: normal }
.numbers :is(th, td):not(:first-child) { text-align: right }
summary { cursor: pointer; margin-top: 1em; color: #1f4e79 }
"""


def element(tag: str, text: object) -> str:
    return f"<{tag}>{escape(str(text))}</{tag}>"


def facts(rows: Iterable[Sequence[object]]) -> str:
    """A table whose rows each begin with a name."""
    lines = (element("th", name) + "".join(element("td", cell) for cell in rest) for name, *rest in rows)
    return "<table>" + "".join(f"<tr>{line}</tr>" for line in lines) + "</table>"


def numbers(rows: Sequence[Sequence[str]]) -> str:
    """A table whose first row is its heading."""
    lines = (
        "".join(element("td" if index else "th", cell) for cell in row) for index, row in enumerate(rows)
    )
    return '<table class="numbers">' + "".join(f"<tr>{line}</tr>" for line in lines) + "</table>"


def folded(summary: str, content: str) -> str:
    return f"<details>{element('summary', summary)}{content}</details>"


def picture(figure: Figure, description: str) -> str:
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png")
    figure.clear()
    encoded = base64.b64encode(buffer.getvalue()).decode()
    return f'<img alt="{escape(description)}" src="data:image/png;base64,{encoded}">'


def page(title: str, body: Iterable[str]) -> str:
    head = (
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">'
        f"{element('title', title)}<style>{_STYLE}</style>"
    )
    content = "\n".join([element("h1", title), *body])
    return f"{_OPENING}{head}</head><body>\n{content}\n</body></html>\n"


def is_report(path: Path) -> bool:
    """Whether the file is empty or a page of ours, so that nothing is lost if it is replaced."""
    with path.open("rb") as file:
        return file.read(len(_OPENING)) in (_OPENING.encode(), b"")
