"""That a folder or glob does not bring held-out files along with those for training."""

import os
import re

from chunkdata.errors import ChunkDataError, warn
from chunkdata.readers.formats.registry import format_by_name
from chunkdata.storage.files import File

_SPLIT = r"(?:test(?:ing)?|val|valid|validation|dev(?:test)?|eval(?:uation)?|h[eo]ld[-_ ]?out)"
_HELD_OUT = re.compile(rf"(?<![a-z])({_SPLIT})(?:set)?(?![a-z])")
_TRAINING = re.compile(r"(?<![a-z])train(?:ing)?(?:set)?(?![a-z])")
# A file or folder whose name says nothing else, such as val-00000-of-00001.parquet or test/.
_ONLY_SPLIT = re.compile(
    rf"(^|/)(split=)?{_SPLIT}([-_ ]?(set|split|data|part|shard|of|[0-9a-f]{{16}}|\d))*[./]"
)
SPLIT_COLUMN = "split"


def is_held_out(split: str) -> bool:
    """For a value of that column, such as "test" or "validation_matched"."""
    return bool(_HELD_OUT.search(split.lower())) and not _TRAINING.search(split.lower())


def names_held_out(path: str) -> bool:
    """By its own name, or by that of its folder."""
    folder, _, name = path.replace(os.sep, "/").lower().rpartition("/")
    return is_held_out(name) or bool(_ONLY_SPLIT.search(f"/{folder.rpartition('/')[2]}/"))


def refuse_held_out(files: list[File], given: tuple[str, ...]) -> None:
    """`given` are the user's paths. A split that one of them spells out has been chosen."""
    paths = [file.path.replace(os.sep, "/") for file in files]
    # The folders above all files tell none from another. `commonpath` cannot take URLs.
    shared = os.path.commonprefix(paths).rfind("/") + 1  # noqa: RUF071
    chosen = {word for path in given for word in _HELD_OUT.findall(path[shared:].lower())}
    names = {path[shared:].lower(): file for path, file in zip(paths, files, strict=True)}
    others = [name for name in names if _TRAINING.search(name) or not _HELD_OUT.search(name)]
    held_out = [
        name
        for name in sorted(names.keys() - others)
        if not names[name].named and not chosen.issuperset(_HELD_OUT.findall(name))
    ]
    if not held_out or not others:
        return
    training = [name for name in others if _TRAINING.search(name)]
    # Among many texts, a train-station.txt and a blood-test.txt are chance.
    are_splits = bool(training) and 2 * (len(training) + len(held_out)) >= len(names)
    outlines = {_outline(_TRAINING, name) for name in others}

    def is_sure(name: str) -> bool:
        # Source code has folders of tests, which are data like the rest.
        stands_out = _ONLY_SPLIT.search(name) or _outline(_HELD_OUT, name) in outlines
        return are_splits or bool(stands_out and format_by_name(name))

    sure = next(filter(is_sure, held_out), None)
    problem = (
        f"{names[sure or held_out[0]].path} is named like held-out data, and would be read "
        f"together with {names[(training or others)[0]].path}. Choose the files of one split with "
        "a glob, or with filters= if they have a split column. To read both, "
        "name them in full, or give each its own glob."
    )
    if sure:
        raise ChunkDataError(problem)
    if training:
        warn(problem)


def _outline(split: re.Pattern[str], name: str) -> str:
    """The same for web_train_07.jsonl, web-test.jsonl and web.jsonl."""
    return re.sub(r"\d+[-_]of[-_]\d+|[\W\d_]", "", split.sub("", name))
