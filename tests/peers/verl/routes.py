"""Routes for the real vLLM, in place of verl's transfer of an adapter and of a reward model."""

from starlette.responses import JSONResponse
from vllm.lora.request import LoRARequest

ADAPTER = 123  # verl's number and name for it


async def serve(request, call_next):
    if request.url.path == "/load_adapter":
        # As in verl, the engine gets it, and the HTTP layer is told nothing.
        engine = request.app.state.engine_client
        await engine.remove_lora(ADAPTER)
        if path := (await request.json())["path"]:
            await engine.add_lora(LoRARequest(str(ADAPTER), ADAPTER, path))
        return JSONResponse({})
    if request.url.path == "/classify":
        chat = (await request.json())["input"]
        return JSONResponse({"data": [{"probs": [len(chat)]}]})
    return await call_next(request)
