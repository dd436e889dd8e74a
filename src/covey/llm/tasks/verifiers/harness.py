"""A v1 harness that only passes messages. The library's own ones run replies in bash, or install packages."""

import sys
from typing import Any

import aiohttp
import verifiers.v1 as vf
from verifiers.v1.dialects.chat import message_to_wire

__all__ = ["ChatHarness"]

ID = "covey_chat"
sys.modules[ID] = sys.modules[__name__]  # the library imports a harness by its ID, which may hold no dot


class ChatHarness(vf.Harness[vf.HarnessConfig]):  # type: ignore[misc]
    APPENDS_SYSTEM_PROMPT = SUPPORTS_RESUME = True
    EXECUTES_CODE = NEEDS_CONTAINER = False

    async def launch(
        self, ctx: Any, trace: Any, runtime: Any, endpoint: str, secret: str, mcp_urls: Any, data: Any
    ) -> Any:
        system, prompt = self.resolve_prompt(data)
        messages = [{"role": "system", "content": system}] if system else []
        messages += (
            [{"role": "user", "content": prompt}] if isinstance(prompt, str) else map(message_to_wire, prompt)
        )
        async with aiohttp.request(
            "POST",
            f"{endpoint}/chat/completions",
            json={"model": ctx.model, "messages": messages},
            headers={"Authorization": f"Bearer {secret}"},
            timeout=aiohttp.ClientTimeout(),  # no timeout, because a reply waits for its whole batch
        ) as response:
            return vf.ProgramResult(exit_code=int(not response.ok), stdout="", stderr=await response.text())
