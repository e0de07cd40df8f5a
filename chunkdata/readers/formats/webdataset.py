"""WebDataset shards: tar files in which neighbours with one base name make a sample."""

import re
import tarfile
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import groupby
from typing import Any

from chunkdata.errors import BadSample, ChunkDataError
from chunkdata.readers.content import Content
from chunkdata.readers.delimited import decode_utf8
from chunkdata.readers.format import SequentialFormat, damaged
from chunkdata.readers.formats.json_values import JsonDecoder, bomb_watch
from chunkdata.readers.needs import Needs
from chunkdata.readers.options import SLACK_BYTES, Limits
from chunkdata.readers.pieces import RECORD_OVERHEAD, Decoder, Piece
from chunkdata.storage.files import File
from chunkdata.tally import Tally

_KEY = "__key__"
_METADATA = re.compile(r"__[^/]*__($|[/.])")  # of the shard, such as __meta__/info.json
_JSON_FIELDS = "json", "cls"
_SKIP_BYTES = 1 << 20
# The first keys of a shard are enough to show that it was written in no order.
_WATCHED_KEYS = 2000


@dataclass(frozen=True)
class MemberDecoder(Decoder):
    """Text, JSON and class numbers are parsed. All else stays bytes, pickles included."""

    json: JsonDecoder

    def decode(self, record: dict[str, Any], tally: Tally) -> Any:
        sample = dict(record)
        for name, data in record.items():
            try:
                if name.rpartition(".")[2] in ("txt", "text"):
                    sample[name] = decode_utf8(data).removeprefix("\ufeff")
                elif name.rpartition(".")[2] in _JSON_FIELDS:
                    sample[name] = self.json.decode(data, tally)
            except BadSample as error:
                raise BadSample(f"in {record[_KEY]}.{name}, {error}") from error
        return sample


class WebDatasetFormat(SequentialFormat):
    name = "webdataset"
    suffixes = (".tar", ".tgz")
    magic = rb".{257}ustar(\x0000|  \0)"

    def read(self, file: File, content: Content, needs: Needs) -> Iterator[Piece]:
        decoder = MemberDecoder(JsonDecoder(self.limits.nesting))
        return content.gather(self._samples(file, content), "sample", decoder, needs.piece_bytes)

    def _samples(self, file: File, content: Content) -> Iterator[tuple[Any, int, int]]:
        members = _members(file, _TarInput(file, content, self.limits))
        watched: dict[str, tuple[str, ...]] = {}
        for number, (key, group) in enumerate(groupby(members, lambda member: member[0])):
            sample: dict[str, Any] = {_KEY: key}
            size, where = 0, f"{file.path}, sample {key}"
            watch = bomb_watch(self.limits, where)  # All of a sample's members count together.
            for _, field, data in group:
                if field in sample:
                    raise ChunkDataError(
                        f"{file.path} holds {key}.{field} twice. Write it again with distinct keys."
                    )
                sample[field] = data
                size += len(data)
                self.limits.check_record(size, where)
                if field.rpartition(".")[2] in _JSON_FIELDS:
                    watch(data)
            if key in watched and sample.keys().isdisjoint(watched[key]):
                raise ChunkDataError(
                    f"{file.path}: the members of {key} are not next to each other, so samples "
                    "would come in parts. Write the shard again with tar --sort=name."
                )
            if len(watched) < _WATCHED_KEYS:
                watched[key] = tuple(sample)[1:]
            yield sample, size + 2 * RECORD_OVERHEAD * (len(sample) - 1), number


def _members(file: File, tar: "_TarInput") -> Iterator[tuple[str, str, bytes]]:
    """Key, field and content of each file in the archive."""
    fileobj: Any = tar
    try:
        with tarfile.TarFile(fileobj=fileobj, encoding="utf-8") as archive:
            while member := archive.next():
                archive.members.clear()  # type: ignore[attr-defined]
                path = member.name.removeprefix("./")
                folder, slash, name = path.rpartition("/")
                if member.isdir() or name.startswith(".") or _METADATA.match(path):
                    continue
                if not member.isreg() or member.issparse():
                    raise ChunkDataError(
                        f"{file.path}: {member.name} is a link or special file. Write the shard "
                        "with plain files (tar --dereference --hard-dereference)."
                    )
                stem, _, field = name.partition(".")
                tar.seek(member.offset_data)
                yield folder + slash + stem, field.lower(), tar.read(member.size)
    except tarfile.TarError as error:
        raise damaged(file.path, f"it is no whole tar archive ({error})") from error
    tar.check_end()


class _TarInput:
    """A file for tarfile, which by itself takes a cut or corrupt header for the archive's end."""

    def __init__(self, file: File, content: Content, limits: Limits) -> None:
        self._file = file
        self._content = content
        self._limits = limits
        self._position = 0
        self._latest = b""

    def read(self, size: int) -> bytes:
        where = f"{self._file.path}, near byte {self._position}"
        self._limits.check_record(size - SLACK_BYTES, where)
        self._latest = self._content.read(size)
        self._position += len(self._latest)
        if len(self._latest) < size:
            raise damaged(self._file.path, f"the tar archive stops at byte {self._position}")
        return self._latest

    def seek(self, position: int) -> None:
        while self._position < position:
            self.read(min(position - self._position, SLACK_BYTES))

    def tell(self) -> int:
        return self._position

    def check_end(self) -> None:
        data, padding = self._latest, 0
        while data:
            padding += len(data)
            if data.strip(b"\0") or padding > Limits.record_bytes:
                raise damaged(self._file.path, f"there is no tar header near byte {self._position}")
            data = self._content.read(_SKIP_BYTES)
