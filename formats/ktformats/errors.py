"""The error that users are shown."""


class KtError(Exception):
    """Bad input or a failed check. The message names the cause and the way out."""


class DamagedPackError(KtError):
    """The fault is the pack's own, and not in how it was named or what it was given."""


def damaged(name: object, problem: str) -> KtError:
    return KtError(f"{name} is damaged: {problem}. Download or copy it again.")
