"""Every way in which SGLang's releases differ, as far as a gateway can tell."""

import re
from dataclasses import dataclass
from functools import lru_cache

NEWEST = (1, 0, 1)


@dataclass(frozen=True, slots=True)
class Rules:
    """What one release of SGLang does. `rules_for` holds the table."""

    # Calls
    has_chat_ids: bool
    has_return_token_ids: bool
    streams_chat_ids: bool
    # Limits
    states_exact_limits: bool
    # Prompts
    reads_reasoning: bool
    reads_thinking_parts: bool
    keeps_phase: bool
    keeps_function_as_given: bool
    keeps_tool_as_given: bool
    corrects_schemas: bool
    effort_enables_thinking: bool
    keeps_final_reasoning: bool


@lru_cache(maxsize=8)
def rules_for(version: str | None) -> Rules:
    v = _release_of(version)
    return Rules(
        # A chat takes `input_ids`, and a plain one gives its ids, if only in `meta_info`.
        has_chat_ids=v >= (0, 5, 13),
        # That field gives the ids of a plain chat, and of any completion.
        has_return_token_ids=v >= (0, 5, 17),
        # They come in `sglext`, after the last choice has finished.
        streams_chat_ids=v >= (0, 5, 20),
        # Before, a prompt of `max_req_input_len` was refused, and a draft model's tokens were not
        # taken off it.
        states_exact_limits=v >= (1, 0, 0),
        # An assistant's `reasoning` stands in for `reasoning_content`.
        reads_reasoning=v >= (1, 0, 0),
        # So do the `thinking` parts of its content.
        reads_thinking_parts=v >= (1, 0, 0),
        keeps_phase=v >= (0, 5, 20),
        # A tool's function keeps the order of its keys, and gains no `strict`.
        keeps_function_as_given=v >= (0, 5, 23),
        # The tool around it gains no null `defer_loading`.
        keeps_tool_as_given=v >= (1, 0, 0),
        corrects_schemas=v >= (0, 5, 13),
        # Any effort turns thinking on, where before only `none` turned it off. `low` also sets
        # the switch that one family of templates has for it.
        effort_enables_thinking=v >= (0, 5, 16),
        # A final assistant message that has reasoning does not become the user's.
        keeps_final_reasoning=v >= (1, 0, 0),
    )


def _release_of(version: str | None) -> tuple[int, ...]:
    """A build from source with no tags calls itself 0.0.0, and is taken as new."""
    match = re.match(r"v?(\d{1,4})\.(\d{1,4})\.(\d{1,4})", version or "")
    release = tuple(map(int, match.groups())) if match else NEWEST
    return NEWEST if release < (0, 1) else release
