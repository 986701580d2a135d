from runtime.server.conftest import pack, pack_with, server  # noqa: F401
