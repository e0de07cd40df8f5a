"""The one kind that all samples of an output must have."""

import msgspec

from chunkdata.errors import BadSample
from chunkdata.optimizing.storing import NULL
from chunkdata.readers.formats.stored_values import Kind


class CommonKind(msgspec.Struct):
    """The kind of all samples so far, and the number of the last input that had a say in it."""

    kind: Kind = msgspec.field(default_factory=lambda: NULL)
    number: int = msgspec.field(default=0, name="source")

    def include(self, kind: Kind, number: int) -> None:
        if kind != self.kind:
            merged = _merge(self.kind, kind, "sample", self.number)
            if merged != self.kind:
                self.kind, self.number = merged, number


def _merge(old: Kind, new: Kind, path: str, number: int) -> Kind:
    """The kind that covers both. Only None and empty lists leave anything open."""
    if old == new or new == NULL:
        return old
    if old == NULL:
        return new
    if old.name == new.name == "list" and not (old.dtype and new.dtype):
        return old if old.dtype else new
    if old.name == new.name and old.fields and old.fields.keys() == new.fields.keys():
        label = repr if old.name == "dict" else str
        fields = {
            key: _merge(kind, new.fields[key], f"{path}[{label(key)}]", number)
            for key, kind in old.fields.items()
        }
        return Kind(old.name, fields=fields)
    raise BadSample(
        f"{path} is {new}, but {old} for input {number}. Give all samples the same keys and "
        "types, with None for what is absent."
    )
