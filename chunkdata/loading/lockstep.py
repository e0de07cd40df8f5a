"""The exchange between ranks. Any message may be an error or a farewell, which ends all of them."""

import contextlib
from typing import Any

from chunkdata.common.digests import digest
from chunkdata.common.settings import differences
from chunkdata.errors import ChunkDataError, describe_failure
from chunkdata.loading.threads import Patience
from chunkdata.loading.transport import Transport


class Lockstep:
    def __init__(self, transport: Transport, patience: Patience) -> None:
        self.transport = transport
        self.rank, self.ranks = transport.rank, transport.ranks
        self._patience = patience
        # True once no rank will exchange again, so that nobody waits for a last word.
        self.over = False

    def exchange(self, message: Any) -> list[Any]:
        self._patience.check()
        self.over = True
        replies = self.transport.gather((None, message))
        for rank, (problem, _) in enumerate(replies):
            if problem:
                raise ChunkDataError(f"Rank {rank} {problem}")
        self.over = False
        return [reply for _, reply in replies]

    def agree(self, settings: dict[str, Any]) -> None:
        """Raise on every rank unless all have the same settings."""
        if len(set(self.exchange(digest(settings)))) == 1:
            return
        first, *others = self.exchange(settings)
        rank, other = next((n, other) for n, other in enumerate(others, 1) if other != first)
        raise self.agreed(
            ChunkDataError(
                "The ranks' loaders differ, so samples would repeat or be lost: "
                f"{differences(first, other, ('on rank 0', f'on rank {rank}'))}. Give all ranks "
                "the same files, seed and settings, and load the same state on all of them."
            )
        )

    def agreed(self, error: Exception) -> Exception:
        """For an error that every rank finds for itself at the same point."""
        self.over = True
        return error

    def leave(self, error: BaseException | None) -> None:
        """Answer the others' next exchange with the reason why this rank stops."""
        if self.over:
            return
        self.over = True
        problem = "left its loop early. All ranks must take the same steps, or break together."
        if error is not None:
            problem = f"failed: {describe_failure(error)}"
        with contextlib.suppress(ChunkDataError):  # If they are gone, there is nobody to tell.
            self.transport.gather((problem, None))
