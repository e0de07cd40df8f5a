"""A folder served as an S3 bucket on loopback, with a delay before every reply.

    python benchmarks/slow_s3.py FOLDER SECONDS      prints its port, and runs until stdin closes

It knows only HEAD, ranged GET and an unpaged listing, checks no signatures, and sends files with
sendfile, so it takes little CPU from the loader being measured. Every bucket name shows the same
folder. GET /NAME?sent gives the bytes sent for that name so far.
"""

import asyncio
import re
import sys
from collections import Counter
from contextlib import closing, suppress
from pathlib import Path
from urllib.parse import parse_qsl, unquote, urlsplit

FOLDER, DELAY = Path(sys.argv[1]), float(sys.argv[2])
ETAG = '"0"'
sent: Counter[str] = Counter()


def listing(prefix: str) -> bytes:
    items = "".join(
        f"<Contents><Key>{prefix}{path.name}</Key><Size>{path.stat().st_size}</Size>"
        f"<ETag>{ETAG}</ETag><LastModified>2024-01-01T00:00:00Z</LastModified></Contents>"
        for path in sorted((FOLDER / prefix).iterdir())
    )
    return f"<ListBucketResult>{items}</ListBucketResult>".encode()


def head(status: str, length: int, *more: str) -> bytes:
    modified = "Last-Modified: Mon, 01 Jan 2024 00:00:00 GMT"
    lines = [f"HTTP/1.1 {status}", f"Content-Length: {length}", f"ETag: {ETAG}", modified, *more]
    return "\r\n".join([*lines, "", ""]).encode()


async def answer(request: str, writer: asyncio.StreamWriter) -> None:
    method, target, _ = request.split(maxsplit=2)
    url = urlsplit(target)
    bucket, _, key = unquote(url.path[1:]).partition("/")
    path = FOLDER / key
    if url.query:
        prefix = dict(parse_qsl(url.query)).get("prefix")
        body = listing(prefix) if prefix else b"%d" % sent[bucket]
        sent[bucket] += len(body)
        writer.write(head("200 OK", len(body)) + body)
    elif ".." in key or not path.is_file():
        writer.write(head("404 Not Found", 0))
    elif method == "HEAD":
        writer.write(head("200 OK", path.stat().st_size))
    else:
        first, last = map(int, re.findall(r"bytes=(\d+)-(\d+)", request)[0])
        length, where = last + 1 - first, f"bytes {first}-{last}/{path.stat().st_size}"
        sent[bucket] += length
        writer.write(head("206 Partial Content", length, f"Content-Range: {where}"))
        with path.open("rb") as stream:
            await asyncio.get_running_loop().sendfile(writer.transport, stream, first, length)


async def talk(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    with closing(writer), suppress(EOFError, ConnectionError, asyncio.CancelledError):
        while request := await reader.readuntil(b"\r\n\r\n"):
            await asyncio.sleep(DELAY)
            await answer(request.decode(), writer)


async def main() -> None:
    server = await asyncio.start_server(talk, "127.0.0.1", 0, backlog=1024)
    print(server.sockets[0].getsockname()[1], flush=True)
    await asyncio.to_thread(sys.stdin.read)


asyncio.run(main())
