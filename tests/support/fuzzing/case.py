"""What the fuzzer loads and runs."""

from dataclasses import dataclass, field

MODEL, CONFIG = "model", "config.yaml"


@dataclass(frozen=True)
class Case:
    files: dict  # by path: MODEL, or the files of a package under it, and perhaps CONFIG
    feed: dict = field(default_factory=dict)  # values that suit the valid model, for the inputs that need them
    config: dict | None = None  # in place of CONFIG

    def write(self, folder):
        for name, data in self.files.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(data)
