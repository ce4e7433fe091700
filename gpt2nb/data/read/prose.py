"""The text of Word, PDF and HTML files: a line for each paragraph, and tabs between the cells of a table's row."""

import re
import unicodedata
from collections.abc import Iterable
from typing import Any

from ..notes import Notes, listed
from .decoding import File, NotData
from .libraries import imported, parsing, whole_file, whole_text, whole_zip

# Word keeps a second copy of each text box for older programs, and the old place of text that was moved.
_IS_SHOWN = "not(ancestor::*[local-name() = 'Fallback' or local-name() = 'moveFrom' or local-name() = 'del'])"
_SIDE_PART = re.compile(r"/word/(header|footer|footnote|endnote|comment)s?\d*\.xml")
_HAS_WORDS = re.compile(rb"<w:t[ >]")
_LIGATURE = re.compile("[\ufb00-\ufb06]")  # such as the one glyph in which a typesetter joins f and i

_UNSEEN = ["title", "script", "style", "template", "noscript", "svg"]
_BLOCKS = {"address", "article", "aside", "blockquote", "caption", "dd", "details", "div", "dt", "figcaption", "footer"}
_BLOCKS |= {"h1", "h2", "h3", "h4", "h5", "h6", "header", "li", "main", "nav", "p", "pre", "section", "summary", "tr"}
_CELLS = ("td", "th")
_SPACES = re.compile(r"[ \t\n\f]+")


def word_text(path: File, notes: Notes) -> str:
    """Return the body of a Word document, as it reads with its tracked changes accepted."""
    docx = imported("docx", "python-docx", notes.place)
    with parsing(notes.place, "Word document (.docx)"):
        document = docx.Document(whole_zip(path, notes.place))
        pieces = []
        last_row = last_cell = None
        for paragraph in document.element.body.xpath(f".//w:p[{_IS_SHOWN}]"):
            row, cell = (next(paragraph.iterancestors(tag), None) for tag in ("{*}tr", "{*}tc"))
            if row is None or row is not last_row:
                pieces.append("\n")
            else:
                pieces.append(" " if cell is last_cell else "\t")
            runs = paragraph.xpath(f".//w:r[{_IS_SHOWN}]")
            pieces += [run.text for run in runs if next(run.iterancestors("{*}p")) is paragraph]
            last_row, last_cell = row, cell
        for part in document.part.package.iter_parts():
            side = _SIDE_PART.fullmatch(part.partname)
            if side and _HAS_WORDS.search(part.blob):
                notes.add(f"left out its {side[1]}s")
    return "".join(pieces[1:]) + "\n"


def pdf_text(path: File, notes: Notes) -> str:
    """Return the text of a PDF's pages, with its lines as they are printed."""
    pypdf = imported("pypdf", "pypdf", notes.place)
    with parsing(notes.place, "PDF"):
        pages = [page.extract_text().strip("\n") for page in pypdf.PdfReader(whole_file(path, notes.place)).pages]
    blank = [number for number, page in enumerate(pages, 1) if not page.strip()]
    if len(blank) == len(pages):
        raise NotData(
            f"{notes.place} has no text, so its pages are scanned pictures or are blank. "
            "Run it through text recognition (OCR) first, or pass the document that it was made from."
        )
    notes.add("found no text on {}, perhaps scanned", "page", len(blank), f": {listed(blank)}")
    text = "".join(page + "\n" for page in pages if page.strip())
    return _LIGATURE.sub(lambda glyph: unicodedata.normalize("NFKC", glyph[0]), text)


def html_text(pieces_of_html: Iterable[str], notes: Notes) -> str:
    """Return the text that a browser shows of a page."""
    bs4 = imported("bs4", "beautifulsoup4", notes.place)
    with parsing(notes.place, "HTML page"):
        page = bs4.BeautifulSoup(whole_text(pieces_of_html, notes.place), "html.parser")
    notes.add("took the text of the page, without its tags")
    pieces = ["\n"]
    follows_a_cell = False
    pending: list[tuple[Any, bool]] = [(page, False)]
    while pending:
        node, is_preformatted = pending.pop()
        if node is None:  # the edge of a block
            if not pieces[-1].endswith("\n"):
                _break(pieces, "\n")
        elif type(node) is bs4.NavigableString:  # and no comment or declaration
            if text := str(node) if is_preformatted else _collapsed(node, pieces[-1]):
                pieces.append(text)
        elif node.name == "br":
            _break(pieces, "\n")
        elif node.name and node.name not in _UNSEEN:
            if node.name in _CELLS and follows_a_cell:
                _break(pieces, "\t")
            if node.name in ("tr", *_CELLS):
                follows_a_cell = node.name != "tr"
            edge = [None] if node.name in _BLOCKS else []
            for child in reversed([*edge, *node.contents, *edge]):
                pending.append((child, is_preformatted or node.name == "pre"))
    return "".join(pieces).lstrip("\n").rstrip() + "\n"


def _break(pieces: list[str], gap: str) -> None:
    """End a line or a cell with `gap`, in place of any space at its end."""
    pieces[-1] = pieces[-1].rstrip(" ")
    pieces.append(gap)


def _collapsed(text: str, before: str) -> str:
    """Return text with one space for each run of white space, and none at the start of a line or cell."""
    spaced = _SPACES.sub(" ", text)
    return spaced.lstrip(" ") if before.endswith((" ", "\t", "\n")) else spaced
