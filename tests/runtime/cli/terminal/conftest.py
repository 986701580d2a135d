from runtime.server.conftest import pack, pack_with, scripted_model  # noqa: F401
