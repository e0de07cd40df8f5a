"""Positions of earlier releases, turned into today's. `loader/migrate.py` does the rest of a state.

Today's positions name records. Format 2 has those. For format 1 they are found by reading each open
window again, by the arithmetic that it was opened with, which is frozen here.
"""

import base64
import dataclasses
import zlib
from collections import deque
from collections.abc import Callable, Iterator
from itertools import chain, islice, repeat
from typing import Any, NamedTuple

import msgspec
import numpy as np
from msgspec.structs import replace

from chunkdata.randomness import derive, permutation
from chunkdata.readers.base import PieceReader
from chunkdata.readers.memory import IterableReader
from chunkdata.readers.needs import Needs
from chunkdata.readers.pieces import Piece
from chunkdata.readers.subset import adapted, unsplit
from chunkdata.stream.finishing import changed
from chunkdata.stream.geometry import Geometry
from chunkdata.stream.mended import window_again
from chunkdata.stream.position import (
    ALGORITHM,
    LENIENT,
    MENDED,
    UNFINISHED,
    EarlierRows,
    Position,
    encode_ranges,
)
from chunkdata.stream.reading import Reading
from chunkdata.stream.window import Chunk
from chunkdata.tasks.conversations.task import ChatTask

# The columns of a table that a chat task's pieces were cut by.
_WEIGHED_NAMES = {
    *("messages", "conversations", "conversation", "instruction", "prompt", "question", "problem"),
    *("query", "input", "context", "response", "completion", "output", "solution", "answer"),
    *("ground_truth", "reasoning", "reasoning_content", "thinking", "rationale", "complex_cot"),
    *("system", "system_prompt", "history", "tools", "functions", "chosen_messages", "chosen"),
    *("chosen_response", "rejected_messages", "rejected", "rejected_response", "generation_config"),
    *("chat_template_kwargs", "labels", "label", "text", "input_ids", "token_types", "seq_lengths"),
    *("attention_mask", "completion_mask", "assistant_masks", "loss_mask", "tool_choice"),
    "response_format",
}
_POSITION_FIELDS = (
    *("deal", "seat", "first", "size", "fill", "block", "row", "check"),
    *("ranges", "start", "stop", "phase", "earlier"),
)


class Unlocated(NamedTuple):
    """The sizes under which a source's windows were opened, if some do not name their records."""

    cache: int
    piece: int
    block: int
    block_records: int
    wave: int = 512
    small: bool = False


def position_of_format_2(old: list[Any], sizes: list[Unlocated]) -> Position:
    fields = dict(zip(_POSITION_FIELDS, old, strict=False))
    fields["earlier"] = tuple(EarlierRows(*each) for each in fields.get("earlier", ()))
    if layout := fields.get("ranges"):
        planes = np.frombuffer(zlib.decompress(base64.b64decode(layout)), np.uint8).reshape(32, -1)
        pieces = np.cumsum(planes.T.copy().view("<i8"), axis=0)
        fields["ranges"] = encode_ranges(pieces[:, [0, 2, 3]].tolist())
    own = sizes[fields["deal"]]
    return Position(**fields, piece=own.piece * bool(fields.get("size")), wave=own.wave)


def route_of_format_1(place: Any, deal: int, seat: int) -> list[list[Any]]:
    opened, cursors = place
    return [*([*window, *rest] for window, *rest in cursors), [deal, seat, opened]]


def migrate_iterator(
    old: list[Any],
    seat: int,
    geometry: Geometry,
    check: Callable[[dict[str, Any]], None],
    reading: Callable[[Geometry, int, int], Reading],
) -> dict[str, Any]:
    """The state of an `ItemIterator`. `check` raises for other settings, before data is read."""
    settings, epoch, lap, sizes, route, *rows = old
    check(settings := settings | {"algorithm": ALGORITHM})
    sizes, route = Unlocated(*sizes), route if rows else route_of_format_1(route, 0, seat)
    positions = []
    for at in (position_of_format_2(each, [sizes]) for each in route):
        own = reading(geometry, epoch, lap)
        positions.append(of_earlier_release(locate(at, sizes, own) or not_found(at, own), own))
    place = {
        "epoch": epoch,
        "lap": lap,
        "geometry": geometry,
        "route": positions,
        "rows": sum(rows),
    }
    return {"settings": settings, "place": msgspec.to_builtins(place)}


