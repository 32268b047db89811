"""Every way in which vLLM's versions differ when they turn a request into a prompt."""

import re
from dataclasses import dataclass
from functools import lru_cache

NEWEST = (0, 36)


@dataclass(frozen=True, slots=True)
class Rules:
    """What one version of vLLM does. `rules_for` holds the table."""

    # The tokenizer
    rebuilds_tokenizer: bool
    # Messages
    reads_reasoning: bool
    reads_reasoning_content: bool
    aliases_thinking: bool
    drops_null_fields: bool
    joins_tool_content: bool
    keeps_part_extras: bool
    keeps_task: bool
    refusal_fills_content: bool
    strips_billing_header: bool
    developer_becomes_system: bool
    # Tools and calls
    drops_empty_tool_calls: bool
    forgives_empty_arguments: bool
    forgives_null_arguments: bool
    forgives_bad_arguments: bool
    knows_tool_options: bool
    drops_tool_extras: bool
    # Template variables
    fields_beat_kwargs: bool
    passes_reasoning_effort: bool
    effort_enables_thinking: bool
    # Which loops make a template's content format "openai"
    sees_content_variable: bool
    sees_macro_parameters: bool
    sees_namespaces: bool


def rules_for(server_version: str | None) -> Rules:
    v = release_of(server_version)
    return Rules(
        # Older versions install transformers 4, which takes tokenizer.json as it is. Version 5
        # rebuilds parts of it from the tokenizer's class, and then splits some texts otherwise.
        rebuilds_tokenizer=v >= (0, 21),
        # An assistant's earlier reasoning reaches the template from these fields.
        reads_reasoning=v >= (0, 12),
        reads_reasoning_content=(0, 12) <= v < (0, 16) or v >= (0, 24),
        # Not vLLM's own doing: the transformers that it installs copies reasoning to `thinking`,
        # and takes null fields out of messages.
        aliases_thinking=v >= (0, 35),
        drops_null_fields=v >= (0, 35),
        # A tool result is one string, even where other content is a list of parts.
        joins_tool_content=v >= (0, 20),
        # Unknown keys of a content part, such as cache_control, reach the template.
        keeps_part_extras=v >= (0, 28),
        # A message's `task` reaches the template, and so do a developer's `tools`, even if null.
        keeps_task=v >= (0, 20),
        # An assistant's `refusal` stands in for its empty content.
        refusal_fills_content=v >= (0, 35),
        # System text loses a first line that starts with x-anthropic-billing-header.
        strips_billing_header=v >= (0, 32),
        # If the template never names that role. System messages are then merged at the front.
        developer_becomes_system=v >= (0, 24),
        drops_empty_tool_calls=v >= (0, 13),
        # Arguments that are "", "null", or anything but a JSON object, become {}.
        forgives_empty_arguments=v >= (0, 12),
        forgives_null_arguments=v >= (0, 24),
        forgives_bad_arguments=v >= (0, 30),
        # `strict` and `defer_loading` have a fixed place, and go if they are null.
        knows_tool_options=v >= (0, 24),
        # Unknown keys of a tool go, where before they followed the known ones.
        drops_tool_extras=v >= (0, 28),
        # add_generation_prompt and its like win over chat_template_kwargs, and nulls are dropped.
        fields_beat_kwargs=v >= (0, 16),
        passes_reasoning_effort=v >= (0, 16),
        effort_enables_thinking=v >= (0, 24),
        sees_content_variable=v >= (0, 24),
        sees_macro_parameters=v >= (0, 30),
        sees_namespaces=v >= (0, 35),
    )


@lru_cache(maxsize=8)
def release_of(version: str | None) -> tuple[int, int]:
    """Builds from source say "dev" or "0.1.dev1+g..." when they lack tags, and are taken as new."""
    match = re.match(r"v?(\d{1,4})\.(\d{1,4})", version or "")
    release = (int(match[1]), int(match[2])) if match else NEWEST
    return NEWEST if release <= (0, 1) else release
