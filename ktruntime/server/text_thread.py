"""Where templates are rendered and text is tokenized, so that the event loop goes on streaming."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from starlette.requests import Request

from ktruntime.server.errors import ApiError

Result = TypeVar("Result")
# One thread, because each that tokenizes keeps a word cache and a heap of its own.
_thread = ThreadPoolExecutor(1, "text")


async def in_turn(request: Request, work: Callable[..., Result], *arguments: Any) -> Result:
    """Work that has not begun when its client leaves is dropped."""
    result = asyncio.wrap_future(_thread.submit(work, *arguments))
    leaving = asyncio.ensure_future(request.receive())  # after the body, nothing else can come
    either: list[asyncio.Future[Any]] = [result, leaving]
    try:
        await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
    finally:
        leaving.cancel()
        result.cancel()
    if result.cancelled():
        raise ApiError("The client has left.", 499)
    return result.result()
