"""What a file says about itself: metadata that is text, and the label files that are zipped onto its end."""

import io
import logging

from neurun_py.config import textfile
from neurun_py.errors import ModelError, printable
from neurun_py.frontends.tflite.file import File

LONGEST_TEXT = 1 << 16
LONGEST_LABEL_FILE = 16 << 20
_ZIP_END = b"PK\x05\x06"
_ZIP_END_REACH = (1 << 16) + 22

_logger = logging.getLogger(__name__)


class _InPlace(io.RawIOBase):
    """`BytesIO` would copy a mapped file whole."""

    def __init__(self, data: bytes) -> None:
        self._data, self._position = data, 0

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = max(0, (0, self._position, len(self._data))[whence] + offset)
        return self._position

    def read(self, size: int = -1) -> bytes:
        part = self._data[self._position : self._position + size if size >= 0 else None]
        self._position += len(part)
        return part


def texts(file: File) -> dict[str, str]:
    """The entries that hold text, such as `min_runtime_version`."""
    found = {}
    for name, stored in file.metadata.items():
        if 0 < stored.size <= LONGEST_TEXT:
            text = stored.tobytes().rstrip(b"\0").decode(errors="replace")
            if text and "\ufffd" not in text and " ".join(text.split()).isprintable():
                found[name] = text
    return found


def labels(file: File) -> tuple[str, ...]:
    """The lines of the packed label file. Of several, the first is the model's own and the rest translate it."""
    if _ZIP_END not in file.data[-_ZIP_END_REACH:]:
        return ()
    import zipfile

    try:
        with zipfile.ZipFile(_InPlace(file.data)) as archive:
            names = [name for name in archive.namelist() if name.lower().endswith(".txt")]
            names = [name for name in names if "label" in name.lower()] or [n for n in names if "vocab" not in n]
            if not names:
                return ()
            with archive.open(names[0]) as packed:
                content = packed.read(LONGEST_LABEL_FILE + 1)
        if len(content) > LONGEST_LABEL_FILE:
            raise ValueError(f"they are larger than {LONGEST_LABEL_FILE} bytes")
        text = textfile.decode(content, printable(names[0]), ModelError)
        return tuple(line.strip() for line in text.rstrip().split("\n"))
    except Exception as error:  # zipfile passes on whatever each decompressor raises
        _logger.warning("%s: its packed labels cannot be read: %s", file.origin, error)
        return ()
