"""What a user says about placement, passes and threads: from YAML, a dict, or neurun's settings."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, Self, TypeAlias

from neurun_py.cache.stamps import sha256
from neurun_py.config import schema
from neurun_py.errors import ConfigError, needing_packages, printable, warn

ConfigLike: TypeAlias = "str | os.PathLike[str] | Mapping[str, Any] | Config | None"
Precision: TypeAlias = Literal["f32", "bf16", "int8"]


@dataclass(frozen=True, kw_only=True)
class Config:
    """The keys of a config file, checked. docs/configuration.md describes each."""

    version: int = schema.VERSION
    backends: Sequence[str] | None = None
    placement: Literal["first", "auto"] | None = None
    ops: Mapping[str, str] = field(default_factory=dict)
    nodes: Mapping[int | str, str] = field(default_factory=dict)
    options: Mapping[str, Mapping[str, bool | int | float | str]] = field(default_factory=dict)
    fallback: bool = False
    optimize: bool = True
    passes: Mapping[str, bool] = field(default_factory=dict)
    threads: int | None = None
    precision: Precision = "f32"
    precisions: Mapping[int | str, Precision] = field(default_factory=dict)
    tuned_for: str | None = None
    cache: bool = True
    origin: str = field(default="config", compare=False)  # names the file in errors
    # The settings that it was made from, where it was: they merge with a package's one by one.
    _settings: Mapping[str, str] | None = field(default=None, compare=False, repr=False)

    def __post_init__(self) -> None:
        for key, value in schema.check({key: getattr(self, key) for key in schema.KEYS}, self.origin).items():
            object.__setattr__(self, key, value)

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update({"options": {}, "precisions": {}} | state)  # older pickles lack these

    @classmethod
    def of(cls, source: ConfigLike) -> "Config":
        """A config from the path of a YAML file or from a dict of the same keys. None gives the defaults."""
        if source is None:
            return cls()
        if isinstance(source, Config):
            return source
        if isinstance(source, Mapping):
            return cls(**schema.check(source, "config"))
        if not isinstance(source, str | os.PathLike):
            raise ConfigError(f"a config is a path, a dict or a Config, not {type(source).__name__}")
        with needing_packages():
            from neurun_py.config import files

        origin = printable(os.fspath(source))
        if os.fspath(source).lower().endswith(".cfg"):
            return cls._from_settings(files.read_settings(source), origin)
        return cls(**schema.check(files.read_yaml(source), origin), origin=origin)

    @classmethod
    def from_env(cls, environment: Mapping[str, str] | None = None) -> Self:
        """A config from neurun's variables: BACKENDS, OP_BACKEND_ALLOPS, OP_BACKEND_<Op> and OP_BACKEND_MAP."""
        from neurun_py.config import onert

        variables = os.environ if environment is None else environment
        return cls._from_settings({k: v for k, v in variables.items() if onert.is_setting(k)}, "the environment")

    @classmethod
    def _from_settings(cls, settings: Mapping[str, str], origin: str) -> Self:
        from neurun_py.config import onert  # it imports the operations

        keys, honoured = onert.translate(settings, origin)
        return cls(**keys, origin=origin, _settings=honoured)

    def enabled(self, pass_name: str) -> bool:
        return self.passes.get(pass_name, self.optimize)

    def _over_packaged(self, settings: Mapping[str, str], origin: str) -> "Config":
        """This config over the `settings` that came packaged with a model."""
        if not settings:
            return self
        packaged = Config._from_settings(settings, f"{origin} (its settings)")
        both = packaged.origin if self == Config() else f"{self.origin} over {packaged.origin}"
        if self._settings is not None:
            merged = Config._from_settings({**(packaged._settings or {}), **self._settings}, both)
            return replace(merged, threads=self.threads or merged.threads, _settings=None)
        if self.backends or self.placement or self.ops or self.nodes:
            if packaged.backends or packaged.ops or packaged.nodes:
                warn(f"{self.origin} places the operations, so the placement in {origin} is not used")
            return replace(self, threads=self.threads or packaged.threads)
        placed = {key: getattr(packaged, key) for key in ("backends", "ops", "nodes")}
        return replace(self, **placed, threads=self.threads or packaged.threads, origin=both)


def model_digest(source: str | os.PathLike[str]) -> str:
    """What `tuned_for` holds: a hash of the model's bytes, or of all the files of a package's folder."""
    digest = sha256()
    paths = sorted(os.path.join(folder, name) for folder, _, names in os.walk(source) for name in names)
    models = [path for path in paths if path.lower().endswith((".tflite", ".circle", ".onnx", ".tosa"))]
    for path in models if os.path.isdir(source) else [os.fspath(source)]:
        if os.path.isfile(path):
            with open(path, "rb") as stream:
                while block := stream.read(1 << 20):
                    digest.update(block)
    return f"sha256:{digest.hexdigest()[:32]}"
