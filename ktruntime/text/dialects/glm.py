"""GLM: pairs of key and value tags. GLM-4.5 and 4.6 put each on a line of its own."""

from ktruntime.text.dialects.dialect import Dialect, Markers, Tags

CALL, END_CALL = "<tool_call>", "</tool_call>"
KEY, END_KEY = "<arg_key>", "</arg_key>"
VALUE, END_VALUE = "<arg_value>", "</arg_value>"
MARKERS = Markers(
    calls=(CALL,),
    end_calls=(END_CALL,),
    keys=(KEY,),
    end_keys=(END_KEY, VALUE),
    values=(VALUE, END_KEY),
    end_values=(END_VALUE[:-1],),
    unmarked=("NAME",),
)


def _dialect(name: str, gap: str) -> Dialect:
    return Dialect(
        name,
        signs=(END_KEY + gap + VALUE,),
        markers=MARKERS,
        head=f"{CALL}NAME{gap}",
        tags=Tags(f"{KEY}KEY{END_KEY}{gap}{VALUE}", END_VALUE + gap),
        tail=END_CALL,
        separator=gap,
    )


GLM45 = _dialect("GLM-4.5", "\n")
GLM47 = _dialect("GLM-4.7", "")
