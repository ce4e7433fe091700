"""CPU time and memory of reading each format, here and, with --against, in another checkout of gpt2nb.

The two take turns, each in a fresh process with an empty cache, so that a busy machine slows both alike.
--formats also takes xlsx, yaml, docx, html and pdf, for which --megabytes 0.3,3 is plenty.
"""

import csv
import html
import json
import os
import random
import statistics
import tempfile
import time
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from common import MiB, arguments, header, in_fresh_process, manual, row

HERE = str(Path(__file__).parents[1])
COLUMNS = ["id", "date", "label", "text"]

Rows = Iterator[dict[str, object]]


def records(megabytes: float) -> Rows:
    """Seeded posts of about 150 bytes, each with an id, a date and a label beside its text."""
    words, chooser = manual().split(), random.Random(0)
    for number in range(int(megabytes * 10**6) // 150):
        text = " ".join(chooser.choices(words, k=16))
        yield {"id": number, "date": f"2024-03-{number % 28 + 1:02} 09:15", "label": "news", "text": text}


def write_csv(path: Path, rows: Rows) -> None:
    with path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.DictWriter(file, COLUMNS)
        writer.writeheader()
        writer.writerows(rows)


def write_jsonl(path: Path, rows: Rows) -> None:
    with path.open("w", encoding="utf-8", newline="") as file:
        file.writelines(json.dumps(record) + "\n" for record in rows)


def write_yaml(path: Path, rows: Rows) -> None:
    import yaml

    path.write_text(yaml.dump(list(rows), Dumper=yaml.CSafeDumper), "utf-8")


def write_xlsx(path: Path, rows: Rows) -> None:
    import openpyxl

    book = openpyxl.Workbook(write_only=True)
    sheet = book.create_sheet()
    sheet.append(COLUMNS)
    for record in rows:
        sheet.append([str(cell).lstrip("=") for cell in record.values()])  # with a leading =, it is a formula
    book.save(path)


def write_docx(path: Path, rows: Rows) -> None:
    import docx

    document = docx.Document()
    end = document.add_paragraph()
    for record in rows:
        end.insert_paragraph_before(str(record["text"]))
    document.save(str(path))


def write_html(path: Path, rows: Rows) -> None:
    path.write_text("".join(f"<p>{html.escape(str(record['text']))}</p>\n" for record in rows), "utf-8")


def write_pdf(path: Path, rows: Rows) -> None:
    import matplotlib
    from matplotlib.backends.backend_pdf import PdfPages
    from matplotlib.figure import Figure

    matplotlib.rcParams.update({"pdf.use14corefonts": True, "text.parse_math": False})
    with PdfPages(path) as pages:
        while lines := [str(record["text"]) for record in islice(rows, 50)]:
            page = Figure()
            page.text(0, 0, "\n".join(lines), size=4)
            pages.savefig(page)


WRITERS = {
    "csv": write_csv,
    "jsonl": write_jsonl,
    "yaml": write_yaml,
    "xlsx": write_xlsx,
    "docx": write_docx,
    "html": write_html,
    "pdf": write_pdf,
}


def write(path: str, megabytes: float) -> None:
    WRITERS[Path(path).suffix[1:]](Path(path), records(megabytes))


def measure(path: str) -> dict[str, float]:
    import resource

    from gpt2nb.data.corpus import read

    began = time.process_time()
    read(path)
    return {"seconds": time.process_time() - began, "peak": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024}


def measure_in(checkout: str, path: Path) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as cache:
        os.environ.update(PYTHONPATH=checkout, PYTHONSAFEPATH="1", GPT2NB_CACHE=cache)
        return in_fresh_process(measure, str(path))


if __name__ == "__main__":
    options = arguments(__doc__, formats="csv,jsonl", megabytes="20,200", against="", repeats=5)
    header("Posts", "File", "CPU time", "Of the other's time (median)", "Peak memory")
    for suffix in options.formats.split(","):
        for megabytes in map(float, options.megabytes.split(",")):
            ours, ratios = [], []
            with tempfile.TemporaryDirectory() as scratch:
                path = Path(scratch, f"posts.{suffix}")
                in_fresh_process(write, str(path), megabytes)  # a child's peak memory starts at its parent's
                name = f"{path.stat().st_size / 10**6:.2f} MB of {suffix.upper()}"
                for _ in range(options.repeats):
                    ours.append(measure_in(HERE, path))
                    if options.against:
                        ratios.append(ours[-1]["seconds"] / measure_in(options.against, path)["seconds"])
            seconds = statistics.median(found["seconds"] for found in ours)
            ratio = f"{statistics.median(ratios):.2f}" if ratios else ""
            row(f"{megabytes:g} MB", name, f"{seconds:.2f} s", ratio, f"{ours[0]['peak'] / MiB:.0f} MiB")
