"""CSV and TSV, as programs and spreadsheets write them. Every cell is text, or None if empty."""

import csv
import io
import re
import statistics
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice

from rollbook_core.data.formats.text import BLANK, TextFile, bounded_lines, undecodable
from rollbook_core.data.names import ANSWER_NAMES, KNOWN, PROMPT_NAMES
from rollbook_core.data.rows import MAX_ROW_CHARS, BadRowError, Fields, Rows, fold, too_long
from rollbook_core.errors import DataError

DELIMITERS = {",": "CSV", ";": "CSV (semicolons)", "\t": "TSV", "|": "CSV (bars)"}
_ROWS_SEARCHED = 50
_NAME = re.compile(r"[^,;\t|\n]{1,64}")
_WORDS = re.compile(r"[^\W\d][\w.-]*(?: [^\W\d][\w.-]*)?")
_GROUPED_OR_DECIMAL = re.compile(r"-?[1-9]\d{0,2}[.,]\d{3}")
_TOTAL = re.compile(r"(?:sub|grand )?totals?:?", re.IGNORECASE)
_RULE = re.compile(r":?-{3,}:?|```\w*|")  # Markdown's, or an empty cell


@dataclass(frozen=True)
class Header:
    delimiter: str
    line: int  # its last line
    names: list[str]


def find_header(file: TextFile, known: Collection[str]) -> Header | None:
    """Return the first row near the top that qualifies as a header, under any delimiter.

    csv.Sniffer is no help here: prose has more commas than a table has delimiters.
    """
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARS))
    start = file.start(2**18)
    # A row with known names beats any other. Then several columns beat one, and the highest wins.
    candidates: list[tuple[tuple[int, int, int, int], Header]] = []
    for delimiter in DELIMITERS:
        rows = _first_rows(start, delimiter)
        if (place := _first_with_known_names(rows, known)) is not None:
            header = _top_of_table(rows, place, start.split("\n"))
            rank = (1, _width(header) > 1, -header.line, _width(header))
            candidates.append((rank, header))
        else:  # the first of the widest
            candidates += [((0, len(_possible_names(row)), -row.line, 0), row) for row in rows]
    return max(candidates, key=lambda candidate: candidate[0])[1] if candidates else None


def _first_rows(start: str, delimiter: str) -> list[Header]:
    reader = csv.reader(io.StringIO(start), delimiter=delimiter, skipinitialspace=True)
    rows = []
    with suppress(csv.Error):
        for cells in islice(filter(any, reader), _ROWS_SEARCHED):
            rows.append(Header(delimiter, reader.line_num, [cell.strip(BLANK) for cell in cells]))
    return rows


def _first_with_known_names(rows: list[Header], known: Collection[str]) -> int | None:
    """A title may hold one known name too, but not a prompt's in a row as wide as the table."""
    maybe_titles = []
    for place, row in enumerate(rows):
        hits = {fold(name) for name in _possible_names(row)}.intersection(known)
        if len(hits) > 1:
            return place
        # A lone letter is a name only in company: `a` is also a common answer.
        if any(len(hit) > 1 for hit in hits):
            below = statistics.mode([_width(each) for each in rows[place + 1 :]] or [0])
            is_prompt = hits <= PROMPT_NAMES or hits.isdisjoint(KNOWN)  # or mapped by the user
            if is_prompt and _width(row) >= below:
                return place
            maybe_titles.append(place)
    return maybe_titles[0] if maybe_titles else None


def _top_of_table(rows: list[Header], place: int, lines: list[str]) -> Header:
    """Under `word,opposite`, the row `input,output` is data, though only it has known names."""

    def is_spaced(row: Header) -> bool:  # as a title's commas are
        return f"{row.delimiter} " in lines[row.line - 1]

    header = found = rows[place]
    while place and rows[place - 1].line == rows[place].line - 1 and _width(found) > 1:
        place -= 1
        above = rows[place]
        if len(above.names) != len(found.names):
            break
        is_names = _width(above) == _width(found) and all(
            map(_WORDS.fullmatch, filter(None, above.names))
        )
        if is_names and is_spaced(above) == is_spaced(found):
            header = above
    return header


def _possible_names(row: Header) -> list[str]:
    return [name for name in row.names if _NAME.fullmatch(name)]


def _width(row: Header) -> int:
    return sum(map(bool, row.names))


