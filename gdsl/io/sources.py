"""Files, plain or compressed, in a folder or an archive. Nothing is ever unpacked to disk."""

from __future__ import annotations

import bz2
import contextlib
import functools
import gzip
import io
import lzma
import os
import re
import subprocess
import sys
import tarfile
import unicodedata
import warnings
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import chardet

from gdsl.errors import DataError, import_extra
from gdsl.graph.validation import MOST_IDS

# By default, what is read from a file may take this much, or this many times the file's size.
_LEAST_LIMIT = 256 * 2**20
_MOST_EXPANSION = 100
_BYTES_PER_VERTEX = 16
_MOST_FILES = 10_000
_DEPTH = 4
_IN_WORKBOOKS = ("[content_types].xml", "meta-inf/manifest.xml")
_COMPRESSIONS: dict[bytes, Any] = {
    rb"\x1f\x8b": gzip.open,
    rb"BZh[1-9](1AY&SY|\x17rE8P)": bz2.open,
    rb"\xfd7zXZ\x00": lzma.open,
}
# Among more code pages than one, a short Western file is often taken for another language.
_UNICODE = ("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-32")
_GUESSED = ("utf-16-le", "utf-16-be", "cp1252", "latin-1")
_DAMAGE = (
    OSError, EOFError, zlib.error, lzma.LZMAError, zipfile.BadZipFile, tarfile.TarError,
    RuntimeError, ValueError, OverflowError,
)  # fmt: skip
# Who is told of a guess. While a data set is read, it becomes one of its notes.
warn: ContextVar[Callable[[str], None]] = ContextVar("warn", default=warnings.warn)


class Limit:
    """How far one file on disk may expand, over everything that is read from it."""

    def __init__(self, size: int, most: int | None) -> None:
        self.most = max(_LEAST_LIMIT, _MOST_EXPANSION * size) if most is None else most
        self.spent = 0

    def check(self, size: int, problem: str) -> None:
        """Refuse a size that a file only claims, before anything is allocated."""
        if size > self.most:
            raise DataError(
                f"{problem} past the limit of {self.most:,} bytes. "
                "If the file is sound, raise the limit with --max-bytes."
            )

    def check_vertices(self, count: int, problem: str) -> None:
        if count > MOST_IDS:
            raise DataError(f"{problem} but a graph has at most {MOST_IDS:,} vertices.")
        self.check(_BYTES_PER_VERTEX * count, problem)

    def spend(self, size: int, label: str) -> None:
        self.spent += size
        self.check(self.spent, f"{label} expands")


@dataclass(frozen=True)
class Source:
    label: str  # what messages call it
    limit: Limit
    _stored: Callable[[], bytes]
    depth: int = 0  # how many archives it is in
    is_sheet: bool = False  # of a workbook, as UTF-8 with commas

    @property
    def name(self) -> str:
        """The file's own name, without the suffix of its compression."""
        last = re.split(r"[/\\]", self.label)[-1]
        return re.sub(r"(?i)\.(gz|bz2|xz)$", "", last)

    @property
    def stem(self) -> str:
        return self.name.removeprefix("out.").partition(".")[0]

    @functools.cached_property
    def content(self) -> bytes:
        with _reported(self.label):
            stored = self._stored()
            for magic, opener in _COMPRESSIONS.items():
                if re.match(magic, stored):
                    return self._expanded(opener(io.BytesIO(stored)))
        return stored

    def as_utf8(self, encoding: str | None = None) -> tuple[bytes, str]:
        """The text in composed form and with plain line ends, and the encoding that it had."""
        content = self.content
        found = encoding or chardet.detect(
            content, max_bytes=len(content) + 1, include_encodings=_UNICODE + _GUESSED,
            compat_names=False, no_match_encoding=None,
        )["encoding"]  # fmt: skip
        if found is None:
            raise DataError(
                f"{self.label} is not text, nor in another format that gdsl reads. If it is text "
                "with control characters, name its --encoding."
            )
        try:
            if encoding or found != "ascii":
                text = content.decode(found).removeprefix("\ufeff")
                content = unicodedata.normalize("NFC", text).encode()
        except UnicodeError as error:
            raise DataError(f"{self.label} is not {found} ({error}). Pass --encoding.") from None
        if not encoding and found not in _UNICODE:
            advice = "If its letters come out wrong, name the right one with --encoding."
            warn.get()(f"{self.label}: guessed the encoding {found}. {advice}")
        if (at := content.find(b"\0")) >= 0:
            raise DataError(f"{self.label}, line {line_at(content, at)} holds a NUL byte.")
        if re.search(rb"\r[^\r\n]", content[: 2**16]):
            content = content.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
        return content, found

    def _expanded(self, stream: Any) -> bytes:
        whole = io.BytesIO()
        while piece := stream.read(2**22):
            self.limit.spend(len(piece), self.label)
            whole.write(piece)
        return whole.getvalue()


