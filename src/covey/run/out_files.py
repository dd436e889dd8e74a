"""Writes the file that --out names. Only an earlier output of the same kind is ever replaced."""

import re
import tempfile
from pathlib import Path
from typing import NamedTuple

from covey.errors import UsageError
from covey.run.folder import RunFolder
from covey.system import files


class Kind(NamedTuple):
    name: str
    example: str
    mark: bytes  # a pattern that Covey's files of this kind have near their start or end


POLICY = Kind("exported policy", "policy.onnx", rb"\A\x08.\x12\x05covey")  # ONNX's producer_name
REPORT = Kind("report", "report.html", rb"\A<!DOCTYPE html>.{,1000}<title>Covey report</title>")
# A column that a user has added changes the end of the heading.
TABLE = Kind(
    "table", "report.csv", rb"\Atask,settings,[^\n]*,(samples_to_score_high,notes|failed_episodes)\r\n"
)
# A figure that was edited, or a paper that includes one, may keep the creator's name, but starts otherwise.
SVG_FIGURE = Kind(
    "figure",
    "report.svg",
    rb"\A<\?xml [^>]*>\n<!DOCTYPE svg [^>]*>\n<svg xmlns:xlink.{,1000}<dc:title>Covey report</dc:title>",
)
PDF_FIGURE = Kind("figure", "report.pdf", rb"\A%PDF-1.4\n%\xac\xdc \xab\xba\n.*/Creator \(Covey report\)")
VIDEO = Kind("video", "video.mp4", rb"\A(GIF8|....ftyp).*Filmed by Covey")
TRANSCRIPTS = Kind("list of transcripts", "transcripts.txt", rb"\A--- 1 of \d+: (no reward|reward )")

_ENDS = 2**16  # how many bytes at each end of a file are searched for the mark


def check_outside(out: Path) -> None:
    """Refuse a path among the files of any run."""
    try:
        inside = any(run.is_run() and run.owns(out) for run in map(RunFolder, out.resolve().parents))
    except OSError as error:
        raise unwritable(out, error) from None
    if inside:
        raise UsageError(
            f"{out} is one of the files inside the run, and would be lost. Choose another --out."
        )


def check_target(out: Path, kind: Kind) -> None:
    """Refuse to overwrite anything but an empty file or an earlier output of this kind."""
    check_outside(out)
    try:
        if out.exists() and not out.is_file():
            raise UsageError(f"{out} is a folder or a device. Name a file for --out, such as {kind.example}.")
        ends = _ends(out) if out.exists() else b""
    except OSError as error:
        raise unwritable(out, error) from None
    if ends and not re.match(kind.mark, ends, re.DOTALL):
        raise UsageError(
            f"{out} exists and is no {kind.name} of Covey's, so it would be lost. "
            "Choose another --out, or delete that file first."
        )


def _ends(path: Path) -> bytes:
    with path.open("rb") as file:
        start = file.read(_ENDS)
        file.seek(max(path.stat().st_size - _ENDS, len(start)))
        return start + file.read()


def deliver(out: Path, data: bytes) -> None:
    """Write `out` atomically, without changing any other file in its folder."""
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        out = out.resolve()
        with tempfile.TemporaryDirectory(prefix=".covey-", dir=out.parent) as scratch:
            files.replace(new := Path(scratch, "new"), data)
            new.replace(out)
    except OSError as error:
        raise unwritable(out, error) from None


def unwritable(out: Path, error: OSError) -> UsageError:
    return UsageError(f"Cannot write {out}: {error.strerror}. Choose another --out.")
