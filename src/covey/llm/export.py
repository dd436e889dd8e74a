"""Writing a model as a folder that PEFT or transformers loads."""

import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from safetensors import SafetensorError

from covey.errors import UsageError
from covey.llm import hub, lora
from covey.llm.network import Network

_LISTING = ".covey-export"  # the files of an export, so that the next may replace it and nothing else


@contextmanager
def folder(out: Path, needed: list[str]) -> Iterator[Path]:
    """A folder to write in, which takes the place of `out` once it is whole."""
    out = out.resolve()
    if out in (Path(name).resolve() for name in needed):  # a folder would also hide a hub model of its name
        raise UsageError(f"{out} would take the place of this run's base model. Choose another --out.")
    if out.exists():
        if not out.is_dir():
            raise UsageError(
                f"{out} is a file, and a language model is exported as a folder. Choose another --out."
            )
        ours = (out / _LISTING).read_text().splitlines() if (out / _LISTING).is_file() else []
        if other := next((path.name for path in out.iterdir() if path.name not in ours), None):
            raise UsageError(
                f"{out} holds {other}, which would be lost. Choose a new or empty folder for --out."
            )
    out.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=f".{out.name}-", dir=out.parent) as scratch:
        new = Path(scratch, "new")
        new.mkdir()
        try:
            yield new
        except SafetensorError as error:  # its word for a full disk
            raise OSError(None, str(error)) from None
        (new / _LISTING).write_text(
            "".join(f"{name}\n" for name in [_LISTING, *(path.name for path in new.iterdir())])
        )
        if out.exists():
            shutil.move(out, Path(scratch, "old"))
        new.rename(out)


def adapter(trained: lora.Lora, network: Network, base: str, revision: str | None, out: Path) -> None:
    from peft import LoraConfig

    LoraConfig(
        task_type="CAUSAL_LM",
        base_model_name_or_path=base,
        revision=revision,
        r=trained.rank,
        lora_alpha=int(trained.alpha) if trained.alpha.is_integer() else trained.alpha,
        target_modules=list(trained.factors),
        fan_in_fan_out=any(network.linears[name].transposed for name in trained.factors),
        inference_mode=True,
    ).save_pretrained(str(out))
    trained.save(out / lora.WEIGHTS)


def whole(network: Network, tokenizer: Any, out: Path) -> None:
    with hub.quiet():
        # transformers cannot reverse its own conversion of a quantized checkpoint.
        quantized = getattr(network.module, "is_quantized", False)
        network.module.save_pretrained(out, save_original_format=not quantized)
        tokenizer.save_pretrained(out)
