"""Kimi-K2: the tool's name appears only inside the call's id, which is therefore kept."""

import re
from collections.abc import Container

from ktruntime.text.dialects.dialect import Dialect, Markers

OPEN, CLOSE = "<|tool_calls_section_begin|>", "<|tool_calls_section_end|>"
CALL, END_CALL = "<|tool_call_begin|>", "<|tool_call_end|>"
ARGUMENTS = "<|tool_call_argument_begin|>"


def name_in(id: str, known: Container[str]) -> str:
    """The model imitates the ids of earlier calls, from which clients strip the punctuation."""
    if proper := re.fullmatch(r"(?:functions\.)?(.+):[0-9]+", id):
        return proper[1]
    stem = re.sub(r"^functions[._-]?", "", id)
    readings = (id, stem, *(re.sub(rf"[_-]?[0-9]{{{digits}}}$", "", stem) for digits in (1, 2, 3)))
    return next((name for name in readings if name in known), "")


KIMI = Dialect(
    "Kimi-K2",
    signs=(OPEN,),
    markers=Markers(
        opens=(OPEN, "<|tool_call_section_begin|>"),
        closes=(CLOSE, "<|tool_call_section_end|>"),
        calls=(CALL,),
        end_calls=(END_CALL,),
        after_name=(ARGUMENTS,),
    ),
    opening=OPEN,
    head=f"{CALL}functions.NAME:INDEX{ARGUMENTS}",
    tail=END_CALL,
    closing=CLOSE,
    name_in=name_in,
    id_prefix="functions.NAME:",
)