def of_earlier_release(at: Position, reading: Reading) -> Position:
    """Marked, if a mended rule may change its rows. None touches a custom reader's samples."""
    is_ours = reading.builder.task or not reading.reader.is_custom
    if is_ours and at.check and not at.check.startswith((LENIENT, MENDED)):
        return replace(at, check=MENDED + at.check)
    return at


def not_found(at: Position, reading: Reading) -> Position:
    """In place of a position that `locate` could not find."""
    if reading.reader.is_custom:
        raise changed(at, "other records")
    return window_again(at)


def is_unlocated(at: Position) -> bool:
    return not at.ranges and bool(at.fill or at.block or at.row or at.check)


def locate(at: Position, sizes: Unlocated, reading: Reading | None) -> Position | None:
    """The position with its records named. None if its window cannot be read as it was."""
    if not is_unlocated(at):
        return at
    if reading is None:
        return None
    budget = sizes.cache if reading.builder.shuffle else sizes.block
    reader = _rereadable(reading.reader, at.fill, -(-budget // sizes.piece) * sizes.piece)

    def pieces_of(index: int, needs: Needs) -> Iterator[Piece]:
        columns = needs.columns
        if columns and isinstance(reading.builder.task, ChatTask):
            columns &= needs.named | _WEIGHED_NAMES
        weighed = Needs(columns=columns, eos_token_id=needs.eos_token_id, tokenizer=needs.tokenizer)
        return reader.pieces(index, reader.in_pieces_of(sizes.piece, weighed))

    as_then = dataclasses.replace(reading, pieces_of=pieces_of)
    chunks = list(as_then.chunks(at, at.first + at.size, sizes.piece))
    if not (fill := next(islice(_fills(chunks, budget), at.fill, None), None)):
        return None
    ranges, weights = fill
    if reading.builder.shuffle:
        weights = weights[permutation(len(weights), derive(reading.key, *at.window, at.fill))]
    total = int(weights.sum())
    count = max(1, total // sizes.block, -(-len(weights) // (sizes.block_records or 1 << 62)))
    inner = weights.cumsum().searchsorted(total * np.arange(1, count) // count, "right")
    if at.block >= count:
        return None
    start, stop = [0, *inner.tolist(), len(weights)][at.block : at.block + 2]
    return replace(at, ranges=encode_ranges(ranges), start=start, stop=stop)


def _fills(chunks: list[Chunk], budget: int) -> Iterator[tuple[list[tuple[int, int, int]], Any]]:
    """Each fill's ranges, and the sizes of its records."""
    for slot, chunk in enumerate(chunks):
        chunk.slot = slot
    unopened, unfinished, used = deque(chunks), deque[Chunk](), 0
    while unopened or unfinished:
        ranges, weights = [], []
        while unopened or (unfinished and used < budget):
            chunk = (unopened or unfinished).popleft()
            piece = chunk.next_piece()
            held = 0 if piece.last else piece.held
            ranges.append((chunk.slot, chunk.records, len(piece.records)))
            weights.append(piece.sizes)
            used += int(piece.sizes.sum()) + held - chunk.held
            chunk.records, chunk.held = chunk.records + len(piece.records), held
            unfinished += [] if piece.last else [chunk]
        ranges += [(each.slot, each.records, UNFINISHED) for each in unfinished]
        yield ranges, np.concatenate(weights)
        used = min(sum(each.held for each in unfinished), budget // 2)


def _rereadable(reader: PieceReader, fill: int, samples: int) -> PieceReader:
    """For a one-shot iterator, a reader of as many blanks. The iterator keeps its open fill."""
    own = unsplit(getattr(reader, "reader", reader))
    if not isinstance(own, IterableReader) or not isinstance(rest := own.samples, Iterator):
        return reader
    before = sum(1 for _ in islice(rest, fill * samples))
    ahead = list(islice(rest, 2 * samples))
    own.samples = chain(repeat(None, before), ahead, rest)
    return adapted(lambda _: repeat(None, before + len(ahead)), 1)