def read_table(file: TextFile, header: Header, known: Collection[str]) -> Rows:
    names = _checked_names(file, header)
    # Some writers drop empty cells at the end, but a row without its answer was cut short.
    needed = max((i for i, name in enumerate(names, 1) if fold(name) in known), default=1)
    # Semicolons come from where 1.200 is twelve hundred, but also from other places.
    answers = [name for name in names if header.delimiter == ";" and fold(name) in ANSWER_NAMES]
    for line, cells in _records(file, header):
        where = f"{file.name}, line {line}"
        if isinstance(cells, BadRowError):
            yield where, cells
        # Joined files repeat their header.
        elif cells != header.names and not all(map(_RULE.fullmatch, cells)):
            row = _row(names, cells, needed)
            yield where, _unless_ambiguous(row, answers) if answers else row


def _checked_names(file: TextFile, header: Header) -> list[str]:
    where, names = f"{file.name}, line {header.line}", list(header.names)
    if error := undecodable("".join(names)):
        raise error.at(where)
    while names and not names[-1]:
        names.pop()
    seen = set()
    for name in filter(None, names):
        if name in seen:
            raise DataError(f"{where}: two columns are named `{name}`. Rename one.")
        seen.add(name)
    return names


def _row(names: list[str], cells: list[str], needed: int) -> Fields | BadRowError:
    if any(cells[len(names) :]):
        detail = f"{len(cells)} for {len(names)}. Put a cell that holds the delimiter in quotes"
        return BadRowError("the row has more cells than the header", detail)
    if len(cells) < needed:
        detail = f"there is none for `{names[needed - 1]}`"
        return BadRowError("the row has fewer cells than the header", detail)
    if _TOTAL.fullmatch(cells[0]) and not any(map(str.isalpha, "".join(cells[1:]))):
        return BadRowError("the row is a spreadsheet's total", "delete it")
    cells += [""] * (len(names) - len(cells))
    # A column with no name is a margin, or the index that pandas writes.
    row = {name: cell or None for name, cell in zip(names, cells, strict=False) if name}
    return undecodable("".join(cells)) or row


def _unless_ambiguous(row: Fields | BadRowError, answers: list[str]) -> Fields | BadRowError:
    for name in answers:
        if isinstance(row, dict) and _GROUPED_OR_DECIMAL.fullmatch(cell := row[name] or ""):
            whole, decimal = re.sub("[.,]", "", cell), cell.replace(",", ".") + "0"
            detail = f"`{name}` is {cell}. Write {whole} or {decimal}"
            return BadRowError("in a table with semicolons, a number has two meanings", detail)
    return row


def _records(file: TextFile, header: Header) -> Iterator[tuple[int, list[str] | BadRowError]]:
    with file.open() as stream:
        record: list[str] = []  # the lines of the row being read

        def lines() -> Iterator[str]:
            for line in islice(bounded_lines(stream), header.line, None):
                if line is None:
                    raise too_long().at(f"{file.name}, line {number}")
                record.append(line)
                yield line.lstrip("\ufeff")

        reader = csv.reader(lines(), delimiter=header.delimiter, skipinitialspace=True, strict=True)
        while True:
            number = header.line + reader.line_num + 1
            record.clear()
            try:
                cells = next(reader)
            except StopIteration:
                return
            except csv.Error as error:
                if len(record) > 1:  # it swallowed other rows, so skipping it would miscount
                    raise _unclosed(error).at(f"{file.name}, line {number}") from None
                if (repaired := _parse_loose_quotes(record[0], header.delimiter)) is None:
                    yield number, _unclosed(error)
                    continue
                cells = repaired
            yield number, [cell.strip(BLANK) for cell in cells]


def _parse_loose_quotes(line: str, delimiter: str) -> list[str] | None:
    """Read a line whose quotes break the rules in a way that has only one meaning."""
    tight = re.sub(rf'" +(?={re.escape(delimiter)}|$)', '"', line.rstrip(BLANK))
    with suppress(csv.Error):
        return next(csv.reader([tight], delimiter=delimiter, skipinitialspace=True, strict=True))
    return line.split("\t") if delimiter == "\t" else None  # plain TSV has no quoting


def _unclosed(error: csv.Error) -> BadRowError:
    if "field limit" in str(error):
        return too_long()
    return BadRowError("a quoted cell is not closed properly", 'write a quote inside it as ""')
