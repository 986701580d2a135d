"""MiniMax-M2: XML tags with untyped values."""

from ktruntime.text.dialects.dialect import Dialect, Markers, Tags

OPEN, CLOSE = "<minimax:tool_call>", "</minimax:tool_call>"
CALL, END_CALL = "<invoke name=", "</invoke>"
KEY, END_VALUE = "<parameter name=", "</parameter>"
MARKERS = Markers(
    opens=(OPEN,),
    closes=(CLOSE,),
    calls=(CALL,),
    end_calls=(END_CALL,),
    after_name=('"', "'", ">", "/>"),
    keys=(KEY,),
    end_keys=(">",),
    end_values=(END_VALUE[:-1],),
)

MINIMAX = Dialect(
    "MiniMax-M2",
    signs=(OPEN,),
    markers=MARKERS,
    opening=f"{OPEN}\n",
    head=f'{CALL}"NAME">\n',
    tags=Tags(f'{KEY}"KEY">', f"{END_VALUE}\n"),
    tail=f"{END_CALL}\n",
    closing=CLOSE,
)
