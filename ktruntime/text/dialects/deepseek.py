"""DeepSeek-V3 and R1 put the arguments in a code fence; V3.1 dropped it."""

from ktruntime.text.dialects.dialect import Dialect, Markers

OPEN, CLOSE = "<｜tool▁calls▁begin｜>", "<｜tool▁calls▁end｜>"
CALL, SEPARATOR, END_CALL = "<｜tool▁call▁begin｜>", "<｜tool▁sep｜>", "<｜tool▁call▁end｜>"
MISSPELT = ("tool_calls_begin", "tool calls begin", r"tool\_calls\_begin", "tool▁calls")
MARKERS = Markers(
    opens=(OPEN, *(f"<｜{words}｜>" for words in MISSPELT)),
    closes=(CLOSE,),
    calls=(CALL,),
    end_calls=(END_CALL,),
    after_name=(SEPARATOR,),
)

V3 = Dialect(
    "DeepSeek-V3",
    signs=(OPEN, "```json"),
    markers=MARKERS,
    opening=OPEN,
    head=f"{CALL}function{SEPARATOR}NAME\n```json\n",
    tail=f"\n```{END_CALL}",
    separator="\n",
    closing=CLOSE,
)
V31 = Dialect(
    "DeepSeek-V3.1",
    signs=(OPEN,),
    markers=MARKERS,
    opening=OPEN,
    head=f"{CALL}NAME{SEPARATOR}",
    tail=END_CALL,
    closing=CLOSE,
)
