"""`penchant score`: the scoring path, fed from a file."""

import asyncio
import sys
from collections.abc import Iterator
from time import perf_counter
from typing import BinaryIO

from penchant.errors import UserError
from penchant.http.responses import to_json
from penchant.http.schemas import ScoreRequest, parse
from penchant.process.log_format import configure_logging
from penchant.serving.refusals import Refusal
from penchant.serving.request import Caller
from penchant.serving.service import Service
from penchant.serving.settings import Settings
from penchant.serving.traffic_split import with_default_model

BYTE_ORDER_MARK = b"\xef\xbb\xbf"


def score_lines(settings: Settings, requests: BinaryIO) -> None:
    configure_logging("text", settings.log_level)
    asyncio.run(_score_lines(settings, requests, sys.stdout.buffer))


async def _score_lines(settings: Settings, requests: BinaryIO, replies: BinaryIO) -> None:
    """A bad line gets an error for its reply, so that the others keep their places."""
    service = Service(with_default_model(settings))
    scorer, interactive = service.scorer, not requests.seekable()
    refused, first = 0, ""
    async with service.store:
        await service.open(serving=False)
        for number, line in _lines(requests, settings.max_body_bytes):
            try:
                if len(line) > settings.max_body_bytes:
                    raise UserError(
                        f"the line is over {settings.max_body_bytes:,} bytes. Raise --max-body-bytes"
                    )
                request = parse(ScoreRequest, line.removeprefix(BYTE_ORDER_MARK), settings).for_serving()
                reply = (await scorer.answer(request, Caller(perf_counter()))).reply(f"line-{number}")
            except (Refusal, UserError) as error:
                reply = {"error": str(error)}
                refused, first = refused + 1, first or f"line {number}: {error}"
            replies.write(to_json(reply) + b"\n")
            if interactive:
                replies.flush()
    replies.flush()
    if refused:
        raise UserError(first + (f" ({refused:,} lines were refused in all)" if refused > 1 else ""))


def _lines(file: BinaryIO, most: int) -> Iterator[tuple[int, bytes]]:
    """Those that are not blank, with their numbers. Of an overlong one, only enough to show that it is."""
    for number, line in enumerate(iter(lambda: file.readline(most + 1), b""), 1):
        rest = line
        while len(rest) > most and not rest.endswith(b"\n"):
            rest = file.readline(most + 1)
        if not line.isspace():
            yield number, line.removesuffix(b"\n")
