"""Which of the listed files are data, and the format that stands for each."""

from dataclasses import dataclass, field

from chunkdata.errors import ChunkDataError
from chunkdata.readers.custom_format import CustomFormat
from chunkdata.readers.detection import DetectedFormat
from chunkdata.readers.folders import clutter
from chunkdata.readers.folders.companions import token_kinds, without_companions
from chunkdata.readers.folders.completeness import refuse_gaps_and_repeats, refuse_unfinished
from chunkdata.readers.folders.held_out import refuse_held_out
from chunkdata.readers.folders.manifest import OutputFile, resolve_optimized
from chunkdata.readers.folders.shards import resolve_saved, resolve_shards
from chunkdata.readers.format import Format
from chunkdata.readers.formats.megatron import without_indexes
from chunkdata.readers.formats.registry import format_by_name
from chunkdata.readers.options import FormatOptions
from chunkdata.storage.files import File


@dataclass(frozen=True)
class ChosenFiles:
    files: list[tuple[File, Format]]
    ignored: list[str]  # the paths that a folder or glob brought along, and that are not read
    tokens: list[File] = field(default_factory=list)  # the files that may have side files
    beside_tokens: list[File] = field(default_factory=list)
    tokenizer: str | None = None  # the fingerprint of that with which `tokenize` made any of them
    in_passages: dict[str, OutputFile] = field(default_factory=dict)


def choose(
    listed: list[File], options: FormatOptions, folders: tuple[str, ...], has_split: bool
) -> ChosenFiles:
    """`folders` are the user's paths, and `has_split` is whether a filter chooses the split."""
    files, known, tokenizer, in_passages = resolve_optimized(listed)
    known = {} if options.format else known
    may_be_tokens = options.format in (None, "tokens")
    unread: list[File] = []
    if may_be_tokens:
        files, shards, unread = resolve_shards(files, options.limits)
        known |= shards
        clutter.warn_of_unlisted(unread, "index.json")
    if options.format in (None, "arrow"):
        files, stale = resolve_saved(files)
        clutter.warn_of_unlisted(stale, "state.json")
        unread += stale

    refuse_unfinished(files, folders)
    files, ignored = clutter.without_clutter(files, options.format)
    beside: list[File] = []
    if may_be_tokens:
        files, companions, beside = without_companions(files, options)
        unread += companions
    if not has_split:
        refuse_held_out(files, folders)
    if options.format != "raw":
        files = without_indexes(files)
    unknown = [file for file in files if file.path not in known]
    if options.format != "raw":
        refuse_gaps_and_repeats(unknown, folders)

    detected = DetectedFormat(unknown, options).for_each(files)
    formats = [(file, known.get(file.path, own)) for file, own in zip(files, detected, strict=True)]
    kinds = token_kinds(options) if may_be_tokens else ()
    tokens = [file for file in unknown if format_by_name(file.name) in kinds]
    ignored += [file.path for file in unread]
    return ChosenFiles(formats, ignored, tokens, beside, tokenizer, in_passages)


def choose_for(
    listed: list[File], custom: CustomFormat, folders: tuple[str, ...], has_split: bool
) -> ChosenFiles:
    """As `choose`, for a user's format."""
    refuse_unfinished(listed, folders)
    files = [file for file in listed if file.named or custom.takes(file)]
    if not files:
        raise ChunkDataError(
            f"{custom.title} reads files that end in {' or '.join(custom.endings)}, and there "
            f"are only others, such as {listed[0].path}. Check the path and its suffixes, or "
            "name the files in full."
        )
    others = [file for file in listed if not file.named and not custom.takes(file)]
    doubtful = [file for file in others if not clutter.never_data(file)]
    clutter.warn_unread(f"Files without a suffix of {custom.title}", doubtful)
    files, usual = clutter.without_clutter(files, "raw")
    clutter.refuse_unpacked_copies(files)
    if not has_split:
        refuse_held_out(files, folders)
    refuse_gaps_and_repeats(files, folders)
    return ChosenFiles([(file, custom) for file in files], [file.path for file in others] + usual)
