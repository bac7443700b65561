"""From a text file's bytes to UTF-8."""

from __future__ import annotations

import codecs
import re
import unicodedata

from gdsl.errors import DataError
from gdsl.io.sources import Source

_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_HEAD = 4096


def as_utf8(source: Source, encoding: str | None = None) -> tuple[bytes, str]:
    """The text in composed form, without a byte-order mark, and the encoding that it had."""
    content = source.content
    encoding = encoding or _wide_encoding(content[:_HEAD])
    if encoding is None and len(re.findall(rb"[\0-\x08]", content[:_HEAD])) > 2:
        raise DataError(f"{source.label} is not text, nor in another format that gdsl reads.")
    if encoding is None:
        content = content.removeprefix(codecs.BOM_UTF8)
    if encoding is not None or not content.isascii():
        text, encoding = _decoded(source.label, content, encoding)
        content = unicodedata.normalize("NFC", text.removeprefix("\ufeff")).encode()
    if (at := content.find(b"\0")) >= 0:
        raise DataError(f"{source.label}, line {line_at(content, at)} holds a NUL byte.")
    if re.search(rb"\r[^\r\n]", content[: 16 * _HEAD]):
        content = content.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
    return content, encoding or "utf-8"


def line_at(content: bytes, offset: int) -> int:
    return content.count(b"\n", 0, offset) + 1


def _wide_encoding(head: bytes) -> str | None:
    for mark, encoding in _MARKS.items():
        if head.startswith(mark):
            return encoding
    even, odd = head[::2].count(0), head[1::2].count(0)
    if max(even, odd) > len(head) // 4 + 10 * min(even, odd):
        return "utf-16-be" if even > odd else "utf-16-le"
    return None


def _decoded(label: str, content: bytes, encoding: str | None) -> tuple[str, str]:
    try:
        return content.decode(encoding or "utf-8"), encoding or "utf-8"
    except UnicodeDecodeError as error:
        line = line_at(content, error.start)
    # Western text has lone accented letters. Other scripts, and UTF-8 with a flaw, have runs.
    if encoding is None and not re.search(rb"[\x80-\xff]{3}|[\xc2-\xc5][\x80-\xbf]", content):
        try:
            return content.decode("cp1252"), "cp1252"
        except UnicodeDecodeError:
            pass
    raise DataError(
        f"{label}, line {line} is not {encoding or 'UTF-8'} text. "
        "Name its encoding with --encoding, such as latin-1, cp1251 or shift_jis."
    )
