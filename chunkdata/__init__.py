"""Raw files to shuffled, packed, masked batches: exactly once, and resumable on any ranks."""

from chunkdata.batch.batch import Batch
from chunkdata.chat.k3 import K3Renderer
from chunkdata.chat.registry import make_renderer, register_renderer
from chunkdata.chat.renderer import TOKEN_TYPES, Conversation, ConversationRenderer, Rendered, Span
from chunkdata.chat.shapes.rows import as_sample
from chunkdata.chat.shapes.sample import Sample
from chunkdata.data.dataset import ChunkDataset
from chunkdata.data.mixing import CombinedDataset, ParallelDataset
from chunkdata.data.sampler import DistributedChunkSampler
from chunkdata.errors import BadSample, ChunkDataError, ChunkDataWarning
from chunkdata.load import load, open_dataset
from chunkdata.loader.loader import ChunkLoader
from chunkdata.loader.losses import LossBySource
from chunkdata.optimizing.optimize import optimize
from chunkdata.optimizing.tokenize import tokenize
from chunkdata.readers.base import ChunkDataReader
from chunkdata.readers.custom_format import FileFormat
from chunkdata.readers.memory import IterableReader, SequenceReader, TokenArrayReader
from chunkdata.readers.opening import JsonlReader, TextReader, TokenReader, open_reader
from chunkdata.readers.subset import split, subsample
from chunkdata.recipe.loading import load_recipe, load_validation
from chunkdata.recipe.planning import plan
from chunkdata.tasks.custom import ArrayTask, TokenTask
from chunkdata.tasks.preference import Preference
from chunkdata.tasks.pretrain import Pretrain
from chunkdata.tasks.prompts import Prompts
from chunkdata.tasks.sft import SFT
from chunkdata.tasks.unpaired import Unpaired
from chunkdata.tracing.finding import find_steps
from chunkdata.tracing.steps import trace

__version__ = "0.2.0"

__all__ = [
    "SFT",
    "TOKEN_TYPES",
    "ArrayTask",
    "BadSample",
    "Batch",
    "ChunkDataError",
    "ChunkDataReader",
    "ChunkDataWarning",
    "ChunkDataset",
    "ChunkLoader",
    "CombinedDataset",
    "Conversation",
    "ConversationRenderer",
    "DistributedChunkSampler",
    "FileFormat",
    "IterableReader",
    "JsonlReader",
    "K3Renderer",
    "LossBySource",
    "ParallelDataset",
    "Preference",
    "Pretrain",
    "Prompts",
    "Rendered",
    "Sample",
    "SequenceReader",
    "Span",
    "TextReader",
    "TokenArrayReader",
    "TokenReader",
    "TokenTask",
    "Unpaired",
    "as_sample",
    "find_steps",
    "load",
    "load_recipe",
    "load_validation",
    "make_renderer",
    "open_dataset",
    "open_reader",
    "optimize",
    "plan",
    "register_renderer",
    "split",
    "subsample",
    "tokenize",
    "trace",
]
