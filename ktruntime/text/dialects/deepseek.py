"""DeepSeek-V3 and R1 put the arguments in a code fence; V3.1 dropped it."""

import re
from dataclasses import replace

from ktruntime.text.dialects.dialect import Dialect, Mark, Markers

OPEN, CLOSE = "<｜tool▁calls▁begin｜>", "<｜tool▁calls▁end｜>"
CALL, SEPARATOR, END_CALL = "<｜tool▁call▁begin｜>", "<｜tool▁sep｜>", "<｜tool▁call▁end｜>"
RESULTS, RESULT = "<｜tool▁outputs▁begin｜>", "<｜tool▁output▁begin｜>"
MISSPELT = ("tool_calls_begin", "tool calls begin", r"tool\_calls\_begin", "tool▁calls")


def open_results(prompt: str, template: str, mark: Mark) -> str:
    """The templates of V3 and R1 open the list of results only in the first round of calls."""
    end, results, result = map(mark, ("<｜end▁of▁sentence｜>", RESULTS, RESULT))
    unopened = f"{re.escape(end)}\n?{re.escape(result)}"
    return re.sub(unopened, end + results + result, prompt) if RESULTS in template else prompt


V31 = Dialect(
    "DeepSeek-V3.1",
    signs=(OPEN,),
    markers=Markers(
        opens=(OPEN, *(f"<｜{words}｜>" for words in MISSPELT)),
        closes=(CLOSE,),
        calls=(CALL,),
        end_calls=(END_CALL,),
        after_name=(SEPARATOR,),
    ),
    opening=OPEN,
    head=f"{CALL}NAME{SEPARATOR}",
    tail=END_CALL,
    closing=CLOSE,
    fix_prompt=open_results,
)
V3 = replace(
    V31,
    name="DeepSeek-V3",
    signs=(OPEN, "```json"),
    head=f"{CALL}function{SEPARATOR}NAME\n```json\n",
    tail=f"\n```{END_CALL}",
    separator="\n",
    gap="",
)
