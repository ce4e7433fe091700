"""Excel, Word, PDF, HTML and YAML files. All samples are model-written."""

import datetime
import io
import json
import sys
import zipfile

import pytest

from gpt2nb import read, read_dialogues
from gpt2nb.data.loading import load_data
from gpt2nb.data.read import libraries
from gpt2nb.errors import Error

pytestmark = pytest.mark.filterwarnings("ignore::gpt2nb.errors.Notice")

FAQ = [("Question", "Answer"), ("When do you open?", "At six."), ("How many ovens?", 2), ("Any rye?", "Yes,\nsliced.")]
TURNS = [(question, str(answer)) for question, answer in FAQ[1:]]


def turns(source, **options):
    return [dialogue.turns for dialogue in read_dialogues(source, **options)]


@pytest.fixture
def workbook(tmp_path):
    def workbook(change=None, **sheets):
        book = pytest.importorskip("openpyxl").Workbook()
        book.remove(book.active)
        for name, rows in sheets.items():
            sheet = book.create_sheet(name)
            for row in rows:
                sheet.append(row)
        if change:
            change(book)
        book.save(tmp_path / "a.xlsx")
        return tmp_path / "a.xlsx"

    return workbook


def rewritten(path, part, old, new):
    """Edit the XML of a zipped file, to make what the libraries cannot write."""
    with zipfile.ZipFile(io.BytesIO(path.read_bytes())) as source, zipfile.ZipFile(path, "w", 8) as target:
        for name in source.namelist():
            content = source.read(name)
            assert name != part or old.encode() in content
            target.writestr(name, content.replace(old.encode(), new.encode()) if name == part else content)
    return path


def pdf(*pages):
    """A PDF with a line of text on each page. An empty page stands for a scan."""
    font = "<< /F << /Type /Font /Subtype /Type1 /BaseFont /Helvetica >> >>"
    kids = " ".join(f"{3 + 2 * number} 0 R" for number in range(len(pages)))
    objects = ["<< /Type /Catalog /Pages 2 0 R >>", f"<< /Type /Pages /Kids [{kids}] /Count {len(pages)} >>"]
    for text in pages:
        stream = f"BT /F 12 Tf 20 50 Td ({text}) Tj ET"
        page = f"/Parent 2 0 R /MediaBox [0 0 300 99] /Resources << /Font {font} >> /Contents {len(objects) + 2} 0 R"
        objects += [f"<< /Type /Page {page} >>", f"<< /Length {len(stream)} >>\nstream\n{stream}\nendstream"]
    body = "%PDF-1.4\n"
    table = f"xref\n0 {len(objects) + 1}\n0000000000 65535 f \n"
    for number, content in enumerate(objects, 1):
        table += f"{len(body):010} 00000 n \n"
        body += f"{number} 0 obj\n{content}\nendobj\n"
    return f"{body}{table}trailer\n<< /Root 1 0 R /Size {len(objects) + 1} >>\nstartxref\n{len(body)}\n%%EOF\n"


# Excel


@pytest.mark.parametrize("above", [[], [("Our bakery",), ()]])
@pytest.mark.parametrize("margin", [(), (None, None)])
def test_a_workbook_reads_like_its_csv(workbook, above, margin):
    path = workbook(FAQ=[(*margin, *row) for row in [*above, *FAQ]], Empty=[])
    assert turns(path) == [dialogue.turns for dialogue in load_data(path, None, dialogues=False)[0]] == TURNS
    assert list(read(path, column="answer")) == [answer for _, answer in TURNS]


@pytest.mark.parametrize(
    ("value", "shown_as", "text"),
    [
        (2.0, "General", "2"),
        (0.1 + 0.2, "General", "0.3"),
        (0.125, "0.0%", "12.5%"),
        (501, "00000", "00501"),
        (True, "General", "TRUE"),
        (datetime.date(2024, 3, 4), "dd/mm/yyyy", "2024-03-04"),
        ('one_x000D_\n"two", three', "General", 'one\n"two", three'),
        ("    return x", "General", "    return x"),
    ],
)
def test_the_text_of_a_cell(workbook, told, value, shown_as, text):
    def formatted(book):
        book["FAQ"]["B2"].number_format = shown_as

    assert told(turns, workbook(formatted, FAQ=[FAQ[0], ("What?", value)])) == ([("What?", text)], "")


