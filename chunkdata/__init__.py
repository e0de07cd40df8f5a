"""Raw files to shuffled, packed, masked batches: exactly once, and resumable on any ranks."""

from chunkdata.dataset import ChunkDataset
from chunkdata.errors import ChunkDataError, ChunkDataWarning
from chunkdata.load import load, open_dataset
from chunkdata.loading.loader import ChunkLoader
from chunkdata.mixing.combined import CombinedDataset
from chunkdata.mixing.parallel import ParallelDataset
from chunkdata.readers.base import ChunkDataReader
from chunkdata.readers.memory import IterableReader, SequenceReader, TokenArrayReader
from chunkdata.readers.opening import JsonlReader, TextReader, TokenReader, open_reader
from chunkdata.readers.subset import split, subsample
from chunkdata.sampler import DistributedChunkSampler
from chunkdata.tasks.batch import Batch
from chunkdata.tasks.pretrain import Pretrain

__version__ = "0.1.0"

__all__ = [
    "Batch",
    "ChunkDataError",
    "ChunkDataReader",
    "ChunkDataWarning",
    "ChunkDataset",
    "ChunkLoader",
    "CombinedDataset",
    "DistributedChunkSampler",
    "IterableReader",
    "JsonlReader",
    "ParallelDataset",
    "Pretrain",
    "SequenceReader",
    "TextReader",
    "TokenArrayReader",
    "TokenReader",
    "load",
    "open_dataset",
    "open_reader",
    "split",
    "subsample",
]


# Names whose modules are loaded when first used.
_LAZY = {
    "SFT": "tasks.sft",
    "Preference": "tasks.preference",
    "Prompts": "tasks.prompts",
    "Sample": "chat.sample",
    "ConversationRenderer": "chat.renderer",
    "register_renderer": "chat.registry",
    "K3Renderer": "chat.k3",
    "optimize": "optimizing.optimize",
    "tokenize": "optimizing.tokenize",
}


def __getattr__(name: str) -> object:
    import importlib

    if name not in _LAZY:
        raise AttributeError(f"module 'chunkdata' has no attribute {name!r}")
    return getattr(importlib.import_module(f"chunkdata.{_LAZY[name]}"), name)
