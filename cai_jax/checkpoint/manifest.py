"""What a checkpoint says about itself, in JSON beside its arrays."""

import dataclasses
import json
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

from cai_jax.checkpoint.arrays import Groups, as_saved, checksum
from cai_jax.checkpoint.folders import MANIFEST
from cai_jax.errors import UsageError

FORMAT_VERSION = 1


@dataclasses.dataclass(frozen=True)
class Manifest:
    precision: str  # of the strategy, which says whether the loss scale was in use
    arrays: Groups  # the shape, dtype and checksum of each
    metadata: dict[str, Any]  # whatever the writer's caller added

    @classmethod
    def describe(cls, groups: Groups, precision: str, metadata: Mapping[str, Any]) -> Self:
        """From `Resting` arrays, which visit the devices one at a time."""

        def entry(array: Any) -> dict[str, Any]:
            return {"shape": [*array.shape], "dtype": array.dtype.name, "checksum": checksum(array)}

        arrays = {
            group: {path: entry(as_saved(each)) for path, each in leaves.items()}
            for group, leaves in groups.items()
        }
        return cls(precision, arrays, dict(metadata))

    def to_json(self) -> dict[str, Any]:
        return {"format_version": FORMAT_VERSION, **vars(self), "checksum": self._checksum()}

    def _checksum(self) -> int:
        return zlib.crc32(json.dumps(vars(self), sort_keys=True).encode())


def read_manifest(checkpoint: Path) -> Manifest:
    try:
        content = json.loads((checkpoint / MANIFEST / "metadata").read_bytes())
        is_newer = (version := content["format_version"]) > FORMAT_VERSION
        if not is_newer:
            manifest = Manifest(content["precision"], content["arrays"], content["metadata"])
    except (FileNotFoundError, NotADirectoryError, ValueError, KeyError, TypeError) as error:
        raise damaged(checkpoint, "its manifest is missing or unreadable") from error
    if is_newer:
        raise UsageError(
            f"{checkpoint} has format version {version}, and this cai-jax reads up to "
            f"{FORMAT_VERSION}; upgrade cai-jax."
        )
    if manifest.to_json() != content:
        raise damaged(checkpoint, "its manifest fails its checksum")
    return manifest


def damaged(checkpoint: Path, reason: str) -> UsageError:
    return UsageError(f"The checkpoint {checkpoint} is damaged: {reason}. Use an earlier step.")