def test_a_formula_gives_its_saved_result(workbook, told):
    path = workbook(FAQ=[FAQ[0], ("Two and two?", "=2+2"), ("And three?", "=2+3"), ("By nought?", "#DIV/0!")])
    rewritten(path, "xl/worksheets/sheet1.xml", "2+2</f><v></v>", "2+2</f><v>4</v>")
    found, notice = told(turns, path)
    assert found == [("Two and two?", "4")]
    assert "1 formula with no saved result as empty, such as B3" in notice and "#DIV/0! in B4" in notice


def test_a_wrong_declared_size_cuts_nothing(workbook):
    assert turns(rewritten(workbook(FAQ=FAQ), "xl/worksheets/sheet1.xml", 'ref="A1:B4"', 'ref="A1:A1"')) == TURNS


def test_of_several_sheets_the_user_names_one_or_its_columns(workbook, told):
    path = workbook(Staff=[("name", "shift"), ("Tam", "early")], FAQ=FAQ)
    for reader in read, read_dialogues:
        with pytest.raises(Error, match="several sheets that could be meant: 'Staff', 'FAQ'.*sheet='Staff'"):
            reader(path)
    assert told(turns, path, sheet="FAQ") == (TURNS, "")
    found, notice = told(turns, path, prompt="question", response="answer")
    assert found == TURNS and "read the sheet 'FAQ', and left out 'Staff'" in notice
    with pytest.raises(Error, match="no sheet 'Stuff'. Did you mean 'Staff'"):
        read(path, sheet="Stuff")
    with pytest.raises(Error, match="sheet= names a sheet of an Excel workbook"):
        read(["a text"], sheet="FAQ")


def test_a_hidden_sheet_or_a_note_is_not_meant(workbook, told):
    def hide(book):
        book["Lists"].sheet_state = "hidden"

    found, notice = told(turns, workbook(hide, About=[("Ask Tam before you edit.",)], FAQ=FAQ, Lists=[("a", "b")]))
    assert found == TURNS and "left out 'About', 'Lists'" in notice


# Word, PDF and HTML


@pytest.fixture
def document():
    return pytest.importorskip("docx").Document()


def test_a_word_document_gives_its_paragraphs_and_tables_in_order(document, tmp_path, told):
    document.add_heading("Kitchen rules")
    paragraph = document.add_paragraph("Wash your ")
    paragraph.add_run("han").bold = True
    paragraph.add_run("ds first.")
    for cell, text in zip(document.add_table(1, 2).rows[0].cells, ("Oven", "220")):
        cell.text = text
    document.add_paragraph("CHANGES")
    document.sections[0].header.paragraphs[0].text = "Page one"
    document.save(tmp_path / "a.docx")
    changes = "<w:del><w:r><w:delText>Leave</w:delText></w:r></w:del><w:ins><w:r><w:t>Sweep up.</w:t></w:r></w:ins>"
    corpus, notice = told(
        read, rewritten(tmp_path / "a.docx", "word/document.xml", "<w:r><w:t>CHANGES</w:t></w:r>", changes)
    )
    assert list(corpus) == ["Kitchen rules\nWash your hands first.\nOven\t220\nSweep up.\n"]
    assert notice == "a.docx: left out its headers."


def test_a_word_document_goes_through_the_rules_for_text(document, tmp_path):
    for line in "Customer: Any rye?", "Agent: Plenty.":
        document.add_paragraph(line)
    document.save(tmp_path / "a.docx")
    assert turns(tmp_path / "a.docx") == [("Any rye?", "Plenty.")]
    assert list(read(tmp_path / "a.docx", separator="\n")) == ["Customer: Any rye?", "Agent: Plenty."]


def test_a_pdf_gives_its_text_and_names_pages_without_any(save, told):
    pytest.importorskip("pypdf")
    corpus, notice = told(read, save("a.pdf", pdf("Wash your hands first.", "", r"Sift the \257our.")))
    assert list(corpus) == ["Wash your hands first.\nSift the flour.\n"] and "no text on 1 page" in notice
    scan = save("scan.pdf", pdf("", ""))
    with pytest.raises(Error, match="scan.pdf has no text, so its pages are scanned.*OCR"):
        read(scan)
    assert "scan.pdf: skipped: has no text" in told(read, scan.parent)[1]


PAGE = """<!DOCTYPE html><html><head><title>Tab</title><style>p {color: red}</style></head><body><!-- draft -->
<h1>Kitchen   rules</h1>
<p>Wash your <b>han</b>ds
   first &amp; last.<br>Always.</p><script>track()</script>
<ul><li>Flour<li>Café salt</ul>
<table><tr><td>Oven </td>
<td> 220</td></tr></table><pre>if hot:
    bake()</pre></body></html>"""


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_a_page_gives_what_a_browser_shows(save, encoding):
    pytest.importorskip("bs4")
    text = "Kitchen rules\nWash your hands first & last.\nAlways.\nFlour\nCafé salt\nOven\t220\nif hot:\n    bake()\n"
    assert list(read(save("a.html", PAGE.encode(encoding)))) == [text]


