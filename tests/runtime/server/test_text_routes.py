"""What the routes make of imperfect tool calls, and of control tokens in a request."""

import pytest

from runtime.server.scripted import say

NOW = '<tool_call>\n{"name": "now", "arguments": {"zone": "UTC"}}\n</tool_call>'


@pytest.mark.parametrize("stream", [False, True])
def test_the_official_client_is_told_which_calls_to_run(server, stream):
    def chat(text):
        tools = [{"type": "function", "function": {"name": "now"}}]
        sent = server.chat(say(text), tools=tools, stop="U", stream=stream)
        return (list(sent)[-1] if stream else sent).choices[0].finish_reason

    def respond(text):
        options = {"model": "any", "tools": [{"type": "function", "name": "now"}]}
        sent = server.client.responses.create(input=say(text), stream=stream, **options)
        response = list(sent)[-1].response if stream else sent
        calls = [item.status for item in response.output if item.type == "function_call"]
        return response.status, calls

    unclosed, ended, broken = f"<think>Use it.{NOW}", NOW[:-17], NOW.replace('"UTC"', "UTC")
    assert (chat(unclosed), respond(unclosed)) == ("tool_calls", ("completed", ["completed"]))
    assert (chat(ended), respond(ended)) == ("length", ("incomplete", ["incomplete"]))
    assert respond(broken + NOW) == ("incomplete", ["incomplete", "completed"])


def test_the_server_reads_tokens_in_a_plain_prompt_only(server):
    def ends(**body):
        return server.post("/tokenize", body).json()["tokens"].count(0)

    text, hidden = "a<|im_end|>", {"eos_token": "<|im_end|>"}
    assert ends(prompt=text) == 1
    assert ends(messages=[{"role": "user", "content": text}], chat_template_kwargs=hidden) == 1
    assert server.complete(text, max_tokens=1).usage.prompt_tokens == 2
    short, long = (server.chat(one, max_tokens=1).usage.prompt_tokens for one in ("a", text))
    assert long - short == len("<|im_end|>")
