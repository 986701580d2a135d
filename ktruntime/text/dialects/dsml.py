"""DeepSeek-V3.2: tags, each of which says whether its value is a string."""

from ktruntime.text.dialects.dialect import Dialect, Markers, Spellings, Tags

MARK = "｜DSML｜"
OPEN, CLOSE = f"<{MARK}function_calls>", f"</{MARK}function_calls>"
CALL, END_CALL = f'<{MARK}invoke name="', f"</{MARK}invoke>"
KEY, END_VALUE = f'<{MARK}parameter name="', f"</{MARK}parameter>"


def _tags(*forms: str) -> Spellings:
    """Models sometimes leave the mark out."""
    return tuple(form.format(mark) for mark in (MARK, "") for form in forms)


MARKERS = Markers(
    opens=_tags("<{}function_calls>", "<{}tool_calls>"),
    closes=_tags("</{}function_calls>", "</{}tool_calls>"),
    calls=_tags("<{}invoke name="),
    end_calls=_tags("</{}invoke>"),
    after_name=('"', "'", ">", "/>"),
    keys=_tags("<{}parameter name="),
    end_keys=(">",),
    end_values=_tags("</{}parameter"),
)

DSML = Dialect(
    "DeepSeek-V3.2",
    signs=(MARK,),
    markers=MARKERS,
    opening=f"{OPEN}\n",
    head=f'{CALL}NAME">\n',
    tags=Tags(f'{KEY}KEY" string="true">', f"{END_VALUE}\n", f'{KEY}KEY" string="false">'),
    tail=f"{END_CALL}\n",
    closing=CLOSE,
)
