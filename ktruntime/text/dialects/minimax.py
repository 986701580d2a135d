"""MiniMax-M2: XML tags with untyped values."""

from ktruntime.text.calls import CallReader, Dialect, Tags
from ktruntime.text.scanner import Reading

OPEN, CLOSE = "<minimax:tool_call>", "</minimax:tool_call>"
CALL, END_CALL = "<invoke name=", "</invoke>"
KEY, END_VALUE = "<parameter name=", "</parameter>"


def read(reader: CallReader) -> Reading[None]:
    while (yield from reader.expect(CALL, CLOSE)) == CALL:
        name, _ = yield from reader.read_until(">")
        reader.begin_call(name.strip("\"'"))
        while (yield from reader.expect(KEY, END_CALL)) == KEY:
            key, _ = yield from reader.read_until(">")
            yield from reader.tagged_argument(key.strip("\"'"), END_VALUE)
        reader.end_tagged_call()


MINIMAX = Dialect(
    "MiniMax-M2",
    signs=(OPEN,),
    triggers=(OPEN,),
    read=read,
    opening=f"{OPEN}\n",
    head=f'{CALL}"NAME">\n',
    tags=Tags(f'{KEY}"KEY">', f"{END_VALUE}\n"),
    tail=f"{END_CALL}\n",
    closing=CLOSE,
)
