"""TRL's trainers."""

from chunkdata.errors import require

require("trl", "trl", "chunkdata.integrations.trl")
from chunkdata.integrations.trl.kto import ChunkKTOTrainer  # noqa: E402
from chunkdata.integrations.trl.online import ChunkGRPOTrainer, ChunkRLOOTrainer  # noqa: E402
from chunkdata.integrations.trl.pairs import ChunkDPOTrainer, ChunkRewardTrainer  # noqa: E402
from chunkdata.integrations.trl.sft import ChunkSFTTrainer  # noqa: E402

__all__ = [
    "ChunkDPOTrainer",
    "ChunkGRPOTrainer",
    "ChunkKTOTrainer",
    "ChunkRLOOTrainer",
    "ChunkRewardTrainer",
    "ChunkSFTTrainer",
]
