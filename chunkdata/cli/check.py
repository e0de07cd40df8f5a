"""Read everything, list each bad row by file and line, and fail if there is any. With a tokenizer,
rows that the task or the chat template refuses are bad too. Images are decoded. Also list the
fields that the task ignores, and count the repeated texts that a split could put on both sides.
"""

from argparse import Namespace
from array import array
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from chunkdata.cli import output
from chunkdata.cli.findings import Findings, access_of
from chunkdata.cli.invocation import Invocation
from chunkdata.cli.kinds import NO_SHAPE, usual_task
from chunkdata.errors import BadSample, ChunkDataError
from chunkdata.images.reference import Reference
from chunkdata.loader.pixels import UNDECODABLE
from chunkdata.processes import usable_cores
from chunkdata.readers.files import FileReader
from chunkdata.readers.folders.clutter import without_clutter
from chunkdata.readers.format import Format
from chunkdata.readers.formats.megatron import without_indexes
from chunkdata.readers.needs import Needs
from chunkdata.readers.origins import LineCounter, Origin
from chunkdata.readers.pieces import Piece
from chunkdata.reporting import count, say
from chunkdata.storage.access import Access
from chunkdata.storage.files import File
from chunkdata.storage.listing import list_files
from chunkdata.stream.judging import refusal
from chunkdata.tally import Tally
from chunkdata.tasks.protocol import TASKS, RowKind, RowReader

_MOST_NAMES = 1000  # rows may have ids for keys
_MOST_HASHES = 4_000_000


def run(args: Namespace) -> int:
    checker = _Checker(invocation := Invocation(args))
    problems, bad_rows = [], 0
    bad_files: set[str] = set()
    with output.progress("Checking", sum(reader.size for reader in checker.readers)) as bar:
        for group in checker.problems(bar):
            group = [each._replace(message=output.with_flags(each.message, args)) for each in group]
            bad_rows += sum(each.unit is not None for each in group)
            bad_files.update(each.file for each in group if each.unit is None)
            if args.json:
                problems += [each._asdict() for each in group]
            elif group:
                bar.clear()
                for each in group:
                    say(str(each))
    usable = checker.rows - bad_rows - checker.tally.left_out.total()
    is_refused = refusal(checker.tally, checker.rows)
    mixed = output.with_flags(invocation.selection.refusal, args)
    has_shapes = bool(checker.name and TASKS[checker.name].takes)
    report: dict[str, Any] = {
        "ok": not (bad_rows or bad_files or is_refused or mixed) and usable > 0,
        "task": checker.name,
        "checked": "task" if checker.task else "shapes" if has_shapes else "syntax",
        "files": len(checker.unopened) + sum(len(reader.files) for reader in checker.readers),
        "rows": checker.rows,
        "bad_rows": bad_rows,
        "bad_files": len(bad_files),
        **output.tally_fields(checker.tally),
        "warnings": [output.with_flags(each, args) for each in checker.tally.examples.values()],
        "ignored_fields": dict(checker.survey.ignored.most_common()),
        "split_leaks": checker.survey.leaks(),
        **({"mixed_splits": mixed} if mixed else {}),
    }
    if args.json:
        output.print_json(report | {"problems": problems})
    else:
        _show(report, usable, invocation.needed)
        if is_refused and usable > 0:
            say("Over half of the rows are doubtful, or `columns` names a field that they lack.")
    return 0 if report["ok"] else 1


def _show(report: dict[str, Any], usable: int, needed: str) -> None:
    damaged = f", {count(report['bad_files'], 'unreadable file')}" if report["bad_files"] else ""
    task = f" for {report['task']}" if report["task"] else ""
    say(
        f"Checked {count(report['rows'], 'row')} in {count(report['files'], 'file')}{task}: "
        f"{count(report['bad_rows'], 'bad row')}{damaged}."
    )
    for label, text in output.labelled_counts(report):
        say(f"{label}: {text}.")
    for warning in report["warnings"]:
        say(f"Warning: {warning}")
    if leaks := report["split_leaks"]:
        say(
            f"Repeated: {count(leaks, 'row')} with the text of another row but other fields. A "
            'split keeps them on one side, unless it has key="record".'
        )
    if "mixed_splits" in report:
        say(f"Training would refuse this data. {report['mixed_splits']}")
    if usable <= 0:
        say("Nothing is left to train on.")
    elif report["checked"] == "shapes":
        checked = "syntax, shapes and images" if needed == "processor" else "syntax and shapes"
        say(f"Only {checked} were checked. --{needed} checks the task too.")
    elif report["checked"] == "syntax":
        advice = f"--{needed} checks the task too." if report["task"] else NO_SHAPE
        say(f"Only syntax was checked. {advice}")


class _Problem(NamedTuple):
    file: str
    unit: str | None  # None for damage to the file itself
    position: int | None
    reason: str
    message: str

    @classmethod
    def of_file(cls, file: File, error: ChunkDataError) -> "_Problem":
        return cls(file.path, None, None, "bad_file", str(error))

    def __str__(self) -> str:
        if self.unit is None and self.message.startswith(self.file):
            return self.message
        position = f", {self.unit} {self.position}" if self.unit else ""
        return f"{self.file}{position}: {self.message}"


