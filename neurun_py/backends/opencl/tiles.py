"""The sizes with which kernels are built: defaults by kind of device, and what else is worth a try."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from typing import Any

from neurun_py.backends.opencl.driver import Device
from neurun_py.errors import ConfigError


@dataclass(frozen=True)
class Tiles:
    width: int  # lanes of a vector
    rows: int  # pixels or matrix rows of a work-item
    vectors: int  # the most vectors of channels of a work-item
    work_group: int  # work-items of a product, or those that share a line of a reduction
    map_group: int  # work-items of any other kernel
    busy_groups: int = 0  # so many work-groups keep the whole device busy

    @property
    def slack(self) -> int:
        """A kernel may read so many bytes beyond a buffer: a panel of floats."""
        return 4 * self.width * self.vectors


GROUPS_PER_UNIT = 16
_GROUPS = ("work_group", "map_group")
_ALLOWED = {
    "width": (4, 8, 16),
    "rows": tuple(range(1, 17)),
    "vectors": tuple(range(1, 9)),
    **dict.fromkeys(_GROUPS, tuple(1 << power for power in range(11))),
}

# Many work-items hide a GPU's latency, so each keeps few registers: 32 totals.
_GPU = Tiles(width=4, rows=4, vectors=2, work_group=64, map_group=64)
_GPU_CHOICES = {"rows": (2, 4, 8), "vectors": (1, 2, 4), "width": (4, 8), **dict.fromkeys(_GROUPS, (32, 64, 128, 256))}
_CPU_CHOICES = {
    "rows": (4, 6, 8, 12),
    "vectors": (2, 3, 4),
    "width": (8, 16),
    "work_group": (1, 8),
    "map_group": (16, 64),
}


def _defaults(device: Device) -> Tiles:
    tiles = _GPU
    if device.kind == "CPU":
        # One work-item fills a core's registers: 32 with AVX-512, and 16 otherwise. A group is a loop on one core.
        width = max(size for size in _ALLOWED["width"] if size <= max(device.device.native_vector_width_float, 4))
        tiles = Tiles(width, rows=6, vectors=4 if width == 16 else 2, work_group=1, map_group=32)
    most = 1 << (_largest_group(device).bit_length() - 1)
    tiles = replace(tiles, busy_groups=GROUPS_PER_UNIT * device.device.max_compute_units)
    return replace(tiles, work_group=min(tiles.work_group, most), map_group=min(tiles.map_group, most))


def _largest_group(device: Device) -> int:
    return int(min(device.device.max_work_group_size, device.device.max_work_item_sizes[0]))


def tiles_for(device: Device, options: Mapping[str, Any]) -> Tiles:
    """An option of 0 leaves the default."""
    given = {key: options[key] for key in _ALLOWED if options[key]}
    for key, value in given.items():
        if value not in _ALLOWED[key]:
            raise ConfigError(f"{key}: it takes one of {', '.join(map(str, _ALLOWED[key]))}, not {value}")
        if key in _GROUPS and value > _largest_group(device):
            raise ConfigError(f"{key}: {device.name} takes at most {_largest_group(device)}")
    return replace(_defaults(device), **given)


def choices(device: Device) -> dict[str, list[int]]:
    """The values to try, other than the defaults."""
    usual, limits = asdict(_defaults(device)), dict.fromkeys(_GROUPS, _largest_group(device))
    offered = _CPU_CHOICES if device.kind == "CPU" else _GPU_CHOICES
    return {key: [x for x in values if usual[key] != x <= limits.get(key, x)] for key, values in offered.items()}