@dataclass(frozen=True)
class Folder:
    label: str
    files: dict[str, Source]  # by lower-case path, without the suffix of any compression

    def matching(self, pattern: str) -> list[Source]:
        """The files whose path ends in `pattern`, from the start of a name."""
        found = re.compile(rf"(^|/)({pattern})$")
        return [source for path, source in sorted(self.files.items()) if found.search(path)]

    def find(self, pattern: str) -> Source | None:
        found = self.matching(pattern)
        if len(found) > 1:
            raise DataError(
                f"{self.label} holds both {found[0].label} and {found[1].label}. "
                "Name the file or the folder that you mean."
            )
        return found[0] if found else None

    def need(self, pattern: str, what: str) -> Source:
        if (source := self.find(pattern)) is None:
            raise DataError(f"{self.label} holds a part of a data set, but lacks {what}.")
        return source


def line_at(content: bytes, offset: int) -> int:
    return content.count(b"\n", 0, offset) + 1


def archive_above(path: Path) -> Path | None:
    """`bundle.zip/ratings.csv` names a file in an archive, and `book.xlsx/Orders` a sheet."""
    return next((parent for parent in path.parents if os.path.isfile(parent)), None)


def open_file(path: str | os.PathLike[str], max_bytes: int | None = None) -> Source:
    file = Path(os.path.expanduser(path))
    if (outer := archive_above(file)) and (archive := open_archive(open_file(outer, max_bytes))):
        key = _key(file.relative_to(outer).as_posix())
        if (member := archive.find(rf"{re.escape(key)}(\.csv)?")) is None:
            held = ", ".join(source.name for source in archive.files.values())
            raise DataError(f"There is no {file}. It holds {held[:200]}.")
        return member
    if not file.exists() or file.is_dir():
        raise DataError(f"{file} is a folder." if file.is_dir() else f"There is no file {file}.")
    return Source(str(file), Limit(file.stat().st_size, max_bytes), file.read_bytes)


def open_single(path: str | os.PathLike[str], max_bytes: int | None = None) -> Source:
    """A file, or the only file in an archive."""
    source = open_file(path, max_bytes)
    if source.name.lower().endswith(".npz") or (archive := open_archive(source)) is None:
        return source
    if len(archive.files) != 1:
        raise DataError(
            f"{source.label} holds {len(archive.files)} files, where one is needed."
            + "".join(f" Name it, as in {file.label}" for file in list(archive.files.values())[:1])
        )
    return next(iter(archive.files.values()))


def open_folder(root: Path, max_bytes: int | None = None) -> Folder:
    files: dict[str, Source] = {}
    for parent, folders, names in os.walk(root):
        inner = Path(parent).relative_to(root)
        folders[:] = [name for name in folders if len(inner.parts) < _DEPTH and _is_shown(name)]
        for name in sorted(names, reverse=True):  # a plain file wins over its compressed copy
            if _is_shown(name) and (file := Path(parent, name)).is_file():
                files[_key((inner / name).as_posix())] = open_file(file, max_bytes)
        if len(files) > _MOST_FILES:
            raise DataError(f"{root} holds over {_MOST_FILES:,} files. Name the data set's own.")
    return Folder(str(root), files)


def is_mat(source: Source) -> bool:
    is_level_4 = source.name.lower().endswith(".mat") and b"\0" in source.content[:4]
    return is_level_4 or bool(re.match(rb"MATLAB \d\.\d MAT-file", source.content))


