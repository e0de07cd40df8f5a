"""The Hugging Face Trainer."""

from chunkdata.errors import require

require("accelerate", "transformers", "ChunkTrainer")
require("transformers", "transformers", "ChunkTrainer")
from chunkdata.integrations.transformers.trainer import ChunkTrainer  # noqa: E402

__all__ = ["ChunkTrainer"]
