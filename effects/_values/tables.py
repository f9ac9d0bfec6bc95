"""Tables of slots, for a terminal and for a notebook. The first row has the headings, and the third column sizes."""

import html
import shutil

_GAP, _NARROWEST = "  ", 6


def _printable(table: list[list[str]]) -> list[list[str]]:
    return [[cell if cell.isprintable() else repr(cell) for cell in cells] for cells in table]


def as_text(table: list[list[str]]) -> str:
    """It fits the terminal's width. A cell that is too long goes on in the next line, so that no name is cut."""
    table = _printable(table)
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    room = shutil.get_terminal_size((120, 0)).columns - len(_GAP) * (len(widths) - 1)
    most = next((n for n in range(room, _NARROWEST, -1) if sum(min(n, w) for w in widths) <= room), _NARROWEST)
    widths, lines = [min(most, width) for width in widths], []
    for cells in table:
        while any(cells):
            pairs = enumerate(zip(cells, widths, strict=True))
            lines.append(_GAP.join(f"{cell:{'>' if n == 2 else '<'}{w}.{w}}" for n, (cell, w) in pairs).rstrip())
            cells = [cell[width:] for cell, width in zip(cells, widths, strict=True)]
    return "\n".join(lines)


def as_html(table: list[list[str]]) -> str:
    def row(tag: str, cells: list[str]) -> str:
        return "<tr>" + "".join(f"<{tag}>{html.escape(cell)}</{tag}>" for cell in cells) + "</tr>"

    header, *body = _printable(table)
    rows = "".join(row("td", cells) for cells in body)
    # The classes keep MathJax from typesetting a name that has dollar signs.
    return f'<table class="tex2jax_ignore mathjax_ignore"><thead>{row("th", header)}</thead>{rows}</table>'
