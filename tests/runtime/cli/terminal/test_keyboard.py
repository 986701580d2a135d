"""`ktruntime chat` on a terminal."""

import os
import re
import select
import subprocess

from runtime.server.harness import SCRIPTED, TEMPLATE
from runtime.server.scripted import say


def test_a_paste_is_one_message_as_it_was_copied(pack, tmp_path):
    snippet = f'  """{say("Got it.")}""" \\\n\n/clear\n\tlast'
    check = f"{{{{ raise_exception('changed') if messages[0].content != {snippet!r} }}}}"
    is_pasted = "{% if '@@' in messages[0].content %}"
    (file := tmp_path / "template").write_text(is_pasted + check + "{% endif %}" + TEMPLATE)
    keyboard, terminal = os.openpty()
    command = [*SCRIPTED, "chat", pack, "--chat-template", file]
    streams = {"stdin": terminal, "stdout": subprocess.PIPE, "stderr": terminal}

    def enter(keys, awaited=r"(?s)(tokens|Error).*>>> "):
        os.write(keyboard, keys.replace("\n", "\r").encode())
        screen = ""
        while not re.search(awaited, screen):
            assert select.select([keyboard], [], [], 60)[0], screen
            screen += os.read(keyboard, 4096).decode()
        assert "Error" not in screen

    with subprocess.Popen(command, env=os.environ | {"TERM": "xterm"}, **streams) as process:
        try:
            enter("", ">>> ")
            for keys in (f"\x1b[200~{snippet}\x1b[201~\n", f"{snippet}\n"):  # bracketed, and not
                enter(keys)
                enter("/clear\n", ">>> ")
            os.write(keyboard, b"\x04")
            assert process.communicate(timeout=60)[0] == b"Got it.\n" * 2
        finally:
            process.kill()
            os.close(keyboard)
            os.close(terminal)
