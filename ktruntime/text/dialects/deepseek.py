"""DeepSeek-V3 and R1 put the arguments in a code fence; V3.1 dropped it."""

from ktruntime.text.calls import CallReader, Dialect
from ktruntime.text.scanner import Reading

OPEN, CLOSE = "<｜tool▁calls▁begin｜>", "<｜tool▁calls▁end｜>"
CALL, SEPARATOR, END_CALL = "<｜tool▁call▁begin｜>", "<｜tool▁sep｜>", "<｜tool▁call▁end｜>"


def read_v3(reader: CallReader) -> Reading[None]:
    while (yield from reader.expect(CALL, CLOSE)) == CALL:
        yield from reader.read_until(SEPARATOR)
        name, _ = yield from reader.read_until("\n")
        reader.begin_call(name)
        yield from reader.accept("```json")
        yield from reader.json_arguments(END_CALL)


def read_v31(reader: CallReader) -> Reading[None]:
    while (yield from reader.expect(CALL, CLOSE)) == CALL:
        name, _ = yield from reader.read_until(SEPARATOR)
        reader.begin_call(name)
        yield from reader.json_arguments(END_CALL)


V3 = Dialect(
    "DeepSeek-V3",
    signs=(OPEN, "```json"),
    triggers=(OPEN,),
    read=read_v3,
    opening=OPEN,
    head=f"{CALL}function{SEPARATOR}NAME\n```json\n",
    tail=f"\n```{END_CALL}",
    separator="\n",
    closing=CLOSE,
)
V31 = Dialect(
    "DeepSeek-V3.1",
    signs=(OPEN,),
    triggers=(OPEN,),
    read=read_v31,
    opening=OPEN,
    head=f"{CALL}NAME{SEPARATOR}",
    tail=END_CALL,
    closing=CLOSE,
)
