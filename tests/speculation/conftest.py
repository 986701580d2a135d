from gpu.conftest import one_thread  # noqa: F401