def test_a_pages_table_goes_through_the_rules_for_text(save):
    pytest.importorskip("bs4")
    assert turns(save("a.html", "<table><tr><th>Question<th>Answer<tr><td>Open?<td>Yes</table>")) == [("Open?", "Yes")]


def test_a_folders_documents_are_text_but_a_chats_are_attachments(save, told):
    pytest.importorskip("pypdf")
    chat = "04/03/2024, 09:15 - Ida: the menu\n04/03/2024, 09:16 - Tam: thanks\n"
    save("all/a menu.pdf", pdf("Rye and buns.")), save("all/settings.yml", "colour: red")
    folder = save("all/chat.txt", chat).parent
    corpus, notice = told(read, folder)
    assert list(corpus) == ["Rye and buns.\n", chat] and "skipped 'settings.yml' beside the data" in notice
    assert [dialogue.turns for dialogue in load_data(folder, None, dialogues=False)[0]] == [("the menu", "thanks")]


# YAML


def test_yaml_reads_like_its_json(save, told):
    text = "topics:\n- bread\nconversations:\n- - Open?\n  - Yes\n- - When?\n  - 06:30\n  - Room?\n  - 007\n"
    path = save("talk/a.yml", text)
    save("talk/README.md", "About these talks")
    for source in path, path.parent:
        data, _ = load_data(source, None, dialogues=False)
        assert [dialogue.turns for dialogue in data] == [("Open?", "Yes"), ("When?", "06:30", "Room?", "007")]


def test_yaml_keeps_the_types_that_json_has(save):
    text = "question: Version?\nanswer: 3.10\n---\nquestion: Order?\nanswer: {buns: 2, hot: true, note: null, ok: No}\n"
    order = json.dumps({"buns": 2, "hot": True, "note": None, "ok": "No"})
    assert turns(save("b.yaml", f"```yaml\n{text}```\n")) == turns(save("a.yaml", text))
    assert turns(save("a.yaml", text)) == [("Version?", "3.10"), ("Order?", order)]


ALIASES = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(40))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("- text: a\n\t- text: b\n", "line 2 of a.yml is not valid.*Indent with spaces"),
        ("text: a\ntext: b\n", "line 2 of a.yml is not valid: the key 'text' comes twice"),
        ("- !money 3\n", "line 1 of a.yml is not valid"),
        ("&all [*all]", "holds itself"),
        (ALIASES, "unpacks to more than the limit"),
        ("# nothing yet\n", "a.yml is empty"),
    ],
    ids=["tab", "key", "tag", "circle", "aliases", "empty"],
)
def test_bad_yaml_is_refused_with_its_cause(save, text, message):
    with pytest.raises(Error, match=message):
        read(save("a.yml", text))


# All of them

NEEDS = [("a.xlsx", "openpyxl", "openpyxl"), ("a.docx", "docx", "python-docx"), ("a.pdf", "pypdf", "pypdf")]


@pytest.mark.parametrize(("name", "module", "package"), [*NEEDS, ("a.html", "bs4", "beautifulsoup4")])
def test_a_missing_library_gives_the_line_to_install_it(save, monkeypatch, name, module, package):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(Error, match=rf"`pip install {package}`.*gpt2nb\[documents\]"):
        read(save(name, "anything"))


@pytest.mark.parametrize(("name", "module", "_"), NEEDS)
def test_a_damaged_file_is_refused_by_name(save, name, module, _):
    pytest.importorskip(module)
    with pytest.raises(Error, match=f"{name} is no .*, or is damaged or has a password"):
        read(save(name, b"\xd0\xcf\x11\xe0 and no more"))


@pytest.mark.parametrize(("name", "module", "_"), NEEDS[:2])
def test_a_zipped_file_past_the_limit_is_refused_unparsed(tmp_path, monkeypatch, name, module, _):
    pytest.importorskip(module)
    monkeypatch.setattr(libraries, "UNPACKED_LIMIT", 2**20)
    with zipfile.ZipFile(tmp_path / name, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("part.xml", bytes(2**20 + 1))
    with pytest.raises(Error, match=f"{name} unpacks to more than the limit of 1"):
        read(tmp_path / name)
