"""Separating the data rows of a text file or a sheet from its titles, header and comments."""

import math
import re
from array import array
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from rnn_track.errors import ArgumentError, InputError
from rnn_track.sysid.io.cells import (
    NUMBER_PATTERN,
    detect_decimal_marks,
    is_missing_value,
    is_number_or_timestamp,
)
from rnn_track.sysid.io.tables import Column, RowGap, Table, TableFormat, match_column_name

type Row = list[str]

_COMMENT_PATTERN = re.compile(r"\s*(%|//|#(?!N/A|[A-Z/0]+[!?]))")  # excludes #N/A and #DIV/0!
_SUMMARY_PATTERN = re.compile(
    r"(grand )?totals?|sum|mean|average|avg|median|std|std?dev|min|max|count"
)
_BLANK_PATTERN = re.compile(r'[\s,;|"]*')
_MAX_PREAMBLE_ROWS = 1000  # searched for the header


class _DataLines(NamedTuple):
    line_numbers: Sequence[int]  # 1-based
    gaps: list[RowGap]


class TableParser:
    """Finds the header and the data rows among the lines of a file.

    Args:
        path: The file, for messages.
        lines: The lines of a text file or the rows of a sheet. None continues a quoted cell of the
            previous line.
        split_line: Splits a line into cells. The cells are not stored.
        format: The format options.
        columns: The columns that will be requested. Their names identify the header.
    """

    def __init__(
        self,
        path: Path,
        lines: Sequence[Any],
        split_line: Callable[[Any], Row],
        format: TableFormat,
        columns: Sequence[Column],
    ):
        self.path = path
        self.lines = lines
        self.split_line = split_line
        self.format = format
        self.requested_names = [
            name for name in columns if isinstance(name, str) and not name.isdecimal()
        ]
        nonblank = array("q", (index for index, line in enumerate(lines) if not is_blank_row(line)))
        rows = (split_line(lines[index]) for index in subsample_lines(nonblank))
        self.example_rows = [row for row in rows if any(map(is_number_or_timestamp, row))]
        if not self.example_rows:
            raise InputError(f"{path} contains no rows of numbers")
        self.column_count = Counter(map(len, self.example_rows)).most_common(1)[0][0]
        value_counts = Counter(
            i
            for row in self.example_rows
            for i, cell in enumerate(row)
            if is_number_or_timestamp(cell)
        )
        majority = [i for i, count in value_counts.items() if 2 * count > len(self.example_rows)]
        self.numeric_columns = sorted(majority or value_counts)
        self.notes: list[str] = []

    def parse_table(self) -> Table:
        """Return the table, or raise `InputError` if the role of a line is ambiguous."""
        start = self._find_data_start()
        preamble = list(self._iterate_rows(max(start - _MAX_PREAMBLE_ROWS, 0), start))[-100:]
        headers = self._find_headers(preamble)
        self._check_ambiguous_commas(start, preamble[-1][1] if preamble else [], headers)
        line_numbers, gaps = self._find_data_lines(start, [row for _, row in preamble])

        def get_cells(index: int) -> list[str]:
            rows = (self.split_line(self.lines[number - 1]) for number in line_numbers)
            return [row[index] if index < len(row) else "" for row in rows]

        return Table(
            self.path,
            headers,
            self.column_count,
            get_cells,
            self.format,
            line_numbers,
            detect_decimal_marks([cell for row in self.example_rows for cell in row]),
            self.notes,
            gaps,
        )

    def _iterate_rows(self, start: int, stop: int | None = None) -> Iterator[tuple[int, Row]]:
        """Yield the index in `lines` and the cells of each nonempty row."""
        for index, line in enumerate(islice(self.lines, start, stop), start):
            if line is not None and "".join(row := self.split_line(line)).strip():
                yield index, row

    def _get_numeric_cells(self, row: Row) -> Row:
        return [row[i] for i in self.numeric_columns if i < len(row)]

    def _has_numeric_columns(self, row: Row) -> bool:
        return len(row) > self.numeric_columns[-1]

    def _is_data_row(self, row: Row) -> bool:
        """Return whether the numeric columns have a value, or explicit missing-value markers."""
        if _COMMENT_PATTERN.match(row[0]):
            return False
        cells = self._get_numeric_cells(row)
        return any(map(is_number_or_timestamp, cells)) or (
            len(row) == self.column_count
            and all(map(is_missing_value, cells))
            and any(map(str.strip, cells))
        )

    def _is_complete_data_row(self, row: Row) -> bool:
        return (
            self._has_numeric_columns(row)
            and not _COMMENT_PATTERN.match(row[0])
            and all(map(is_number_or_timestamp, self._get_numeric_cells(row)))
        )

    def _is_header_row(self, row: Row) -> bool:
        return (
            self._has_numeric_columns(row)
            and all(map(str.strip, self._get_numeric_cells(row)))
            and not self._is_data_row(row)
        )

    def _has_row_label(self, row: Row) -> bool:
        """Return whether a word replaces the first number, as in "Gain,12,34"."""
        is_word = (
            row[0].strip()[:1].isalpha()
            and not is_missing_value(row[0])
            and not is_number_or_timestamp(row[0])
        )
        return is_word and self.numeric_columns[0] == 0

    def _is_sample_row(self, row: Row) -> bool:
        return (
            self._has_numeric_columns(row)
            and any(map(is_number_or_timestamp, row))
            and self._is_data_row(row)
            and not self._has_row_label(row)
        )

    def _has_numeric_value(self, row: Row) -> bool:
        """Return whether a numeric column has a number. A row with only a date may be a title."""
        return any(NUMBER_PATTERN.fullmatch(cell.strip()) for cell in self._get_numeric_cells(row))

    def _find_data_start(self) -> int:
        """Return the index in `lines` of the first data row."""
        preamble_end = self._find_preamble_end()
        for index, row in self._iterate_rows(preamble_end):
            if self._is_data_row(row) and any(map(is_number_or_timestamp, row)):
                return index
        return len(self.lines)

    def _find_preamble_end(self) -> int:
        """Return the index in `lines` after the header, or 0 if there is no header.

        Metadata such as "rate,100" may precede the header, and text may occur among the samples.
        """
        head = list(islice(self._iterate_rows(0), _MAX_PREAMBLE_ROWS))
        rows = [row for _, row in head]
        line_numbers = [index + 1 for index, _ in head]
        # The variables below hold indices into `rows`.
        indices = range(len(rows))
        body_start = next(
            (i for i in indices if all(map(self._is_complete_data_row, rows[i : i + 2]))), 0
        )
        text_rows = [i for i in range(body_start or len(rows)) if not self._is_data_row(rows[i])]
        name_rows = [
            i
            for i in text_rows
            if self.requested_names and self._has_requested_names(self._parse_header(*head[i]))
        ]
        header_rows = [i for i in text_rows if i < body_start and self._is_header_row(rows[i])]
        candidates = name_rows or header_rows
        # A repeated header counts at its first occurrence.
        end = rows.index(rows[candidates[-1]]) + 1 if candidates else 0
        sample_rows = [i for i in indices if self._is_sample_row(rows[i])]
        skipped_rows = [i for i in sample_rows if i < end]
        if name_rows:  # units may follow the names, but no row after a sample is a header
            first_sample = next((i for i in sample_rows if i >= end), len(rows))
            end = max([end, *(i + 1 for i in header_rows if i < first_sample)])
        else:
            for i in skipped_rows:
                if i > header_rows[0] or self._has_numeric_value(rows[i]):
                    raise InputError(
                        f"{self.path}, line {line_numbers[i]} may be a sample, or metadata above a "
                        f"header in line {line_numbers[end - 1]}. Delete the line that is neither "
                        "sample nor header, or select the columns by name."
                    )
        if any(self._is_complete_data_row(rows[i]) for i in skipped_rows):
            self.notes.append(
                f"{self.path}: skipped the numbers above the header, line {line_numbers[end - 1]}."
            )
        if not end and self._is_index_header(rows[0]):
            self.notes.append(f"{self.path}: line {line_numbers[0]} was read as column numbers.")
            end = 1
        return line_numbers[end - 1] if end else 0

    def _is_index_header(self, row: Row) -> bool:
        """Return whether `row` is the 0, 1, … that pandas writes above unnamed float columns."""
        offset = int(not row[0].strip())
        if [cell.strip() for cell in row[offset:]] != list(map(str, range(len(row) - offset))):
            return False
        cells = (cell for example in self.example_rows for cell in example[offset:] if cell)
        return all("." in cell or "," in cell for cell in cells)

    def _find_headers(self, preamble: list[tuple[int, Row]]) -> list[Row]:
        """Return the rows of `preamble` that name every column, with names before units."""
        headers = [
            names
            for index, row in preamble
            if not self._is_complete_data_row(row) and (names := self._parse_header(index, row))
        ]
        by_likelihood = headers[-2:] + headers[-3::-1]
        return sorted(by_likelihood, key=lambda names: not self._has_requested_names(names))

    def _has_requested_names(self, header: Row) -> bool:
        return all(match_column_name(header, name) for name in self.requested_names)

    def _parse_header(self, index: int, row: Row) -> Row:
        """Return one name for each column, or an empty list if the row is not a header."""
        line = self.lines[index]
        text = line.lstrip("#%/ ").strip() if isinstance(line, str) else ""
        candidates = [
            row[1:] if row[0] in ("#", "%") else [],
            [row[0].lstrip("#%/ ") or row[0], *row[1:]],
            # A header that was typed by hand often has another separator than the data.
            *(re.split(separator, text) for separator in (r"\|+", r"\t", ";", ",", r"\s\s+")),
        ]
        for names in candidates:
            has_surplus = "".join(names[self.column_count :]).strip()
            name_count = sum(bool(name.strip()) for name in names)
            if (
                self._has_numeric_columns(names)
                and not has_surplus
                and 2 * name_count > len(self.numeric_columns)
                and (len(names) >= self.column_count or not self._has_row_numbers())
            ):
                return [*names, *[""] * self.column_count][: self.column_count]
        return []

    def _has_row_numbers(self) -> bool:
        """Return whether rows start with a number that R omits from the header, which shifts it."""
        return all(row[-1].strip() and row[0].isdecimal() for row in self.example_rows)

    def _check_ambiguous_commas(self, start: int, previous_row: Row, headers: list[Row]) -> None:
        """Reject integers between commas that may be decimal numbers, unless a header matches."""
        lines = [self.lines[index] for index, _ in islice(self._iterate_rows(start), 50)]
        if headers or self.format.separator or not lines or not isinstance(lines[0], str):
            return
        has_pairs = self.column_count == 2 and len(previous_row) <= 1
        if has_pairs and all(re.fullmatch(r"\s*-?\d+,\d+\s*", line) for line in lines):
            raise ArgumentError(
                "separator",
                f"must be set: {self.path}, line {start + 1} may be two numbers (use ',') or one "
                "with a decimal comma (use ';')",
            )
        has_surplus = 1 < len(previous_row) < self.column_count <= 2 * len(previous_row)
        if (
            has_surplus
            and "," in lines[0]
            and all(re.fullmatch(r"[-\d,\s]+", line) for line in lines)
        ):
            raise ArgumentError(
                "separator",
                f"is ambiguous: {self.path}, line {start + 1} has more cells than the header, so "
                "commas may be both separator and decimal mark. Set it to ',', or save the file "
                "with semicolons.",
            )

    def _find_data_lines(self, start: int, preamble: list[Row]) -> _DataLines:
        """Return the lines of the data rows, and the gaps at which a sample may be missing."""
        preamble_rows = set(map(tuple, preamble))
        sorted_preamble_rows = {tuple(sorted(row)) for row in preamble}
        line_numbers = array("q")
        gaps = list[RowGap]()
        text_lines = list[int]()
        stop = self._find_footer_start(start)
        for index, row in self._iterate_rows(start):
            line_number = index + 1
            if index < stop and self._is_data_row(row):
                if len(row) != self.column_count:
                    self._check_row_length(line_number, row)
                line_numbers.append(line_number)
                continue
            text_lines.append(line_number)
            if tuple(row) not in preamble_rows and not _COMMENT_PATTERN.match(row[0]):
                if len(row) == self.column_count and tuple(sorted(row)) in sorted_preamble_rows:
                    raise InputError(
                        f"{self.path}, line {line_number} reorders the columns. "
                        "Split the file there."
                    )
                problem = "has text instead of numbers"
                gaps.append(RowGap(len(line_numbers), line_number, 1, problem))
        if text_lines:
            self.notes.append(
                f"{self.path}: skipped {len(text_lines)} lines of text, from line {text_lines[0]}."
            )
        for line_number in (*line_numbers[:1], *line_numbers[-1:]):
            row = self.split_line(self.lines[line_number - 1])
            if self._has_row_label(row):
                raise InputError(
                    f"{self.path}, line {line_number} has text instead of its first number, "
                    f"{row[0][:40]!r}, and may or may not be a sample. Correct it, delete it, or "
                    "start it with #."
                )
        gaps += self._find_empty_rows(line_numbers, text_lines)
        return _DataLines(line_numbers, sorted(gaps))

    def _find_footer_start(self, start: int) -> int:
        """Return the index in `lines` of the totals and means below the data, if there are any."""
        footer_start = len(self.lines)
        footer_labels = set[str]()
        for index in range(len(self.lines) - 1, start, -1):
            line = self.lines[index]
            if is_blank_row(line) or not self._is_data_row(row := self.split_line(line)):
                continue
            label = next((cell for cell in row if cell.strip()), "")
            word = label.strip(" :").lower()
            is_summary = _SUMMARY_PATTERN.fullmatch(word) and word not in footer_labels
            if not is_summary or any(label in row for _, row in self._iterate_rows(start, index)):
                break
            footer_start = index
            footer_labels.add(word)
        return footer_start

    def _check_row_length(self, line_number: int, row: Row) -> None:
        """Accept a row of another length only if it adds or omits trailing empty cells."""
        is_numeric = all(
            is_number_or_timestamp(cell) or is_missing_value(cell)
            for cell in self._get_numeric_cells(row)
        )
        has_surplus = "".join(row[self.column_count :]).strip()
        if not self._has_numeric_columns(row) or has_surplus or not is_numeric:
            raise InputError(
                f"{self.path}, line {line_number} has {len(row)} cells, expected "
                f"{self.column_count}. Correct or delete that line."
            )

    def _find_empty_rows(self, line_numbers: Sequence[int], text_lines: list[int]) -> list[RowGap]:
        """Return the empty rows between data rows, beyond the spacing that all rows have."""
        if not line_numbers or line_numbers[-1] - line_numbers[0] < len(line_numbers):
            return []
        empty_counts = {}
        text_line_set = set(text_lines)
        for row in range(1, len(line_numbers)):
            between = range(line_numbers[row - 1] + 1, line_numbers[row])
            if text_line_set.isdisjoint(between):
                empty_counts[row] = sum(self.lines[number - 1] is not None for number in between)
        spacing = min(empty_counts.values(), default=0)
        gaps = []
        for row, empty_count in empty_counts.items():
            if not (excess := empty_count - spacing):
                continue
            lines = self.lines[line_numbers[row - 1] : line_numbers[row] - 1]
            lacks_separators = self.column_count > 1 and all(
                isinstance(line, str | None) and len(self.split_line(line or "")) <= 1
                for line in lines
            )
            size = math.ceil(excess / (spacing + 1))
            line_number = line_numbers[row] - excess
            gaps.append(RowGap(row, line_number, size, "is empty", not lacks_separators))
        return gaps


def subsample_lines(lines: Sequence[Any]) -> Sequence[Any]:
    """Return up to 400 uniformly spaced items, skipping the start, which may contain titles."""
    start = min(len(lines) // 3, 100)
    return lines[start :: (len(lines) - start) // 400 + 1]


def is_blank_row(line: str | Row | None) -> bool:
    """Return whether a line or row has nothing but whitespace, separators and quotes."""
    if not line:
        return True
    return bool(_BLANK_PATTERN.fullmatch(line if isinstance(line, str) else "".join(line)))