def open_archive(source: Source) -> Folder | None:
    """The members of a zip or tar file, a workbook's sheets or MATLAB's variables. Else None."""
    if is_mat(source):
        if source.content.startswith(b"MATLAB 7.3"):
            raise DataError(f"{source.label} is in MATLAB's HDF5 format. Save it with -v7.")
        return _members(source, _converted(source, "MATLAB"))
    if not source.content.startswith(b"\xd0\xcf\x11\xe0"):  # as Excel's old files do
        folder = _members(source, source.content)
        if folder is None or not folder.files.keys() & _IN_WORKBOOKS:
            return folder
    import_extra("python_calamine", "tables", "Reading a workbook")
    return _members(source, _converted(source, "a workbook"), are_sheets=True)


def _converted(source: Source, kind: str) -> bytes:
    script = Path(__file__).with_name("binary_readers.py")
    command = [sys.executable, "-P", str(script), kind, str(source.limit.most)]
    settings = os.environ | {"OPENBLAS_NUM_THREADS": "1", "RUST_BACKTRACE": "0"}
    done = subprocess.run(command, input=source.content, capture_output=True, env=settings)
    if done.returncode:
        said = done.stderr.decode(errors="replace").strip()
        reason = said.rpartition("\n")[2][:200] if done.returncode == 1 else "it is damaged"
        if re.search("MemoryError|memory allocation", said):
            source.limit.check(source.limit.most + 1, f"{source.label} expands")
        raise DataError(f"Cannot read {source.label} as {kind}: {reason}.")
    return done.stdout


def _members(source: Source, content: bytes, are_sheets: bool = False) -> Folder | None:
    members: list[tuple[str, int, Callable[[], bytes]]]
    with _reported(source.label):
        if content.startswith((b"PK\x03\x04", b"PK\x05\x06")):
            zipped = zipfile.ZipFile(io.BytesIO(content))
            members = [
                (info.filename, info.file_size, functools.partial(_unzipped, zipped, info))
                for info in zipped.infolist()
                if not info.filename.endswith("/")
            ]
        elif content[257:263] in (b"ustar\0", b"ustar "):
            tar: Any = tarfile.TarFile(fileobj=io.BytesIO(content))
            members = [(m.name, m.size, tar.extractfile(m).read) for m in tar if m.isfile()]
            # The module takes a damaged header for the end of the archive.
            if len(end := content[tar.offset : tar.offset + 512]) < 512 or any(end):
                raise tarfile.ReadError("it breaks off before its end")
            source.limit.spent = 0  # its members are these same bytes
        else:
            return None
    if source.depth > 1:
        raise DataError(f"{source.label} is an archive inside two others. Unpack it first.")
    source.limit.spend(sum(size for _, size, _ in members), source.label)
    files: dict[str, Source] = {}
    for name, _, read in members:
        parts = [part for part in re.split(r"[/\\]", name) if part not in ("", ".")]
        if all(map(_is_shown, parts)):
            if (key := _key("/".join(parts))) in files:
                raise DataError(f"{source.label} holds {name} twice.")
            label = "/".join([source.label, *parts]).removesuffix(".csv" * are_sheets)
            files[key] = Source(label, source.limit, read, source.depth + 1, are_sheets)
    return Folder(source.label, files)


def _unzipped(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> bytes:
    # Asking for the stated size keeps a member that understates it from expanding any further.
    with archive.open(member) as stream:
        return stream.read(member.file_size + 1)


def _is_shown(name: str) -> bool:
    return not name.startswith(".") and not name.endswith("~") and name != "__MACOSX"


def _key(path: str) -> str:
    return re.sub(r"\.(gz|bz2|xz)$", "", path.lower())


@contextlib.contextmanager
def _reported(label: str) -> Iterator[None]:
    try:
        yield
    except DataError:
        raise
    except _DAMAGE as error:
        reason = getattr(error, "strerror", None) or f"it is damaged or locked ({error})"
        raise DataError(f"Cannot read {label}: {reason}.") from None
