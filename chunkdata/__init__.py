"""Raw files to shuffled, packed, masked batches: exactly once, and resumable on any ranks."""

import inspect

# Each import is an export, which `as` tells to type checkers.
from chunkdata.batch.batch import Batch as Batch
from chunkdata.chat.k3 import K3Renderer as K3Renderer
from chunkdata.chat.registry import make_renderer as make_renderer
from chunkdata.chat.registry import register_renderer as register_renderer
from chunkdata.chat.renderer import TOKEN_TYPES as TOKEN_TYPES
from chunkdata.chat.renderer import Conversation as Conversation
from chunkdata.chat.renderer import ConversationRenderer as ConversationRenderer
from chunkdata.chat.renderer import Rendered as Rendered
from chunkdata.chat.renderer import Span as Span
from chunkdata.chat.shapes.rows import as_sample as as_sample
from chunkdata.chat.shapes.sample import Sample as Sample
from chunkdata.data.combined import CombinedDataset as CombinedDataset
from chunkdata.data.dataset import ChunkDataset as ChunkDataset
from chunkdata.data.parallel import ParallelDataset as ParallelDataset
from chunkdata.data.sampler import DistributedChunkSampler as DistributedChunkSampler
from chunkdata.errors import BadSample as BadSample
from chunkdata.errors import ChunkDataError as ChunkDataError
from chunkdata.errors import ChunkDataWarning as ChunkDataWarning
from chunkdata.load import load as load
from chunkdata.load import open_dataset as open_dataset
from chunkdata.loader.loader import ChunkLoader as ChunkLoader
from chunkdata.loader.losses import LossBySource as LossBySource
from chunkdata.optimizing.optimize import optimize as optimize
from chunkdata.optimizing.tokenize import tokenize as tokenize
from chunkdata.readers.base import ChunkDataReader as ChunkDataReader
from chunkdata.readers.custom_format import FileFormat as FileFormat
from chunkdata.readers.memory import IterableReader as IterableReader
from chunkdata.readers.memory import SequenceReader as SequenceReader
from chunkdata.readers.memory import TokenArrayReader as TokenArrayReader
from chunkdata.readers.opening import JsonlReader as JsonlReader
from chunkdata.readers.opening import TextReader as TextReader
from chunkdata.readers.opening import TokenReader as TokenReader
from chunkdata.readers.opening import open_reader as open_reader
from chunkdata.readers.subset import split as split
from chunkdata.readers.subset import subsample as subsample
from chunkdata.recipe.loading import load_recipe as load_recipe
from chunkdata.recipe.loading import load_validation as load_validation
from chunkdata.recipe.planning import plan as plan
from chunkdata.tasks.custom import ArrayTask as ArrayTask
from chunkdata.tasks.custom import TokenTask as TokenTask
from chunkdata.tasks.preference import Preference as Preference
from chunkdata.tasks.pretrain import Pretrain as Pretrain
from chunkdata.tasks.prompts import Prompts as Prompts
from chunkdata.tasks.sft import SFT as SFT
from chunkdata.tasks.unpaired import Unpaired as Unpaired
from chunkdata.tracing.finding import find_steps as find_steps
from chunkdata.tracing.steps import trace as trace

__version__ = "0.2.0"

__all__ = [
    name for name, value in globals().items() if name[0] != "_" and not inspect.ismodule(value)
]
