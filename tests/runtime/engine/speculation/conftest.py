from runtime.backends.cuda.conftest import one_thread  # noqa: F401
