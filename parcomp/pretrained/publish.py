"""Puts an export in place so that, at every moment, its folder loads as the earlier one or as the new one."""

import json
import os
import re
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from parcomp.atomic import sync_folder, write_whole
from parcomp.errors import CheckpointError
from parcomp.pretrained.folders import ADAPTER_CONFIG, CONFIG, INDEX, NAMED_WEIGHTS, WEIGHTS, Folder

_DRAFT = ".parcomp-export-"
_SHARD = re.compile(r"model-\d{5}-of-\d{5}(\.[0-9a-f]{8})?\.safetensors")
_INTERIM = re.compile(r"parcomp-[0-9a-f]{8}\.safetensors\.index\.json")
_REPLACED = ".replaced"


@contextmanager
def drafting(folder: str | os.PathLike[str]) -> Iterator[Path]:
    """Yields an empty folder, whose files then move into `folder`. Other files there are left alone."""
    target = Path(folder).expanduser()
    is_new, draft = not target.exists(), target / f"{_DRAFT}{uuid.uuid4().hex[:8]}"
    try:
        for abandoned in target.glob(f"{_DRAFT}*"):
            shutil.rmtree(abandoned, ignore_errors=True)
        draft.mkdir(parents=True)
        yield draft
        _publish(draft, target)
    except OSError as error:
        raise CheckpointError(f"cannot write to {target}: {error}") from error
    finally:
        shutil.rmtree(draft, ignore_errors=True)
        if is_new:
            with suppress(OSError):
                target.rmdir()  # It is empty only after a failure.


def _publish(draft: Path, folder: Path) -> None:
    files = sorted(path.relative_to(draft) for path in draft.rglob("*") if path.is_file())
    for name in files:
        _sync(draft / name)
    shards = [name.name for name in files if _SHARD.fullmatch(str(name))]
    has_new_config = _changes(draft / CONFIG, folder / CONFIG)
    if has_new_config or any((folder / name).exists() for name in shards):
        _switch_to_links(draft, folder, shards, has_new_config)
    # PEFT reads one fixed pair of files, and would scale new weights by an old config without a word.
    stale = [folder / x for x in files if x.name == ADAPTER_CONFIG and _changes(draft / x, folder / x)]
    for path in stale:
        path.replace(path.with_suffix(_REPLACED))
    # Nothing names the shards yet. The index or a lone file makes the change, and configs follow.
    last = [name for name in files if name.name not in shards]
    last.sort(key=lambda name: not name.name.endswith((".safetensors", INDEX)))
    for shard in shards:
        (draft / shard).replace(folder / shard)
    sync_folder(folder)
    for path in last:
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        (draft / path).replace(folder / path)
        if path.name == INDEX:
            (folder / WEIGHTS).unlink(missing_ok=True)  # transformers prefers it to an index
    for changed in {folder.parent, *((folder / path).parent for path in last)}:
        sync_folder(changed)
    _remove_replaced(folder, files, shards)


def _changes(new: Path, old: Path) -> bool:
    """Whether a config replaces another. PEFT writes its sets of modules in any order."""

    def read(path: Path) -> dict[str, Any]:
        values = Folder(str(path), path.parent).json(path.name)
        sets = [key for key, x in values.items() if key.endswith("_modules") and isinstance(x, list)]
        return {key: sorted(map(str, x)) if key in sets else x for key, x in values.items()}

    try:
        return new.exists() and old.exists() and read(new) != read(old)
    except CheckpointError:  # A damaged one has nothing to lose.
        return False


def _switch_to_links(draft: Path, folder: Path, shards: list[str], with_config: bool) -> None:
    """Shows the new weights under second names, so that the old files can be replaced one by one.

    The index names them. A config that differs names them too, and so changes in one step with the weights.
    """
    tag = draft.name.removeprefix(_DRAFT)
    links = {name: name.replace(".", f".{tag}.") for name in shards}
    named = f"parcomp-{tag}.safetensors.index.json" if shards else f"model-00001-of-00001.{tag}.safetensors"
    switches = []  # Written first, since a full disk must find nothing in the folder yet.
    if with_config:
        config = json.loads((draft / CONFIG).read_bytes()) | {NAMED_WEIGHTS: named}
        write_whole(draft / f"interim-{CONFIG}", json.dumps(config, indent=2))
        links[f"interim-{INDEX}" if shards else WEIGHTS] = named
        switches.append(CONFIG)
    if shards:
        index = json.loads((draft / INDEX).read_bytes())
        index["weight_map"] = {key: links[name] for key, name in index["weight_map"].items()}
        write_whole(draft / f"interim-{INDEX}", json.dumps(index))
        switches.append(INDEX)
    _link(draft, folder, links)
    for name in switches:
        (draft / f"interim-{name}").replace(folder / name)
        sync_folder(folder)


def _link(draft: Path, folder: Path, links: dict[str, str]) -> None:
    try:
        for name, link in links.items():
            try:
                os.link(draft / name, folder / link)
            except OSError:  # Object stores have no links.
                shutil.copyfile(draft / name, folder / link)
                _sync(folder / link)
        sync_folder(folder)
    except OSError:
        for link in links.values():
            (folder / link).unlink(missing_ok=True)
        raise


def _remove_replaced(folder: Path, files: list[Path], shards: list[str]) -> None:
    """And what exports that were killed have left."""
    for name in (x for x in files if x.name == ADAPTER_CONFIG):
        (folder / name).with_suffix(_REPLACED).unlink(missing_ok=True)
    if Path(WEIGHTS) in files:
        (folder / INDEX).unlink(missing_ok=True)
    if shards or Path(WEIGHTS) in files:
        for path in folder.iterdir():
            if (_SHARD.fullmatch(path.name) and path.name not in shards) or _INTERIM.fullmatch(path.name):
                path.unlink()


def _sync(file: Path) -> None:
    with file.open("rb") as opened:
        os.fsync(opened.fileno())
