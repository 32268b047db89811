"""What a plug-in reads from its trainer's configuration."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Job:
    run: str  # the trainer's name for the job
    model: str  # as the servers list it
    upstreams: tuple[str, ...]  # empty leaves running gateways with the servers that they have
    tokenizer: str | None = None
    window: int | None = None
    # The caps of one call.
    max_prompt_tokens: int | None = None
    max_response_tokens: int | None = None
    # The widths of one row. A merged row's response holds all its later turns.
    prompt_width: int
    response_width: int
    pad_token_id: int = 0
    normalize_std: bool = True  # its advantages are divided by their group's spread
    uses_logprobs: bool = True  # the server's enter its loss
