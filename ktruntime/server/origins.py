"""Keeps web pages from a server that has no key, and that only this machine can reach.

A page can send requests to 127.0.0.1, and read the answers if its owner points its name there
(DNS rebinding). The browser then names the page in `Origin`, or in `Host`.
"""

import ipaddress
import re
from collections.abc import Sequence
from contextlib import suppress
from fnmatch import fnmatchcase

from starlette.requests import Request

from ktformats.errors import KtError
from ktruntime.server.errors import ApiError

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


def _is_local(name: str, others: Sequence[str] = ()) -> bool:
    with suppress(ValueError):
        if (address := ipaddress.ip_address(name)).is_loopback or address.is_unspecified:
            return True
    return any(fnmatchcase(name, pattern) for pattern in (*LOCAL_NAMES, *others))


def check_origin(hosts: Sequence[str], origins: Sequence[str], request: Request) -> None:
    """`hosts` and `origins` are accepted beside this machine's own."""
    host, origin = request.headers.get("host", "localhost"), request.headers.get("origin")
    if _is_local(name := host_name(host), hosts):
        hosts = [name, *hosts]
    elif request.scope["path"] != "/health":  # which needs no key either
        raise ApiError(
            f"This server does not answer to the host name {host!r}. Call it as localhost, or "
            "start it with that name in --allowed-hosts.",
            403,
        )
    if not (origin is None or origin in origins or "*" in origins or _may_call(origin, hosts)):
        raise ApiError(
            f"Pages from {origin!r} may not use this server. To allow them, start it with "
            "that origin in --cors-origins.",
            403,
        )


def _may_call(origin: str, hosts: Sequence[str]) -> bool:
    scheme, has_scheme, authority = origin.lower().partition("://")
    if scheme not in ("http", "https"):
        # Apps and extensions have schemes of their own. Any page can make its origin "null".
        return bool(has_scheme)
    return _is_local(name := host_name(authority)) or name in hosts
