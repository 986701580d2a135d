"""The errors that callers tell apart from other bad input."""

from ktformats.errors import KtError


class ParameterError(KtError):
    def __init__(self, message: str, param: str) -> None:
        super().__init__(message)
        self.param = param


class ContextExceededError(KtError):
    """The prompt leaves no room for an answer."""

    def __init__(self, context: int, length: int | str) -> None:
        super().__init__(
            f"This model's maximum context length is {context} tokens, answer included, but "
            f"the prompt has {length} tokens. Shorten it, or raise --context."
        )
