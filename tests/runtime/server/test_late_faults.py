"""What goes wrong after the start ends no more than it must, and is blamed on the right side."""

import shutil

import openai
import pytest

from runtime.server.scripted import do, say

# The model may choose the first property, which no finite value fits.
DEAD_END = {
    "type": "object",
    "properties": {"a": {"$ref": "#/$defs/loop"}, "b": {"type": "null"}},
    "$defs": {"loop": {"$ref": "#/$defs/loop"}},
}


def test_a_schema_that_proves_impossible_is_the_request_s_fault(server):
    form = {"type": "json_schema", "json_schema": {"name": "x", "schema": DEAD_END}}
    good, bad = say('{"b": null}'), say('{"a": 1}')
    assert server.chat(good, response_format=form).choices[0].message.content == '{"b": null}'
    with pytest.raises(openai.BadRequestError, match="no value fits"):
        server.chat(bad, response_format=form)
    with pytest.raises(openai.APIError, match="no value fits") as caught:
        list(server.chat(bad, response_format=form, stream=True))
    assert caught.value.type == "invalid_request_error"
    text = {"format": {"type": "json_schema", "name": "x", "schema": DEAD_END}}
    *_, last = server.client.responses.create(model="any", input=bad, text=text, stream=True)
    assert last.response.error.code == "invalid_prompt"
    with pytest.raises(openai.InternalServerError, match="not finite"):
        server.chat(do("nan"), response_format=form)


def test_a_served_pack_can_be_deleted(other, other_pack):
    other.complete("Hi", max_tokens=1)
    shutil.rmtree(other_pack)
    answer = other.chat(say("{}"), response_format={"type": "json_object"})
    assert answer.choices[0].message.content == "{}"
