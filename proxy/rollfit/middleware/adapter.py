"""Serve verl's LoRA adapter over HTTP, for as long as the engine has it.

verl sends the adapter straight to the engine, so vLLM's HTTP layer would not know its name.
"""

from typing import Any

from vllm.lora.request import LoRARequest

from rollfit.core.middleware import VERLS_ADAPTER

# The engine finds it by its number. It would read the path only if the adapter had gone, and would
# die of that.
_REQUEST = LoRARequest(VERLS_ADAPTER, int(VERLS_ADAPTER), "verls-adapter")


async def list_if_loaded(models: Any, *, is_call: bool) -> None:
    """Bring the list of vLLM's `OpenAIServingModels` up to date, before it answers a request."""
    engine, listed = models.engine_client, models.lora_requests
    if engine.vllm_config.lora_config is None or any(
        each is not _REQUEST for each in listed.values()
    ):
        return  # this server has no adapters, or gets them in vLLM's own way
    if listed and not is_call:
        return  # the engine would not answer while it takes new weights
    if _REQUEST.lora_int_id in await engine.list_loras():
        listed[VERLS_ADAPTER] = _REQUEST
    else:
        listed.pop(VERLS_ADAPTER, None)
