"""neurun's nnpackage: a folder or a zip with metadata/MANIFEST, a model and, optionally, settings."""

import json
import posixpath
import re
import zipfile
from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any

from neurun_py.cache.snapshots import Snapshot
from neurun_py.config import textfile
from neurun_py.errors import ModelError, NeurunError, UnsupportedError, printable
from neurun_py.executable import limits
from neurun_py.files.model_files import ModelFiles

MANIFEST = "metadata/MANIFEST"
MAJOR_VERSION = 1
MODEL_TYPES = ("tflite", "circle", "onnx", "tosa")
# Deflate shrinks by at most about 1,030 to 1; a header that claims more is wrong.
MOST_COMPRESSION = 1100
# Comments and trailing commas, which hand-edited manifests have. Each pattern passes over strings.
_STRING = r'("(?:[^"\\]|\\.?)*+"?)'
_LIBERTIES = (rf"{_STRING}|//[^\n]*|/\*.*?(?:\*/|\Z)", rf"{_STRING}|,(?=\s*+[]}}])")


class _Files(ABC):
    """A package's files, by their path from its root."""

    def __init__(self, origin: str, path: Path) -> None:
        self.origin, self.path = origin, path

    def read(self, name: str, most_bytes: int) -> bytes:
        relative = posixpath.normpath(name.replace("\\", "/"))
        if relative.split("/")[0] in ("", "..") or ":" in relative:
            raise ModelError(f"{self.origin}: {printable(name)} lies outside the package")
        try:
            if self._size(relative) > most_bytes:
                raise ModelError(f"{self.origin}: {printable(name)} is larger than the limit of {most_bytes} bytes")
            return self._contents(relative)
        except NeurunError:
            raise
        except (FileNotFoundError, NotADirectoryError, KeyError):
            kind = "it is no nnpackage: " if name == MANIFEST else ""
            raise ModelError(f"{self.origin}: {kind}it has no {printable(name)}") from None
        except Exception as error:  # each of zipfile's decompressors has errors of its own
            raise ModelError(f"{self.origin}: cannot read {printable(name)}: {printable(str(error))}") from None

    def text(self, name: str) -> str:
        data = self.read(name, limits.CONFIG_FILE_BYTES)
        return textfile.decode(data, f"{self.origin}/{printable(name)}", ModelError)

    @abstractmethod
    def _size(self, name: str) -> int: ...

    @abstractmethod
    def _contents(self, name: str) -> bytes: ...


class _Folder(_Files):
    def __init__(self, origin: str, root: Path) -> None:
        super().__init__(origin, root)
        self.root = root.resolve()

    def _size(self, name: str) -> int:
        path = (self.root / name).resolve()
        if not path.is_relative_to(self.root):
            raise ModelError(f"{self.origin}: {printable(name)} is a link that leaves the package")
        size = path.stat().st_size
        if not path.is_file():
            raise ModelError(f"{self.origin}: {printable(name)} is not a regular file")
        return size

    def _contents(self, name: str) -> bytes:
        return (self.root / name).read_bytes()


class _Zip(_Files):
    """Members are read into memory; nothing is unpacked to disk. The package may lie in one folder of the zip."""

    def __init__(self, origin: str, archive: zipfile.ZipFile) -> None:
        super().__init__(origin, Path(str(archive.filename)))
        self._archive = archive
        members = {posixpath.normpath(info.filename.replace("\\", "/")): info for info in archive.infolist()}
        roots = [name.removesuffix(MANIFEST) for name in members if f"/{name}".endswith(f"/{MANIFEST}")]
        if len(roots) > 1 and "" not in roots:
            raise ModelError(f"{origin}: it holds {len(roots)} packages; unpack it and load one")
        root = min(roots, default="")
        self._members = {name.removeprefix(root): info for name, info in members.items() if name.startswith(root)}

    def _size(self, name: str) -> int:
        info = self._members[name]
        if info.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise ValueError("it is neither stored nor deflated")
        if info.file_size > MOST_COMPRESSION * (info.compress_size + 1):
            raise ValueError("its stated size is impossible")
        return info.file_size

    def _contents(self, name: str) -> bytes:
        with self._archive.open(self._members[name]) as stream:
            return stream.read(self._members[name].file_size + 1)


