"""Finds the files of a pretrained model or an adapter: in a folder, or on the Hugging Face Hub."""

import contextlib
import json
import os
from pathlib import Path
from typing import Any, TypeGuard

from parcomp.errors import CheckpointError
from parcomp.pretrained.deferred import Deferred, Memo
from parcomp.pretrained.tensor_files import TensorFile

WEIGHTS, INDEX = "model.safetensors", "model.safetensors.index.json"
CONFIG, GENERATION_CONFIG = "config.json", "generation_config.json"
ADAPTER_WEIGHTS, ADAPTER_CONFIG = "adapter_model.safetensors", "adapter_config.json"
NAMED_WEIGHTS = "transformers_weights"  # the key by which a config names another file or index


class Folder:
    """`name` is how to find it again. `path` is a folder, or one safetensors file."""

    def __init__(self, name: str, path: Path) -> None:
        self.name, self.path = name, path
        self.digests: list[str] = []
        self._memo = Memo()

    def json(self, name: str) -> dict[str, Any]:
        """Empty where there is no such file."""
        path = self.path / name
        if not path.is_file():
            return {}
        try:
            found = json.loads(path.read_bytes())
        except (OSError, ValueError, RecursionError) as error:
            raise CheckpointError(f"cannot read {path}: {error}") from error
        if not isinstance(found, dict):
            raise CheckpointError(f"{path} does not hold a JSON object")
        return found

    def weight_files(self) -> list[Path]:
        """In transformers' order of preference. Without its names, every safetensors file counts."""
        if self.path.is_file():
            return [self.path]
        names = filter(_is_inside, (self.json(CONFIG).get(NAMED_WEIGHTS), WEIGHTS, INDEX))
        first = next((name for name in names if (self.path / name).exists()), None)
        if first is None:
            return sorted(path for path in self.path.glob("*.safetensors") if path.name != ADAPTER_WEIGHTS)
        if not first.endswith(".json"):
            return [self.path / first]
        places = self.json(first).get("weight_map")
        if not isinstance(places, dict) or not all(map(_is_inside, places.values())):
            raise CheckpointError(f"{self.path / first} has no weight_map from names to files in its folder")
        return [self.path / name for name in sorted(set(places.values()))]

    def tensors(self, paths: list[Path]) -> dict[str, Deferred]:
        if not paths:
            raise CheckpointError(
                f"{self.name} has no safetensors weights. For another format, load the model with "
                "from_pretrained and write it with save_pretrained. For a checkpoint, use parcomp.load."
            )
        found: dict[str, Deferred] = {}
        for path in paths:
            file = TensorFile(path, self._memo)
            if twice := sorted(found.keys() & file.tensors.keys()):
                raise CheckpointError(f"{twice[0]} is in {path} and in another file of that folder")
            found |= file.tensors
            self.digests.append(f"{path.name} {file.digest}")
        return found


def find_folder(weights: str | os.PathLike[str], revision: str | None, downloads: bool) -> Folder:
    """Without `downloads`, the Hub is asked only for what its cache lacks."""
    path = Path(weights).expanduser()
    if os.fspath(weights) and path.exists():
        return Folder(os.path.abspath(path), path)
    if not isinstance(weights, str) or weights.startswith((".", "/", "~")) or weights.count("/") > 1:
        raise CheckpointError(f"weights={os.fspath(weights)!r}: there is no such folder")
    if not downloads:
        with contextlib.suppress(Exception):
            folder = _snapshot(weights, revision, local_files_only=True)
            files = folder.weight_files() or [folder.path / ADAPTER_WEIGHTS]
            if all(file.exists() for file in files):
                return folder
    try:
        return _snapshot(weights, revision, local_files_only=False)
    except CheckpointError:
        raise
    except Exception as error:
        raise CheckpointError(
            f"weights={weights!r} is no folder, and the Hugging Face Hub did not supply it: {error}"
        ) from error


def _snapshot(name: str, revision: str | None, local_files_only: bool) -> Folder:
    """Only the files that will be read: a repository often holds the same weights in several forms."""
    import huggingface_hub

    def fetch(files: list[str]) -> Path:
        options: dict[str, Any] = {"revision": revision, "local_files_only": local_files_only}
        return Path(huggingface_hub.snapshot_download(name, allow_patterns=files, **options))

    adapter = [f"{where}{file}" for where in ("", "*/") for file in (ADAPTER_CONFIG, ADAPTER_WEIGHTS)]
    folder = Folder(name, fetch([CONFIG, GENERATION_CONFIG, INDEX, WEIGHTS, *adapter]))
    if absent := [path for path in folder.weight_files() if not path.exists()]:
        return Folder(name, fetch([path.relative_to(folder.path).as_posix() for path in absent]))
    return folder


def _is_inside(name: object) -> TypeGuard[str]:
    return isinstance(name, str) and not Path(name).is_absolute() and ".." not in Path(name).parts
