"""Reads windows of tokens from plain text and JSON Lines files."""

import codecs
import io
import json
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any, BinaryIO

import torch
from jinja2 import TemplateError

_JSON_LINES_SUFFIXES = (".jsonl", ".ndjson")
_MAX_RECORD_BYTES = 64 << 20
# A window of plain text starts at the next line, if that is at most this many bytes away.
_MAX_SKIPPED_BYTES = 4096


def count_windows(token_count: int, window_length: int) -> int:
    if token_count < window_length:
        raise ValueError(f"--tokens must be at least --window, {window_length}; got {token_count}")
    return token_count // window_length


def read_windows(
    tokenizer: Any, paths: Sequence[Path], window_count: int, window_length: int
) -> torch.Tensor:
    """Returns token ids `[at most window_count, window_length]`, in equal shares from each file.

    The windows of a file are disjoint and evenly spaced, and only they are read. Larger files make
    up for the share that a small file cannot fill. Raises ValueError for a file without a window.
    """
    if window_count < len(paths):
        raise ValueError(
            f"{len(paths)} text files need at least {len(paths) * window_length} tokens, "
            f"got {window_count * window_length}; raise --tokens or concatenate the files"
        )
    for path in paths:
        if path.exists() and not path.is_file():
            raise ValueError(f"{path} is not a regular file; pass a text or JSON Lines file")
    windows: list[list[int]] = []
    for index, path in enumerate(sorted(paths, key=lambda path: (path.stat().st_size, path.name))):
        share = (window_count - len(windows)) // (len(paths) - index)
        windows += _read_file_windows(tokenizer, path, share, window_length)
    if len(windows) < window_count:
        print(
            f"warning: {', '.join(map(str, paths))} gave {len(windows) * window_length} tokens, "
            f"fewer than the {window_count * window_length} of --tokens",
            file=sys.stderr,
        )
    return torch.tensor(windows)


def _read_file_windows(
    tokenizer: Any, path: Path, window_count: int, window_length: int
) -> list[list[int]]:
    is_json_lines = path.suffix.lower() in _JSON_LINES_SUFFIXES
    read_window = _read_record_window if is_json_lines else _read_plain_window
    size, windows = path.stat().st_size, []
    spare_windows: list[list[int]] = []  # From the rest of long records, in case there are few.
    with path.open("rb") as file:
        for index in range(window_count):
            offset = index * size // window_count
            if offset > file.tell():
                file.seek(offset - 1)
                file.readline(_MAX_RECORD_BYTES if is_json_lines else _MAX_SKIPPED_BYTES)
            try:
                token_ids = read_window(tokenizer, file, window_length)
            except UnicodeError as error:
                raise ValueError(f"{path} is not UTF-8 text ({error}); convert it") from None
            if len(token_ids) < window_length:
                break
            windows.append(token_ids[:window_length])
            prefix = [token for token in token_ids[:1] if token == tokenizer.bos_token_id]
            step = window_length - len(prefix)
            starts = range(window_length, len(token_ids) - step + 1, step)
            for start in starts[: window_count - len(spare_windows)]:
                spare_windows.append(prefix + token_ids[start : start + step])
    if not windows:
        raise ValueError(
            f"{path} has {len(token_ids)} tokens, expected at least one window of "
            f"{window_length}; pass a longer text or a smaller --window"
        )
    return (windows + spare_windows)[:window_count]


def _read_plain_window(tokenizer: Any, file: BinaryIO, window_length: int) -> list[int]:
    utf8_decoder = codecs.getincrementaldecoder("utf-8-sig")()
    decoder = io.IncrementalNewlineDecoder(utf8_decoder, translate=True)
    # An offset can fall inside a character, whose continuation bytes are dropped.
    data = file.read(window_length).lstrip(bytes(range(0x80, 0xC0)))
    text = ""
    token_ids: list[int] = []
    while data:
        if b"\0" in data:
            raise UnicodeError("it has NUL bytes, as UTF-16 and binary files do")
        text += decoder.decode(data)
        token_ids = tokenizer(text, verbose=False).input_ids
        # The last token may be a truncated word or an end-of-text marker, so it is not counted.
        if len(token_ids) > window_length:
            break
        data = file.read(max(window_length - len(token_ids), len(text) // 64) + 16)
    return token_ids


def _read_record_window(tokenizer: Any, file: BinaryIO, window_length: int) -> list[int]:
    """Concatenates records from the file's position, so a window starts where a record does."""
    token_ids: list[int] = []
    while len(token_ids) < window_length and (line := file.readline(_MAX_RECORD_BYTES)):
        try:
            token_ids += _tokenize_record(tokenizer, json.loads(line)) if line.strip() else []
        except (ValueError, TypeError, TemplateError) as error:
            offset = file.tell() - len(line)
            raise ValueError(f"{file.name}: the record at byte {offset}: {error}") from None
    return token_ids


def _tokenize_record(tokenizer: Any, record: Any) -> Any:
    match record:
        case {"messages": [*messages]} | [*messages] if messages:
            if not tokenizer.chat_template:
                raise ValueError('the model has no chat template; use records with a "text" key')
            if not all(isinstance(message, dict) and "role" in message for message in messages):
                raise ValueError('expected each message to be an object with "role" and "content"')
            return tokenizer.apply_chat_template(messages, return_dict=True)["input_ids"]
        case {"text": str(text)}:
            return tokenizer(text, verbose=False).input_ids
    raise ValueError('expected an object with a "messages" list or a "text" string')
