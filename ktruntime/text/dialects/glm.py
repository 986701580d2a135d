"""GLM: pairs of key and value tags. GLM-4.5 and 4.6 put each on a line of its own."""

from ktruntime.text.dialects.dialect import Dialect, Markers, Tags

GLM45, GLM47 = (
    Dialect(
        name,
        signs=(f"</arg_key>{gap}<arg_value>",),
        markers=Markers(
            calls=("<tool_call>",),
            end_calls=("</tool_call>",),
            keys=("<arg_key>",),
            end_keys=("</arg_key>", "<arg_value>"),
            values=("<arg_value>", "</arg_key>"),
            end_values=("</arg_value",),
            unmarked=("NAME",),
        ),
        head=f"<tool_call>NAME{gap}",
        tags=Tags(f"<arg_key>KEY</arg_key>{gap}<arg_value>", f"</arg_value>{gap}"),
        tail="</tool_call>",
        separator=gap,
    )
    for name, gap in (("GLM-4.5", "\n"), ("GLM-4.7", ""))
)
