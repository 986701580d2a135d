"""Follows one answer from token ids to pieces of text, and ends it at a stop string."""

from collections.abc import Sequence
from itertools import groupby

from ktruntime.text.calls import Piece
from ktruntime.text.parser import AnswerParser
from ktruntime.text.scanner import find_first
from ktruntime.text.tokenizer import Detokenizer, Tokenizer


class Reply:
    def __init__(
        self,
        tokenizer: Tokenizer,
        stops: Sequence[str],
        *,
        continues: Sequence[int] = (),
        parser: AnswerParser | None = None,
        markup: str = "",
        one_call: bool = False,
    ) -> None:
        """Special tokens are dropped, except those in a stop string or the parser's `markup`."""
        self.finish: str | None = None  # as OpenAI's finish_reason
        self.tokens = self.reasoning_tokens = self.calls = 0
        self._pieces: list[Piece] = []
        self._special, self._watched = tokenizer.special, [markup, *stops]
        self._detokenizer = Detokenizer(tokenizer, continues)
        self._stops, self._held = [stop for stop in stops if stop], ""
        self._parser, self._one_call = parser, one_call

    def add(self, token: int | None, finish: str | None) -> list[Piece]:
        """With the engine's `finish` of "stop", the token is a stop id."""
        self.finish, text = finish, ""
        if token is not None:
            self.tokens += 1
            if finish != "stop" and not self.hides(token):
                text = self._detokenizer.add(token)
        text, cut = self._before_stop(text)
        if self._parser:
            was_thinking = self._parser.thinking
            pieces = self._count_calls(self._parser.add(text, last=bool(self.finish)))
            self.reasoning_tokens += was_thinking or self._parser.thinking
        else:
            pieces = [Piece("content", text)] if text else []
        if self.finish == "stop" and self.calls and not cut:  # a cut call may be incomplete
            self.finish = "tool_calls"
        self._pieces += pieces
        return pieces

    def hides(self, token: int) -> bool:
        special = self._special.get(token)
        return special is not None and not any(special in text for text in self._watched)

    def pieces(self) -> list[Piece]:
        return joined(self._pieces)

    def text(self, kind: str) -> str:
        return "".join(piece.text for piece in self._pieces if piece.kind == kind)

    def _before_stop(self, text: str) -> tuple[str, bool]:
        """Holds back what may be the beginning of a stop string, and says whether one came."""
        text = self._held + text
        at, stop = find_first(text, self._stops)
        if stop:
            self.finish = "stop"
        elif self.finish:
            return text, False
        self._held = text[at:]
        return text[:at], bool(stop)

    def _count_calls(self, pieces: list[Piece]) -> list[Piece]:
        for at, piece in enumerate(pieces):
            if piece.kind == "call":
                if self.calls and self._one_call:
                    self.finish = "stop"
                    return pieces[:at]
                self.calls += 1
        return pieces


def joined(pieces: list[Piece]) -> list[Piece]:
    """Runs of one kind as single pieces."""
    result: list[Piece] = []
    for kind, group in groupby(pieces, lambda piece: piece.kind):
        run = list(group)
        result += run if kind == "call" else [Piece(kind, "".join(piece.text for piece in run))]
    return result
