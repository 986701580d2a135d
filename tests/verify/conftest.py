from convert.conftest import ktconvert  # noqa: F401
