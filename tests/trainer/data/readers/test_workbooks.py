"""An .xlsx file gives what its cells show."""

import datetime
import io
import zipfile

import openpyxl
import pytest

from tests.trainer.data.samples import pair, reasons
from tuneyard.reading.readers import workbooks
from tuneyard.reading.readers.cell_formats import UnknownFormatError, shown

MOMENT = datetime.datetime(2024, 3, 7, 15, 4, 5)
TABLE = [["prompt", "response"], ["Say hello", "Hello there"]]


def workbook(**sheets):
    """A cell is a value, or a value and its number format."""
    book = openpyxl.Workbook()
    book.remove(book.active)
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for number, row in enumerate(rows, 1):
            for column, cell in enumerate(row, 1):
                written = sheet.cell(number, column, cell[0] if isinstance(cell, tuple) else cell)
                written.number_format = cell[1] if isinstance(cell, tuple) else written.number_format
    book.save(content := io.BytesIO())
    return content.getvalue()


@pytest.mark.parametrize(
    ("value", "number_format", "text"),
    [
        (7, "General", "7"),
        (7.0, "@", "7"),
        (0.1 + 0.2, "General", "0.3"),
        (-1e20, "General", "-1E+20"),
        (7, "000", "007"),
        (1.5, "0.00", "1.50"),
        (2.675, "0.00", "2.68"),
        (0.5, "#.##", ".5"),
        (-0.001, "0.0", "0.0"),
        (0.256, "0.0%", "25.6%"),
        (1234567.891, "#,##0.00", "1,234,567.89"),
        (0, "#,##0", "0"),
        (1234567, '0.0,," M"', "1.2 M"),
        (-1234.5, '"$"#,##0.00', "-$1,234.50"),
        (-1234, "#,##0_);[Red](#,##0)", "(1,234)"),
        (0, '_(* #,##0_);_(* \\(#,##0\\);_(* "-"_);_(@_)', "-"),
        (9.5, "0.00\\ [$€-407]", "9.50 €"),
        (99999, "0.00E+00", "1.00E+05"),
        (0.00012, "0.0E+00", "1.2E-04"),
        (5551234, "000-0000", "555-1234"),
        (MOMENT, "mm-dd-yy", "2024-03-07"),
        (MOMENT, "dd/mm/yyyy hh:mm:ss", "07/03/2024 15:04:05"),
        (MOMENT, "[$-409]dddd, mmm d, yy;@", "Thursday, Mar 7, 24"),
        (MOMENT.time(), "h:mm AM/PM", "3:04 PM"),
        (datetime.time(0, 4, 5, 250_000), "mm:ss.00", "04:05.25"),
        (datetime.timedelta(hours=26, minutes=3), "[h]:mm", "26:03"),
    ],
    ids=str,
)
def test_number_formats(value, number_format, text):
    assert shown(value, number_format) == text


@pytest.mark.parametrize("number_format", ["# ?/?", "[>9]0;0.0", "##0.0E+0"])
def test_other_formats_are_not_guessed(number_format):
    with pytest.raises(UnknownFormatError):
        shown(1.5, number_format)


def test_a_sheet_equals_the_table_that_it_shows(bench):
    cells = [(7, "000"), (1.5, "0.00"), (MOMENT, "yyyy-mm-dd"), True, "Two_x000D_\nlines", "007"]
    rows = [["Text"], [], ["Prompt", "Response"], *(["a", cell] for cell in cells), [None, " "]]
    data = bench.rows(workbook(Notes=[["Ask Sam"]], Answers=rows), "upload")
    same = [pair("a", text) for text in ("007", "1.50", "2024-03-07", "TRUE", "Two\nlines", "007")]
    assert data.fingerprint == bench.rows(same).fingerprint
    assert data.train.column("line").tolist() == list(range(4, 10))
    assert ["'Notes'" in warning for warning in data.report.warnings] == [True, False]


def test_a_cell_that_shows_no_answer_breaks_its_row_if_it_is_used(bench):
    rows = [["prompt", "response", "id"], ["a", "b", "#N/A"], ["a", "b", "=1+1"], ["a", "#N/A"], ["a", "=1+1"]]
    message = bench.error(workbook(Sheet=rows), "a.xlsx")
    assert "row 4: the response is the error #N/A" in message
    assert "row 5: the response is a formula that was never calculated" in message
    assert reasons(bench.reports[-1].dropped_rows) == {"invalid": [4, 5]}


def test_of_several_sheets_with_data_the_spec_names_one(bench):
    assert "'train', 'test'" in bench.error(workbook(train=TABLE, test=[*TABLE, ["a", "b"]]), "a.xlsx")
    data = bench.prepare({"source": "a.xlsx", "sheet": "train"}, eval={"source": "a.xlsx", "sheet": "test"})
    assert (len(data.train), len(data.eval), data.report.files[0].source) == (1, 2, "a.xlsx [train]")
    assert "has no sheet 'tset'" in bench.error(None, {"source": "a.xlsx", "sheet": "tset"})


def test_what_is_no_sound_workbook_is_an_error(bench):
    content = workbook(Sheet=TABLE)
    assert "is damaged" in bench.error(content[:-99], "a.xlsx")
    with zipfile.ZipFile(archive := io.BytesIO(), "w") as members:
        members.writestr("a.csv", "text\na\n")
    assert "unpack it" in bench.error(archive.getvalue(), "a.zip")
    assert "data.columns" in bench.error(workbook(Sheet=[["q", "a"]]), "a.xlsx")
    with zipfile.ZipFile(archive := io.BytesIO(content), "a") as members:
        members.writestr("xl/media/large.png", "")
        members.getinfo("xl/media/large.png").file_size = workbooks.MAX_UNPACKED_BYTES
    assert "unpacks to more than" in bench.error(archive.getvalue(), "a.xlsx")
