"""Keeps web pages from a server that has no key, and that only this machine can reach.

A page can send requests to 127.0.0.1, and read the answers if its owner points its name there
(DNS rebinding). The browser then names the page in `Origin`, or in `Host`.
"""

import ipaddress
import re
from collections.abc import Sequence
from contextlib import suppress
from fnmatch import fnmatchcase

from starlette.datastructures import Headers
from starlette.requests import Request
from starlette.types import ASGIApp, Receive, Scope, Send

from ktformats.errors import KtError
from ktruntime.server.errors import ApiError, refuse

AUTHORITY = re.compile(r"(?:\[([0-9a-f:.]+)\]|([\w*.-]+?)\.?)(?::\d*)?")
# No public DNS answers for these. The last two are how a container calls its host.
LOCAL_NAMES = "localhost", "*.localhost", "host.docker.internal", "host.containers.internal"


def host_name(authority: str) -> str:
    """Without the port, which a tunnel changes. Empty if there is no valid name."""
    found = AUTHORITY.fullmatch(authority.lower())
    return found[1] or found[2] if found else ""


def allowed_names(listed: str) -> list[str]:
    entries = [entry.strip() for entry in listed.split(",")]
    for entry in entries:
        if not host_name(entry):
            raise KtError(
                f"--allowed-hosts takes names such as llm.example.com, separated by commas, and "
                f"{entry!r} is not one."
            )
    return list(map(host_name, entries))


def _is_local(name: str) -> bool:
    with suppress(ValueError):
        address = ipaddress.ip_address(name)
        return address.is_loopback or address.is_unspecified
    return any(fnmatchcase(name, pattern) for pattern in LOCAL_NAMES)


class RefuseForeign:
    def __init__(self, app: ASGIApp, hosts: Sequence[str], origins: Sequence[str]) -> None:
        """`hosts` and `origins` are accepted beside this machine's own."""
        self._app, self._hosts, self._origins = app, hosts, origins

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = Headers(scope=scope)
        host, origin = headers.get("host", "localhost"), headers.get("origin")
        known = self._is_ours(name := host_name(host))
        if not known and scope["path"] != "/health":  # which needs no key either
            message = (
                f"This server does not answer to the host name {host!r}. Call it as localhost, or "
                "start it with that name in --allowed-hosts."
            )
        elif origin is not None and not self._may_call(origin, name if known else None):
            message = (
                f"Pages from {origin!r} may not use this server. To allow them, start it with "
                "that origin in --cors-origins."
            )
        else:
            await self._app(scope, receive, send)
            return
        await (await refuse(Request(scope), ApiError(message, 403)))(scope, receive, send)

    def _is_ours(self, name: str) -> bool:
        return _is_local(name) or any(fnmatchcase(name, pattern) for pattern in self._hosts)

    def _may_call(self, origin: str, host: str | None) -> bool:
        if origin in self._origins or "*" in self._origins:
            return True
        scheme, has_scheme, authority = origin.lower().partition("://")
        if scheme not in ("http", "https"):
            # Apps and extensions have schemes of their own. Any page can make its origin "null".
            return bool(has_scheme)
        name = host_name(authority)
        return _is_local(name) or name in (host, *self._hosts)
