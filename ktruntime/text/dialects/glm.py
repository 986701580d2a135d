"""GLM: pairs of key and value tags. GLM-4.5 and 4.6 put each on a line of its own."""

from ktruntime.text.calls import CallReader, Dialect, Tags
from ktruntime.text.scanner import Reading

CALL, END_CALL = "<tool_call>", "</tool_call>"
KEY, END_KEY = "<arg_key>", "</arg_key>"
VALUE, END_VALUE = "<arg_value>", "</arg_value>"


def read(reader: CallReader) -> Reading[None]:
    name, marker = yield from reader.read_until(KEY, END_CALL)
    reader.begin_call(name)
    while marker == KEY:
        key, _ = yield from reader.read_until(END_KEY)
        yield from reader.expect(VALUE)
        yield from reader.tagged_argument(key.strip(), END_VALUE)
        marker = yield from reader.expect(KEY, END_CALL)
    reader.end_tagged_call()


def _dialect(name: str, gap: str) -> Dialect:
    return Dialect(
        name,
        signs=(END_KEY + gap + VALUE,),
        triggers=(CALL,),
        read=read,
        head=f"{CALL}NAME{gap}",
        tags=Tags(f"{KEY}KEY{END_KEY}{gap}{VALUE}", END_VALUE + gap),
        tail=END_CALL,
        separator=gap,
    )


GLM45 = _dialect("GLM-4.5", "\n")
GLM47 = _dialect("GLM-4.7", "")
