"""Qwen3-Coder: tags, with each untyped value on lines of its own."""

from ktruntime.text.dialects.dialect import Dialect, Markers, Tags

OPEN, CLOSE = "<tool_call>", "</tool_call>"
CALL, END_CALL = "<function=", "</function>"
KEY, END_VALUE = "<parameter=", "</parameter>"
MARKERS = Markers(
    opens=(OPEN,),
    closes=(CLOSE,),
    calls=(CALL,),
    end_calls=(END_CALL,),
    after_name=('"', "'", ">"),
    keys=(KEY,),
    end_keys=(">",),
    end_values=(END_VALUE[:-1],),
)

QWEN_CODER = Dialect(
    "Qwen3-Coder",
    signs=(OPEN, CALL),
    markers=MARKERS,
    head=f"{OPEN}\n{CALL}NAME>\n",
    tags=Tags(f"{KEY}KEY>\n", f"\n{END_VALUE}\n"),
    tail=f"{END_CALL}\n{CLOSE}",
    separator="\n",
)
