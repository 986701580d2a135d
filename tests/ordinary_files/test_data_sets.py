"""A data set in JSON is read for its texts."""

import json

import pytest

from ktconvert.calibration.text import read_calibration_text
from ktformats.errors import KtError

TEXTS = ['def f():\n    return "你好"', "Line\u2028separator"]
RECORDS = {
    "text": [{"id": "7", "text": text, "meta": {"url": "x"}} for text in TEXTS],
    "strings": TEXTS,
    "alpaca": [{"instruction": TEXTS[0], "input": "", "output": TEXTS[1]}],
    "messages": [{"messages": [{"role": "user", "content": text} for text in TEXTS]}],
    "sharegpt": [{"conversations": [{"from": "human", "value": text} for text in TEXTS]}],
}


@pytest.mark.parametrize("shape", RECORDS)
@pytest.mark.parametrize("escaped", [True, False])
def test_the_texts_of_the_usual_shapes(tmp_path, shape, escaped):
    lines = "".join(json.dumps(one, ensure_ascii=escaped) + "\n\n" for one in RECORDS[shape])
    files = {"a.JSONL": lines, "a.json": json.dumps(RECORDS[shape], indent=1)}
    for name, content in (files if shape == "strings" else files | {"a.txt": lines}).items():
        (tmp_path / name).write_text(content)
        assert read_calibration_text(tmp_path / name) == "\n\n".join(TEXTS), name


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ('{"text": "a"}\n{"body": "b"}\n', "line 2 has no text under a known key"),
        ('{"text": "a"}\n\n{"text": "b\n', "not valid JSON or JSON Lines .*line 3"),
        ('[\n {"text": "a"},\n {"text": ', "not valid JSON or JSON Lines .*line 3"),
        ('{"question": "q", "solution": "a long one"}', "under the unknown key 'solution'"),
        ('[{"input_ids": [1, 2]}]', "record 1 has no text"),
    ],
)
def test_a_data_set_that_cannot_be_read(tmp_path, content, cause):
    (path := tmp_path / "data").write_text(content)
    with pytest.raises(KtError, match=cause):
        read_calibration_text(path)


@pytest.mark.parametrize("text", ['[1] See {"a": 1}.\n', '"Well," she said.\n', "{{Infobox}}\n"])
def test_plain_text_stays_as_it_is(tmp_path, text):
    (path := tmp_path / "a.txt").write_text(text)
    assert read_calibration_text(path) == text


def test_short_chinese_in_utf_16_is_refused(tmp_path):
    (path := tmp_path / "a.txt").write_bytes("你好世界".encode("utf-16-le"))
    with pytest.raises(KtError, match="UTF-16"):
        read_calibration_text(path)
