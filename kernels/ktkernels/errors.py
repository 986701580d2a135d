"""The error that users are shown."""


class KernelError(Exception):
    """This machine cannot do what was asked. The message names the cause and the way out."""
