"""Transcripts as plain text."""

import textwrap
from collections.abc import Sequence

from covey.errors import printable
from covey.run.protocols import Row


def as_text(transcripts: Sequence[Row]) -> str:
    blocks = []
    for number, episode in enumerate(transcripts, 1):
        facts = ["no reward" if episode["reward"] is None else f"reward {episode['reward']:.3g}"]
        facts += [f"{name} {value:.3g}" for name, value in episode["parts"].items()]
        if any(turn["truncated"] for turn in episode["turns"]):
            facts.append("truncated")
        # Messages are indented so that a reply cannot pose as another message or episode.
        messages = [
            f"{message['role']}:\n{textwrap.indent(printable(str(message['content'])), '    ')}"
            for message in episode["messages"]
        ]
        blocks.append("\n".join([f"--- {number} of {len(transcripts)}: {', '.join(facts)}", *messages]))
    return printable("\n\n".join(blocks))
