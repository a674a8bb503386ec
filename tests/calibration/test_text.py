"""Reading windows of tokens from text files."""

import json
import re

import pytest
from tiny_models import make_tokenizer

from narrowcast.calibration._text import read_windows

TOKENIZER = make_tokenizer()


def read_texts(paths, window_count, window_length=32):
    return TOKENIZER.batch_decode(read_windows(TOKENIZER, paths, window_count, window_length))


def write_file(path, text):
    path.write_bytes(text if isinstance(text, bytes) else text.encode())
    return path


def test_windows_are_evenly_spaced_and_start_with_the_start_token(tmp_path):
    path = write_file(tmp_path / "a.txt", "".join(f"line {i:04}\n" for i in range(1000)))
    assert [text[:12] for text in read_texts([path], 4)] == [
        f"<s>line {i:04}" for i in (0, 250, 500, 750)
    ]


def test_a_large_file_makes_up_for_a_small_one(tmp_path):
    paths = [write_file(tmp_path / "a.txt", "a\n" * 9000), write_file(tmp_path / "b.txt", "b" * 40)]
    assert sorted(text[3] for text in read_texts(paths, 6)) == list("aaaaab")


def test_a_window_can_start_inside_a_character(tmp_path):
    path = write_file(tmp_path / "a.txt", "語" * 20000)
    assert [text[:8] for text in read_texts([path], 7)] == ["<s>語語語語語"] * 7


def test_chat_records_use_the_template_and_are_concatenated(tmp_path):
    records = [{"messages": [{"role": "user", "content": "hello"}]}, {"text": "plain text " * 3}]
    path = write_file(tmp_path / "a.jsonl", "\n\n".join(map(json.dumps, records)))
    assert read_texts([path], 1) == ["<s>[user]hello<s>plain text plain te"]


def test_a_long_record_fills_several_windows_and_a_shortfall_is_reported(tmp_path, capsys):
    path = write_file(tmp_path / "a.jsonl", json.dumps({"text": "a" * 31 + "b" * 31 + "c" * 40}))
    assert read_texts([path], 2) == ["<s>" + letter * 31 for letter in "ab"]
    assert not capsys.readouterr().err
    assert read_texts([path], 5) == ["<s>" + letter * 31 for letter in "abc"]
    assert "gave 96 tokens, fewer than the 160" in capsys.readouterr().err


def test_crlf_is_read_as_a_newline(tmp_path):
    path = write_file(tmp_path / "a.txt", "ab\r\n" * 100)
    assert read_texts([path], 1) == ["<s>" + "ab\n" * 10 + "a"]


def test_an_error_of_the_chat_template_names_the_record(tmp_path):
    tokenizer = make_tokenizer()
    tokenizer.chat_template = "{{ raise_exception('roles must alternate') }}"
    path = write_file(tmp_path / "a.jsonl", '[{"role": "user", "content": "a"}]')
    with pytest.raises(ValueError, match="a.jsonl: the record at byte 0: roles must alternate"):
        read_windows(tokenizer, [path], 1, 32)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", "", "has 0 tokens, expected at least one window of 32"),
        ("a.txt", "short", "has 6 tokens"),
        ("a.txt", "é".encode("latin-1") * 100, "is not UTF-8"),
        ("a.jsonl", '{"text": "a"}\n{"text"\n', "the record at byte 14"),
        ("a.txt", "a".encode("utf-16-le") * 100, "has NUL bytes"),
        ("a.jsonl", '{"prompt": "a"}', 'a "messages" list or a "text" string'),
        ("a.jsonl", '{"messages": ["a"]}', 'an object with "role"'),
    ],
)
def test_an_unusable_file_is_named_with_the_cause(tmp_path, name, content, message):
    with pytest.raises(ValueError, match=f"{name}.*{re.escape(message)}"):
        read_texts([write_file(tmp_path / name, content)], 1)
