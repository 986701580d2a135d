"""DeepSeek-V3.2: tags, each of which says whether its value is a string."""

from ktruntime.text.calls import CallReader, Dialect, Tags
from ktruntime.text.scanner import Reading

MARK = "｜DSML｜"
OPEN, CLOSE = f"<{MARK}function_calls>", f"</{MARK}function_calls>"
CALL, END_CALL = f'<{MARK}invoke name="', f"</{MARK}invoke>"
KEY, END_VALUE = f'<{MARK}parameter name="', f"</{MARK}parameter>"


def read(reader: CallReader) -> Reading[None]:
    while (yield from reader.expect(CALL, CLOSE)) == CALL:
        name, _ = yield from reader.read_until('">')
        reader.begin_call(name)
        while (yield from reader.expect(KEY, END_CALL)) == KEY:
            key, _ = yield from reader.read_until('"')
            attributes, _ = yield from reader.read_until(">")
            yield from reader.tagged_argument(key, END_VALUE, is_text="false" not in attributes)
        reader.end_tagged_call()


DSML = Dialect(
    "DeepSeek-V3.2",
    signs=(MARK,),
    triggers=(OPEN,),
    read=read,
    opening=f"{OPEN}\n",
    head=f'{CALL}NAME">\n',
    tags=Tags(f'{KEY}KEY" string="true">', f"{END_VALUE}\n", f'{KEY}KEY" string="false">'),
    tail=f"{END_CALL}\n",
    closing=CLOSE,
)