class _Survey:
    """What is no fault of any one row: ignored fields, and texts that repeat."""

    def __init__(self, reader: RowReader) -> None:
        self._reader = reader
        self.ignored: Counter[str] = Counter()
        # For one text in `_rarity`, chosen by its hash: that hash, and the hash of its whole row.
        self._hashes, self._rarity = array("q"), 1

    def add(self, rows: Iterable[Any]) -> None:
        for row in rows:
            if isinstance(row, Mapping):
                with suppress(BadSample):  # which is reported as a bad row
                    self._add_row(row)
        while len(self._hashes) > 2 * _MOST_HASHES:
            self._rarity *= 2
            pairs = self._distinct()
            self._hashes = array("q", pairs[pairs[:, 0] % self._rarity == 0].tobytes())

    def _add_row(self, row: Mapping[str, Any]) -> None:
        content, ignored = self._reader.account(row)
        self.ignored.update(
            name for name in ignored if name in self.ignored or len(self.ignored) < _MOST_NAMES
        )
        if (text := _hash(content)) % self._rarity == 0:
            self._hashes.extend((text, _hash(row)))

    def _distinct(self) -> Any:
        return np.unique(np.frombuffer(self._hashes, np.int64).reshape(-1, 2), axis=0)

    def leaks(self) -> int:
        """How many distinct records repeat the text of another. An estimate for very many rows."""
        pairs = self._distinct()
        return (len(pairs) - len(np.unique(pairs[:, 0]))) * self._rarity


def _hash(value: Any) -> int:
    return hash(value.tobytes() if isinstance(value, np.ndarray) else str(value))


class _Checker:
    def __init__(self, invocation: Invocation) -> None:
        self._invocation = invocation
        self.readers, self.unopened = _open_what_opens(invocation)
        self.name, tokenized = invocation.choose(self.readers)
        if invocation.has_tokenizer and not self.name:
            # A tokenizer says that there is a task, so every row is bad.
            self.name = usual_task(RowKind.TEXT)
        self.task = invocation.task(self.name, tokenized)
        self.rows = 0
        self.tally = Tally()
        self._row_reader = RowReader()
        if self.task:
            self._row_reader = self.task.row_reader
        elif self.name:
            given = invocation.options, invocation.images
            self._row_reader = TASKS[self.name].bare_row_reader(*given)
        self.survey = _Survey(self._row_reader)

    def problems(self, bar: Any) -> Iterator[list[_Problem]]:
        yield self.unopened
        needs = self.task.needs.of_all_columns(Needs.piece_bytes) if self.task else Needs()
        for reader in self.readers:
            for file, form in reader.files:
                lines = LineCounter(file)
                for piece in _pieces_and_damage(file, form, reader.chunk_bytes, needs):
                    if isinstance(piece, _Problem):
                        yield [piece]
                        continue
                    yield [
                        _Problem(*lines.locate(origin), bad.reason, str(bad))
                        for origin, bad in self._bad_rows(piece, access_of(reader))
                    ]
                    bar.update(piece.extent)

    def _bad_rows(self, piece: Piece, access: Access | None) -> list[tuple[Origin, BadSample]]:
        findings = Findings(tally=self.tally, access=access)
        self.rows += len(piece.records)
        found = findings.decode(piece, self._invocation.selection)
        if self.task:
            rows = findings.build(self.task, found)
            if self.task.processor and len(rows):
                findings.bad += _undecodable(self.task.images_in(rows))
        elif self.name:
            findings.bad += self._invocation.kinds.misfits(self.name, found)
            known = {origin for origin, _ in findings.bad}
            further = Findings(tally=self.tally, access=access)
            samples = [each.sample for each in found]
            images = self._row_reader.look_over(samples, further.context(found))
            undecodable = _undecodable(images)
            findings.bad += [bad for bad in further.bad + undecodable if bad[0] not in known]
        if self.name:
            self.survey.add(each.sample for each in found)
        return sorted(findings.bad, key=lambda bad: bad[0].position)


def _undecodable(images: Iterable[Reference]) -> list[tuple[Origin, BadSample]]:
    """The first fault of each row, of those that training would meet only at the row's step."""

    def fault_of(image: Reference) -> str | None:
        try:
            image.open()
        except BadSample as error:
            return str(error)  # Its traceback would keep the pixels.
        return None

    distinct = {(each.origin, id(each.stored)): each for each in images}.values()
    faults: dict[Origin, BadSample] = {}
    with ThreadPoolExecutor(usable_cores()) as pool:
        for image, fault in zip(distinct, pool.map(fault_of, distinct), strict=True):
            if fault:
                faults.setdefault(image.origin, BadSample(fault, UNDECODABLE))
    return list(faults.items())


def _open_what_opens(invocation: Invocation) -> tuple[list[FileReader], list[_Problem]]:
    """One reader, as training would have; failing that, one for each file that opens."""
    args = invocation.args
    try:
        return [invocation.open(args.paths)], []
    except ChunkDataError:
        files, _ = without_clutter(list_files(args.paths, args.storage_options), args.format)
        with suppress(ChunkDataError):  # An index with no data then fails on its own.
            files = without_indexes(files)
        readers, problems = [], []
        for file in files:
            try:
                readers.append(invocation.open(file.path))
            except ChunkDataError as error:
                problems.append(_Problem.of_file(file, error))
        if not problems:
            raise  # The fault is in no single file.
        return readers, problems


def _pieces_and_damage(
    file: File, form: Format, chunk_bytes: int, needs: Needs
) -> Iterator[Piece | _Problem]:
    parts, reported = 0, set()
    try:
        parts = form.count_parts(file, chunk_bytes)
    except ChunkDataError as error:
        yield _Problem.of_file(file, error)
    for part in range(parts):
        try:
            yield from form.pieces(file, part, parts, needs)
        except ChunkDataError as error:
            # Later chunks may be sound, or may all fail in the same way.
            if str(error) not in reported:
                reported.add(str(error))
                yield _Problem.of_file(file, error)
