"""PyTorch Lightning."""

from chunkdata.errors import require

require("lightning", "lightning", "ChunkDataModule")
from chunkdata.integrations.lightning.data_module import ChunkDataModule  # noqa: E402

__all__ = ["ChunkDataModule"]
