"""One self-contained HTML page of sentences, tables and charts. All text is escaped here."""

import re
from collections.abc import Iterable, Sequence
from html import escape

Rows = Iterable[Sequence[object]]

_NUMBER = re.compile(r"[\d,.]+%?|-")
_POLICY = "default-src 'none'; style-src 'unsafe-inline'"
_STYLE = """
body { margin: 0; background: #f7f8fa; color: #1d2939; font: 15px/1.5 system-ui, sans-serif; }
main { max-width: 960px; margin: 0 auto; padding: 32px 16px; }
h1 { margin: 0 0 8px; font-size: 26px; }
h2 { margin: 0 0 12px; font-size: 17px; }
p { margin: 4px 0; color: #475467; overflow-wrap: anywhere; }
section { margin: 20px 0; padding: 20px; background: #fff; border: 1px solid #e4e7ec; border-radius: 8px; }
section p { font-size: 13px; }
figure, .table { margin: 0 0 12px; overflow-x: auto; }
svg { display: block; width: 100%; min-width: 620px; height: auto; }
table { width: 100%; border-collapse: collapse; font-size: 14px; font-variant-numeric: tabular-nums; }
th, td { padding: 5px 10px; text-align: left; white-space: nowrap; }
th { color: #667085; font-size: 13px; font-weight: 500; }
tr.first td { border-top: 1px solid #e4e7ec; }
.number { text-align: right; }
"""


def page(title: str, lead: Iterable[str], sections: Iterable[str]) -> str:
    return (
        '<!DOCTYPE html>\n<html lang="en">\n<head>\n<meta charset="utf-8">\n'
        '<meta name="viewport" content="width=device-width, initial-scale=1">\n'
        f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">\n'
        f"<title>{_text(title)}</title>\n<style>{_STYLE}</style>\n</head>\n<body>\n<main>\n"
        f"<h1>{_text(title)}</h1>\n{_paragraphs(lead)}{''.join(sections)}</main>\n</body>\n</html>\n"
    )


def section(
    title: str, charts: Iterable[str], headings: Sequence[str], rows: Rows, notes: Iterable[str]
) -> str:
    """`charts` are SVG from `gateway.reports.charts`."""
    figures = "".join(f"<figure>{svg}</figure>\n" for svg in charts)
    body = figures + _table(headings, rows) + _paragraphs(notes)
    return f"<section>\n<h2>{_text(title)}</h2>\n{body}</section>\n"


def _table(headings: Sequence[str], values: Rows) -> str:
    """Rows that share their first cell form a group, which is named once."""
    rows = [[_cell(value) for value in row] for row in values]
    numeric = [all(_NUMBER.fullmatch(row[at]) for row in rows) for at in range(len(headings))]
    lines = [f"<tr>{_cells('th', headings, numeric)}</tr>"]
    for number, row in enumerate(rows):
        if number and rows[number - 1][0] == row[0]:
            lines.append(f"<tr>{_cells('td', ['', *row[1:]], numeric)}</tr>")
        else:
            lines.append(f'<tr class="first">{_cells("td", row, numeric)}</tr>')
    return '<div class="table"><table>\n' + "\n".join(lines) + "\n</table></div>\n"


def _cells(tag: str, texts: Sequence[str], numeric: Sequence[bool]) -> str:
    return "".join(
        f'<{tag} class="number">{_text(text)}</{tag}>' if is_number else f"<{tag}>{_text(text)}</{tag}>"
        for text, is_number in zip(texts, numeric, strict=True)
    )


def _cell(value: object) -> str:
    return "-" if value is None else f"{value:,}" if isinstance(value, int) else str(value)


def _paragraphs(texts: Iterable[str]) -> str:
    return "".join(f"<p>{_text(text)}</p>\n" for text in texts)


def _text(text: str) -> str:
    # A file's name may hold bytes that are no text at all.
    return escape("".join(char if char.isprintable() else "\ufffd" for char in text))
