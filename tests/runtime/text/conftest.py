from runtime.server.conftest import pack, pack_with  # noqa: F401
