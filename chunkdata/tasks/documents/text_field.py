"""Which field of a pretraining row is trained."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from chunkdata.chat.shapes.meanings import names_in
from chunkdata.chat.shapes.tokenized import BOUND_NAMES
from chunkdata.chat.shapes.values import scalar
from chunkdata.errors import BadSample
from chunkdata.tasks.protocol import RowReader

IDS_FIELD = "input_ids"


def field_of(row: Mapping[str, Any], text_field: str, reads_text: bool) -> str:
    """The name under which a row has its text or its ids."""
    name = text_field
    if type(row.get(name)) is str and reads_text:
        return name
    if row.get(name) is None:
        name = {str(key).lower(): key for key in row}.get(name, name)
    text = scalar(row.get(name))
    if text is not None and (reads_text or not isinstance(text, str)):
        return name
    if isinstance(ids := scalar(row.get(IDS_FIELD)), str):
        raise BadSample(
            f"{IDS_FIELD} is the text {ids[:40]!r}, and not a list of ids. Save the table as JSONL "
            "or Parquet, or apply json.loads in a transform."
        )
    if ids is not None:
        return IDS_FIELD
    if text is None:
        state = "is null" if text_field in row else "is missing"
        raise BadSample(
            f"the field {text_field!r} {state}; the row has {list(row)}. "
            "Name the field that holds the text with text_field=, or use SFT or Preference "
            "for conversations.",
            "missing_field",
        )
    return name


@dataclass(frozen=True)
class DocumentReader(RowReader):
    text_field: str
    reads_text: bool

    def account(self, row: Mapping[str, Any]) -> tuple[Any, list[str]]:
        field = field_of(row, self.text_field, self.reads_text)
        used = (field,) if isinstance(row[field], str) else (field, *BOUND_NAMES)
        return row[field], [name for name in names_in(row, set()) if name not in used]
