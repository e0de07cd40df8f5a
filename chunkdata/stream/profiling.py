"""Reading the start of a few chunks, to learn what `geometry.py` needs to know of all."""

import math
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial

from chunkdata.errors import ChunkDataError
from chunkdata.readers.ids import IdDecoder
from chunkdata.readers.needs import Needs
from chunkdata.readers.pieces import Piece
from chunkdata.stream.blocks import Job
from chunkdata.stream.builder import Builder, PiecesOf
from chunkdata.stream.geometry import BYTES_PER_SAMPLE, PIECE_BYTES, Profile, Sizing
from chunkdata.stream.weighing import weight_of
from chunkdata.stream.window import StartRead
from chunkdata.tasks.rows import TOKENS

_PROBES = 3
_PROBE_BYTES = 128 << 10
_BUILT_RECORDS = 32
_UNPACKED_ROW = 8  # records


@dataclass(frozen=True)
class Profiler:
    """It passes over faults. They are raised on all ranks, at the step that needs their chunk."""

    sizing: Sizing
    builder: Builder
    start_read: StartRead
    pieces_of: PiecesOf | None

    def profile(self) -> Profile:
        """Reads nothing, unless the sizing depends on it."""
        profile = Profile()
        if self.sizing.needs_profile:
            profile = self._of_samples() if self.sizing.reader.is_custom else self._of_bytes()
        return self._with_images(profile)

    def _chunks(self, needs: Needs) -> Iterator[Iterator[Piece]]:
        reader = self.sizing.reader
        for index in sorted({len(reader) * (2 * n + 1) // (2 * _PROBES) for n in range(_PROBES)}):
            yield self.builder.pieces(reader, needs, index, self.pieces_of)

    def _start_next(self, pieces: Iterator[Piece]) -> Callable[[], Piece]:
        return self.start_read(partial(_next_piece, pieces))

    def _of_bytes(self) -> Profile:
        reader = self.sizing.reader
        reads = [self._start_next(each) for each in self._chunks(self.builder.needs(_PROBE_BYTES))]
        pieces, extents = [read() for read in reads], reader.chunk_extents()
        sizes = [int(piece.sizes.sum()) for piece in pieces]
        density = sum(sizes) / max(1, sum(piece.extent for piece in pieces))
        held = max(piece.held * (not piece.last) for piece in pieces)
        equals = extents.sum() / max(1, extents.max())
        are_ids = all(isinstance(piece.decoder, IdDecoder) for piece in pieces)
        return Profile((density or 1) * reader.size, max(sizes), held, equals, are_ids=are_ids)

    def _of_samples(self) -> Profile:
        """A custom reader's chunk tells its length only by being read. One block is enough."""
        sizing, counts, weights, most = self.sizing, list[int](), list[int](), 0
        for pieces in self._chunks(self.builder.needs(piece_samples=sizing.piece_samples)):
            count, weight, piece = 0, 0, None
            while not piece or (not piece.last and sizing.task and weight < sizing.least_bytes):
                piece = self._start_next(pieces)()
                count, most = count + len(piece.records), max(most, len(piece.records))
                weight += weight_of(piece.records)
                if count >= sizing.cache:
                    break
            counts.append(count)
            weights.append(weight)
            if 2 * sum(counts) >= sizing.cache:
                break
        sample_bytes = max(1, sum(weights) // max(1, sum(counts)))
        if not sizing.task:
            sample_bytes = BYTES_PER_SAMPLE
        elif sizing.has_transform or not any(counts):
            sample_bytes = max(sample_bytes, BYTES_PER_SAMPLE)
        size = sum(counts) * len(sizing.reader) / len(counts) or math.inf
        return Profile(size, most, sample_bytes=sample_bytes)

    def _with_images(self, profile: Profile) -> Profile:
        """Builds a few records, if the task has a processor, to see how many fill a row."""
        task, reader = self.sizing.task, self.sizing.reader
        # A custom reader's only chunk may not give its samples twice.
        if not task or not task.processor or len(reader) < (2 if reader.is_custom else 1):
            return profile
        lenient = replace(self.builder, on_error="skip")
        size, records, tokens, images = 0, 0, 0, list[int]()
        for pieces in self._chunks(self.builder.needs(PIECE_BYTES, _BUILT_RECORDS)):
            piece = self._start_next(pieces)()
            piece = piece.split(_BUILT_RECORDS)[0] if len(piece.records) > _BUILT_RECORDS else piece
            with suppress(ChunkDataError):
                rows = lenient.build(Job.of(piece, 0)).rows
                size, records = size + int(piece.sizes.sum()), records + len(piece.records)
                tokens += int(rows.counts[:, TOKENS].sum())
                images += [image.nbytes for image in task.images_in(rows)]
        if not images:
            return profile
        per_row = task.seq_len / tokens if getattr(task, "pack", False) else _UNPACKED_ROW / records
        return profile._replace(image_row=size * per_row, image_row_bytes=sum(images) * per_row)


def _next_piece(pieces: Iterator[Piece]) -> Piece:
    try:
        return next(pieces, None) or Piece.empty()
    except ChunkDataError:
        return Piece.empty()
