"""Running a command, and turning whatever goes wrong into one message and an exit code."""

import io
import os
import sys
import warnings
from collections.abc import Sequence

from chunkdata.cli.arguments import parse
from chunkdata.cli.output import complain, print_json, with_flags
from chunkdata.cli.setup import UsageError
from chunkdata.errors import ChunkDataError, ChunkDataWarning

_FAILED, _MISUSED, _INTERRUPTED, _PIPE_CLOSED = 1, 2, 130, 141


def main(argv: Sequence[str] | None = None) -> int:
    args = parse(argv)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("default", ChunkDataWarning)
            warnings.showwarning = lambda text, *_, **__: complain(
                "warning", with_flags(str(text), args)
            )
            status: int = args.run(args)
        sys.stdout.flush()
        return status
    except BrokenPipeError:
        # Or Python complains again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return _PIPE_CLOSED
    except KeyboardInterrupt:
        return _INTERRUPTED
    except Exception as error:
        if args.traceback:
            raise
        message = with_flags(str(error), args)
        if not isinstance(error, ChunkDataError | UsageError | ImportError | OSError | ValueError):
            message = f"{type(error).__name__}: {message} (--traceback shows where)"
        complain("error", message)
        if args.json:
            print_json({"error": message})
        return _MISUSED if isinstance(error, UsageError) else _FAILED
