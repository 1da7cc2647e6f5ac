"""A model file, with the files that hold its external data."""

import os
from collections.abc import Mapping

from neurun_py.cache.snapshots import Snapshot, snapshot
from neurun_py.config import Config, model_digest
from neurun_py.errors import ModelError, warn
from neurun_py.executable import limits

_FLATBUFFERS = {b"TFL3": "tflite", b"CIR0": "tflite", b"TOSA": "tosa"}
# ONNX has no magic. A ModelProto opens with the tag of one of its fields, nearly always that of `ir_version`.
_ONNX_FIRST_BYTES = b"\x08\x12\x1a\x3a\x42"


class ModelFiles:
    def __init__(
        self,
        main: Snapshot,
        origin: str,
        folder: str | None = None,
        resolved: str | None = None,
        may_cache: bool = False,
    ) -> None:
        """`origin` names the model in errors, and `folder` is where its external data may lie.

        Where the file is a link, as in Hugging Face's cache, its data may also lie in its target's folder, `resolved`.
        """
        check_size(main.nbytes, origin)
        self.main, self.origin, self.may_cache = main, origin, may_cache
        self.folder, self.resolved = folder, resolved
        self.settings: Mapping[str, str] = {}  # from an nnpackage's config file
        self.package: str | None = None  # the nnpackage that it came in
        self.data_files: dict[str, Snapshot] = {}  # those that have been asked for, by their location

    def configured(self, config: Config) -> Config:
        """The config as it applies to this model."""
        if config.tuned_for:
            own = model_digest(self.package) if self.package else f"sha256:{self.main.digest[:32]}"
            if config.tuned_for != own:
                warn(f"{config.origin} was tuned for another model than {self.origin}; run `neurun tune` again")
        return config._over_packaged(self.settings, self.origin)

    def data_file(self, location: str) -> Snapshot:
        """Raises an OSError or a ValueError that says what is wrong with it."""
        if location not in self.data_files:
            if not self.folder:
                raise ValueError(f'its data is in the file "{location}", so the model must be loaded from its path')
            path = os.path.realpath(os.path.join(self.folder, location))
            allowed = [os.path.join(os.path.realpath(folder), "") for folder in (self.folder, self.resolved) if folder]
            if not os.path.join(path, "").startswith(tuple(allowed)):
                raise ValueError(f'its data file "{location}" lies outside the model\'s folder')
            if not os.path.isfile(path):
                raise ValueError(f'its data file "{location}" is missing')
            with open(path, "rb", buffering=0) as file:
                self.data_files[location] = snapshot(file, path, self.may_cache)
        return self.data_files[location]


def format_of(head: bytes) -> str | None:
    """The package of `frontends` that reads a file which begins so. The content tells the format, not the name."""
    return _FLATBUFFERS.get(head[4:8]) or ("onnx" if head and head[0] in _ONNX_FIRST_BYTES else None)


def check_size(nbytes: int, origin: str) -> None:
    if nbytes > limits.MODEL_FILE_BYTES:
        raise ModelError(f"{origin}: its {nbytes} bytes are more than the limit of {limits.MODEL_FILE_BYTES}")