def read(name: str, may_cache: bool) -> ModelFiles:
    path = Path(name)
    origin = printable(str(path))
    if path.is_dir():
        return _model(_Folder(origin, path), may_cache)
    try:
        archive = zipfile.ZipFile(path)
    except (zipfile.BadZipFile, OSError, ValueError, NotImplementedError) as error:
        raise ModelError(f"{origin}: it is a damaged zip: {printable(str(error))}") from None
    with archive:
        if any(name.endswith(("/archive_format", "/data.pkl")) for name in archive.namelist()):
            raise ModelError(
                f"{origin}: it is a file of PyTorch's, whose pickles may run code; if you trust it, open it with "
                "torch.export.load, and give the ExportedProgram to neurun_py.load"
            )
        return _model(_Zip(origin, archive), may_cache)


def _model(files: _Files, may_cache: bool) -> ModelFiles:
    where = f"{files.origin}/{MANIFEST}"
    manifest = _manifest(files.text(MANIFEST), where)
    models, types, configs = (_names(manifest, key, where) for key in ("models", "model-types", "configs"))
    if not models:
        raise ModelError(f'{where}: "models" names no model')
    if len(models) > 1:
        raise UnsupportedError(f"{where}: it joins {len(models)} models; load each of their files by itself")
    if len(types) > 1:
        raise ModelError(f'{where}: "model-types" has {len(types)} entries for one model')
    if types and types[0].lower() not in MODEL_TYPES:
        raise UnsupportedError(f"{where}: model type {printable(types[0])} is none of {', '.join(MODEL_TYPES)}")
    settings: dict[str, str] = {}
    for name in configs:
        config = posixpath.join("metadata", name.replace("\\", "/").removeprefix("metadata/"))
        settings |= textfile.key_values(files.text(config), f"{files.origin}/{printable(config)}", ModelError)
    data = files.read(models[0], limits.MODEL_FILE_BYTES)
    folder = (files.root / models[0].replace("\\", "/")).resolve().parent if isinstance(files, _Folder) else None
    model = ModelFiles(
        Snapshot(data), f"{files.origin}/{printable(models[0])}", str(folder) if folder else None, may_cache=may_cache
    )
    model.settings, model.package = settings, str(files.path)
    return model


def _manifest(text: str, where: str) -> dict[str, Any]:
    def without_duplicates(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        members: dict[str, Any] = {}
        for key, value in pairs:
            if key in members:
                raise ModelError(f'{where}: duplicate key "{printable(key)}"')
            members[key] = value
        return members

    for liberty in _LIBERTIES:
        text = re.sub(liberty, r"\1", text, flags=re.DOTALL)
    try:
        manifest = json.loads(text, object_pairs_hook=without_duplicates)
    except RecursionError:
        raise ModelError(f"{where}: it is nested too deeply") from None
    except ValueError as error:
        raise ModelError(f"{where}: it is not valid JSON: {error}") from None
    if not isinstance(manifest, dict):
        raise ModelError(f"{where}: it is not a JSON object")
    major = manifest.get("major-version", MAJOR_VERSION)
    if str(major).strip() not in (f"{MAJOR_VERSION}", f"{MAJOR_VERSION}.0"):
        raise UnsupportedError(f"{where}: major-version is {printable(str(major))[:40]}, not {MAJOR_VERSION}")
    return manifest


def _names(manifest: dict[str, Any], key: str, where: str) -> list[str]:
    value = manifest.get(key) or []
    names = [value] if isinstance(value, str) else value
    if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
        raise ModelError(f'{where}: "{key}" is not a list of names')
    return [name.strip() for name in names if name.strip()]
