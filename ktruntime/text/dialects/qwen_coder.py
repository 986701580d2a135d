"""Qwen3-Coder: tags, with each untyped value on lines of its own."""

from ktruntime.text.calls import CallReader, Dialect, Tags
from ktruntime.text.scanner import Reading

OPEN, CLOSE = "<tool_call>", "</tool_call>"
CALL, END_CALL = "<function=", "</function>"
KEY, END_VALUE = "<parameter=", "</parameter>"


def read(reader: CallReader) -> Reading[None]:
    while (yield from reader.expect(CALL, CLOSE)) == CALL:
        name, _ = yield from reader.read_until(">")
        reader.begin_call(name)
        while (yield from reader.expect(KEY, END_CALL)) == KEY:
            key, _ = yield from reader.read_until(">")
            yield from reader.accept("\n", skip_space=False)
            yield from reader.tagged_argument(key, f"\n{END_VALUE}", END_VALUE)
        reader.end_tagged_call()


QWEN_CODER = Dialect(
    "Qwen3-Coder",
    signs=(OPEN, CALL),
    triggers=(OPEN,),
    read=read,
    head=f"{OPEN}\n{CALL}NAME>\n",
    tags=Tags(f"{KEY}KEY>\n", f"\n{END_VALUE}\n"),
    tail=f"{END_CALL}\n{CLOSE}",
    separator="\n",
)
