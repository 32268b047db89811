"""What SGLang says about itself. Unlike vLLM, it publishes the flags that it was started with."""

from collections.abc import Collection

from msgspec import Raw, Struct
from msgspec.structs import replace

from rollfit.core.reply import NULL
from rollfit.engines import routes
from rollfit.engines.base import Card, Get, Shortcoming
from rollfit.engines.sglang.rules import rules_for

# A prompt must leave this much of the window free, however short a reply it asks for.
_MARGIN = 6
# These keep a draft model's tokens in the window too.
_DRAFTS_IN_WINDOW = ("EAGLE", "NEXTN", "FROZEN_KV_MTP")


class ServerInfo(Struct, frozen=True):
    """What rollfit reads of GET /server_info. The rest may hold the API key, and is not kept."""

    version: str | None = None
    model_path: str | None = None
    tokenizer_path: str | None = None
    chat_template: str | None = None  # a path on the server, or the name of a built-in one
    hf_chat_template_name: str | None = None
    tool_call_parser: str | None = None
    reasoning_parser: str | None = None
    sampling_defaults: str | None = None  # "model" or "openai"
    max_req_input_len: int | None = None
    max_total_num_tokens: int | None = None
    page_size: int | None = None
    speculative_algorithm: str | None = None
    speculative_num_steps: int | None = None
    speculative_eagle_topk: int | None = None
    speculative_num_draft_tokens: int | None = None
    template_kwargs: bytes = b"null"  # as JSON, since an engine is hashed


class _Defaults(Struct):
    default_chat_template_kwargs: Raw = NULL


def recognises(data: bytes) -> bool:
    found = routes.read(data, routes.Listing)
    return found is not None and any(listed.owned_by == "sglang" for listed in found.data)


def cards(data: bytes) -> dict[str, Card] | None:
    """Called by the name under which it is listed, an adapter gets its base model's weights."""
    found = routes.cards(data)
    listed = routes.read(data, routes.Listing)
    if found is None or listed is None:
        return None
    for name in [each.id for each in listed.data if each.parent]:
        found[name] = found[name]._replace(called_as=f"{found[name].base_model}:{name}")
    return found


def answers_as(name: str, listed: Collection[str]) -> str:
    """`anything:adapter` is that adapter, and any other name is the base model, which is first."""
    base = next(iter(listed), name)
    if name.startswith(f"{base}:"):
        return name.removeprefix(f"{base}:")
    return name.partition(":")[2] or base


async def server_info(get: Get) -> ServerInfo:
    data = await get("/server_info")
    info = routes.read(data, ServerInfo) or ServerInfo()
    defaults = routes.read(data, _Defaults) or _Defaults()
    return replace(info, template_kwargs=bytes(defaults.default_chat_template_kwargs))


def completed(card: Card, info: ServerInfo) -> Card:
    """A card's root is only the served name, and its window may be more than the cache holds."""
    card = card._replace(
        tokenizer=info.tokenizer_path or card.tokenizer,
        base_model=info.model_path or card.base_model,
    )
    window = card.window
    if info.max_req_input_len:
        served = info.max_req_input_len + _MARGIN
        window = min(window or served, served)
    if window is None:
        return card
    longest_prompt = window - _MARGIN
    if not rules_for(info.version).states_exact_limits:
        window -= _draft_tokens(info)
        longest_prompt = window - _MARGIN - 1
    return card._replace(window=_within_cache(window, info), longest_prompt=longest_prompt)


def _within_cache(window: int, info: ServerInfo) -> int:
    """A prompt is padded to a page, another is kept free, and one token is held in reserve.

    SGLang accepts a call that needs more. It cuts its reply short, or under `ignore_eos` keeps it
    at the head of its queue for ever.
    """
    cache = info.max_total_num_tokens or 0
    if cache < window:  # unknown, or one rank's share of it
        return window
    return min(window, cache - 2 * (info.page_size or 1) - 1)


def _draft_tokens(info: ServerInfo) -> int:
    if not (info.speculative_algorithm or "").upper().startswith(_DRAFTS_IN_WINDOW):
        return 0
    tree = (info.speculative_eagle_topk or 0) * (info.speculative_num_steps or 0)
    return max(tree, info.speculative_num_draft_tokens or 0)


def streams_chats(info: ServerInfo) -> bool:
    """Whether a streamed chat comes with its ids and all its logprobs.

    A server with no parser leaves out the logprob of each token that adds no text, such as the
    end token and the first bytes of a rare character.
    """
    has_parser = bool(info.tool_call_parser or info.reasoning_parser)
    return has_parser and rules_for(info.version).streams_chat_ids


def shortcomings(info: ServerInfo) -> list[Shortcoming]:
    if info.version is None:
        message = (
            "SGLang's /server_info does not answer, so its release, its tokenizer and its limits "
            "are guessed, and a streamed chat reaches its agent only once it is whole."
        )
        return [Shortcoming(message, "Point --upstream at the servers, and not at a router.")]
    found = []
    rules = rules_for(info.version)
    server = f"SGLang {info.version}"
    upgrade = "Upgrade it to 0.5.20 or later."
    if not rules.has_chat_ids:
        message = f"{server} gives no token ids, so no call to it can be trained on."
        return [Shortcoming(message, upgrade)]
    if not rules.has_return_token_ids:
        message = (
            f"{server} gives no token ids on /v1/completions, so only chats can be trained on."
        )
        found.append(Shortcoming(message, upgrade))
    late = "a streamed chat reaches its agent only once it is whole"
    if not rules.streams_chat_ids:
        found.append(Shortcoming(f"{server} streams no token ids, so {late}.", upgrade))
    if not info.tool_call_parser:
        message = "SGLang has no tool parser, so tool calls come back as plain text"
        if rules.streams_chat_ids and not info.reasoning_parser:
            message += f". Its streams then lack some logprobs, so {late}"
        found.append(Shortcoming(f"{message}.", "Start it with the model's --tool-call-parser."))
    return found
