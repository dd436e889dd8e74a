"""The folder that an export is written to, and what becomes of an earlier export that is there."""

import itertools
import logging
import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from pydantic import ValidationError
from safetensors import SafetensorError

from covey.errors import UsageError
from covey.llm.model import lora
from covey.llm.model.model_folder import Hashes
from covey.run.folder import RunFolder
from covey.run.out_files import check_outside
from covey.run.places import EARLIER
from covey.system import files

ADAPTER, BASE = "adapter", "base"  # the folders inside an export that has an adapter on quantized weights
_LISTING = ".covey-export"
_IN_USE = ".covey-in-use"  # exists once anything is built on the export, and lists the exported adapters

log = logging.getLogger(__name__)


class _Listing(files.Record):
    files: Hashes
    base: Hashes | None  # of the folder that the export's adapter names as its base model
    run: str | None = None  # the run that knows what the model was trained on, relative to the export


@contextmanager
def writing(out: Path, needed: Iterable[str], base: Hashes | None, run: Path | None) -> Iterator[Path]:
    """Yield a scratch folder, which replaces `out` once everything has been written."""
    # Hub names count too, because a local folder hides the hub model of the same name.
    if any(out in (Path(name).resolve(), _export_at(name)) for name in needed):
        raise UsageError(f"{out} would take the place of this run's base model. Choose another --out.")
    check_outside(out)
    _check_replaceable(out)
    out.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=f".{out.name}-", dir=out.parent) as scratch:
        new = Path(scratch, "new")
        new.mkdir()
        try:
            yield new
        except SafetensorError as error:  # safetensors reports a full disk this way
            raise OSError(None, str(error)) from None
        hashes = {name: files.sha256(new / name) for name in _contents(new)}
        listing = _Listing(files=hashes, base=base, run=run and os.path.relpath(run, out))
        files.write_record(new / _LISTING, listing)
        _check_replaceable(out)  # again, since writing a large model takes minutes
        old_listing = _listing(out)
        if old_listing and (old_listing.files, old_listing.base, {*_contents(out)}) == (
            hashes,
            base,
            {*hashes},
        ):
            files.write_record(out / _LISTING, listing)
            return
        if _may_be_in_use(out):
            _set_aside(out)
        elif os.path.ismount(out) or out == Path.cwd():  # such a folder cannot be replaced, only refilled
            for old in list(out.iterdir()):
                shutil.rmtree(old) if old.is_dir() else old.unlink()
            for path in list(new.iterdir()):
                shutil.move(path, out)
            return
        elif out.exists():
            out.rename(Path(scratch, "old"))
        new.rename(out)


def mark_in_use(name: str, adapter: Path | None = None) -> None:
    """If this model is an export, note in it that a run or an exported adapter is built on it."""
    if export := _export_at(name):
        # A read-only export can still be used, and its hashes still reveal any change.
        with suppress(OSError), (export / _IN_USE).open("a", encoding="utf-8") as file:
            file.write(f"{adapter}\n" if adapter else "")


def base_hashes(adapter: str) -> Hashes | None:
    """Return the hashes that an exported adapter's base model had when the adapter was exported."""
    if not ((export := _export_at(adapter)) and (listing := _listing(export))):
        return None
    config = Path(adapter, lora.CONFIG)
    if files.sha256(config) != listing.files.get(str(config.relative_to(export))):
        return None  # the user may have given it another base model
    inside = Path(BASE if export == Path(adapter) else "")  # where a base model that was exported with it is
    own = {Path(name): digest for name, digest in listing.files.items()}
    return listing.base or {x.name: digest for x, digest in own.items() if x.parent == inside} or None


def source_run(name: str) -> RunFolder | None:
    """Return the run that an export was made from, if it is still at the same relative path."""
    if (export := _export_at(name)) and (listing := _listing(export)) and listing.run:
        run = RunFolder((export / listing.run).resolve())
        return run if os.path.isfile(run.index_file) else None
    return None


def model_path(name: str) -> str:
    """Return the folder to load an export from, which is its adapter's if the adapter is a subfolder."""
    inside = Path(name, ADAPTER)
    return str(inside) if _export_at(name) == Path(name) and (inside / lora.CONFIG).is_file() else name


def _export_at(name: str) -> Path | None:
    if not os.path.isabs(name):
        return None
    folder = Path(name)
    folders = (folder, folder.parent) if folder.name in (ADAPTER, BASE) else (folder,)
    return next((one for one in folders if (one / _LISTING).is_file()), None)


def _contents(folder: Path) -> Iterator[str]:
    names = (str(x.relative_to(folder)) for x in folder.rglob("*") if x.is_symlink() or not x.is_dir())
    return (name for name in names if Path(name).name not in (_LISTING, _IN_USE, ".DS_Store"))


def _listing(folder: Path) -> _Listing | None:
    """Read an export's listing. Return None if it has none, or has Covey 0.1's, which lacks hashes."""
    try:
        return _Listing.model_validate_json((folder / _LISTING).read_bytes())
    except (FileNotFoundError, ValidationError):
        return None


def _check_replaceable(out: Path) -> None:
    if out.exists() and not out.is_dir():
        raise UsageError(
            f"{out} is a file, and a language model is exported as a folder. Choose another --out."
        )
    listing, listed = _listing(out), out / _LISTING
    lines = listed.read_text(errors="replace").splitlines() if listed.is_file() else []
    for name in _contents(out):
        path = out / name
        if not (name in listing.files if listing else Path(name).parts[0] in lines):
            raise UsageError(
                f"{out} holds {name}, which would be lost. Choose a new or empty folder for --out."
            )
        if listing:
            edited = not path.is_file() or files.sha256(path) != listing.files[name]
        else:  # the listing was written last
            edited = path.lstat().st_mtime_ns > listed.stat().st_mtime_ns
        if edited:
            raise UsageError(
                f"{path} has changed since it was exported, and would be lost. Choose another --out, or "
                "delete that folder."
            )


def _may_be_in_use(out: Path) -> bool:
    """Whether anything may be built on an export. One whose listing has no hashes has no record of that."""
    return (out / _IN_USE).exists() or ((out / _LISTING).exists() and not _listing(out))


def _set_aside(out: Path) -> None:
    """Rename an export that is in use, unless an exported adapter is built on it.

    A run finds its base model again by the hashes, but PEFT would load whatever took the model's place.
    """
    for adapter in (out / _IN_USE).read_text("utf-8").splitlines() if (out / _IN_USE).exists() else ():
        config = Path(adapter, lora.CONFIG)
        if config.is_file() and Path(lora.read_config(config)[0]).is_relative_to(out):
            raise UsageError(
                f"{out} is the base model of the adapter in {adapter}, which would then reply differently. "
                "Choose another --out, or delete that adapter."
            )
    names = (out.with_name(f"{out.name}{EARLIER}{number}") for number in itertools.count(1))
    aside = out.rename(next(name for name in names if not os.path.lexists(name)))
    log.warning(
        f"A run may be built on the export that was in {out}, so it is kept in {aside}, where such a run "
        "finds it. Delete it when no run needs it."
    )
