"""The record of a call, and of a finished rollout: what the store keeps and the API returns."""

from collections.abc import Sequence
from typing import Any, Literal

from msgspec import Struct, field

LARGEST_REWARD = 3.4028234663852886e38  # a batch holds rewards as float32
PROBE_METADATA = {"probe": True}  # of the rollout in which a plug-in first tries its servers

Colour = tuple[int, int, int]  # red, green and blue, from 0 to 255
WHITE = (255, 255, 255)

Outcome = Literal["passed", "clamped", "truncated", "dropped"]
DropReason = Literal[
    "prompt_too_long",
    "bad_request",
    "over_limit",
    "misconfigured",
    "upstream_error",
    "timeout",
    "aborted",
    "disconnected",
    "bad_output",
    "gateway_full",
    "gateway_fault",
]
CutBy = Literal["request", "response_cap", "window", "server"]
Mode = Literal["train", "val", "judge"]  # of a call
CountedBy = Literal["local", "server"]
RolloutMode = Literal["train", "val"]
# Why a rollout is in no group, where only the trainer's side can know.
RolloutEnding = Literal[
    "cancelled",  # by the trainer, before its agent was done
    "environment_fault",  # such as a sandbox that failed, in which the policy had no part
]
Note = Literal[
    "uncounted",  # neither a tokenizer nor the server could count the prompt
    "count_mismatch",  # our count differed from the reply's usage
    "count_is_lower_bound",  # `prompt_tokens_original`, of a prompt far too long to count whole
    "first_turn_too_long",  # the prompt was over the budget before it had any history
    "first_call_dropped",  # refused before its rollout had any real turn
    "refitted",  # upstream reported an overflow, and the call was fitted and sent again
    "rerun",  # sent again after a pause, a lost connection, or a reply with no tokens
    "continued",  # a pause aborted its reply, which then went on from its tokens
    "repeated_prompt",  # cut to the same prompt as an earlier call of its rollout
    "prompt_ids_missing",
    "reply_ids_missing",
    "logprobs_missing",
    "routes_missing",  # under --routed-experts
    "spans_update",  # the weights were updated while it was generating, or may have been
    "saw_media",  # its forwarded prompt had an image, audio or video
    "linked_image",  # one of its images was no file, so the store lacks it
    "altered_image",  # the server may have decoded, resized or ordered its images unlike a trainer
    "stray_pad",  # its prompt or its reply has an image's or a video's id, with nothing behind it
    "uuid_left_out",  # an image's `uuid` was not forwarded, since its file was
    "forced_tokens",  # a grammar or a budget chose some of the reply's tokens
    "unknown_token",  # its reply has an id that the tokenizer's vocabulary lacks
    "user_text_cut",  # a user message outside the task was removed or shortened
    "tools_adapted",  # a kind of tool that chat lacks was offered as a plain function
    "tools_left_out",  # a tool that only a provider can run was not offered
    "field_left_out",  # a field that asks for what cannot be served was ignored
    "grammar_left_out",  # under a pin, `strict` or `parallel_tool_calls: false` was not forwarded
    "system_folded",  # a late system message was moved to where the template accepts it
    "effort_left_out",  # the template does not know the reasoning effort that was asked for
    "model_replaced",  # the opened rollout's model was called in place of the agent's
    "quotes_answer",  # its prompt has the last answer that its rollout got under another name
    "raw_logprobs",  # the server reports logprobs from before this call's sampling was applied
    "restarted_replica",  # its server has restarted since the trainer last resumed
]
# Whether a later turn's prompt begins with its parent's ids, and if not, who changed them.
Prefix = Literal["kept", "cut", "changed"]
PromptSource = Literal["extended", "rendered"]
# Why a prompt was rendered from its messages under token-in.
RenderReason = Literal[
    "first_turn",  # it holds no reply
    "no_rollout",
    "judge",
    "unsupported_server",  # too old, or found to ignore or refuse ids
    "unsupported_request",  # media, a prefill, or a field that ids would defeat
    "no_template",  # there is none here, or it has proved not to be the server's
    "unknown_history",  # no remembered call had these messages, tools and template variables
    "reply_changed",  # one had, but it sampled no such reply
    "reply_unusable",  # its ids are missing, or are not all in the text that the agent has
    "template_differs",  # the template does more than add the new messages at the end
    "template_drops_reasoning",  # which the ids hold
    "too_long",  # the extended prompt did not fit
    "task_cut",  # in the prompt that it would have extended
    "ids_refused",  # they were sent, and upstream answered 400
    "ids_ignored",  # they were sent, and upstream ran another prompt
]

AGENT_FAULTS: frozenset[DropReason] = frozenset({"prompt_too_long", "bad_request", "over_limit"})


class Segment(Struct, frozen=True):
    """A stretch of a reply that one version of the weights sampled."""

    tokens: int
    weight_version: str | int | None  # None if it is not known


class Routes(Struct, frozen=True):
    """Where the routed experts of a choice's prompt and reply are: see episode/experts.py."""

    file: str  # the SHA-256 of a .npy file of (tokens, layers, top-k), by which the store has it
    start: int = 0  # the token at which the file begins. It ends before the reply's last
    base: tuple[str, int] | None = None  # the call's id and the choice with the tokens before that


class Choice(Struct, frozen=True, kw_only=True):
    """One sample. Ids and logprobs are the server's, and None where it gave none."""

    index: int = 0
    token_ids: list[int] | None = None
    logprobs: list[float] | None = None
    segments: list[Segment] = []  # of its ids, in order; only with the note `spans_update`
    finish_reason: str | None = None
    cut_by: CutBy | None = None
    tokens_past_stop: int = 0  # the last ids: behind a stop string, or behind its only call
    text: str | None = None
    reasoning: str | None = None
    tool_calls: list[Any] | None = None
    routes: Routes | None = None  # only of a training call, under --routed-experts
    # Set only in a completions call with several prompts, where it overrides the call's.
    prompt_token_ids: list[int] | None = None


class Image(Struct, frozen=True):
    """An image in a forwarded prompt."""

    file: str  # the SHA-256 of its bytes, in hex, by which the store has them
    start: int | None = None  # of the ids that stand for it in the prompt; None if not known
    tokens: int = 0  # how many those are
    # The engine turned it upright by its EXIF, and put what is transparent on this colour.
    # None: it dropped the alpha channel.
    background: Colour | None = WHITE


class Cut(Struct, frozen=True, kw_only=True):
    """What truncation did. Numbers are positions in the request's `messages` (or prompt list)."""

    removed: list[tuple[int, int]] = []  # half-open ranges of messages left out
    replaced: list[int] = []  # tool results and replies replaced by the marker
    shortened: list[int] = []  # messages that lost the middle of a text
    lost_images: list[int] = []  # messages that stay, with the marker for some of their images


class Task(Struct, frozen=True, array_like=True):
    """The user messages with which a call's conversation began."""

    user_messages: int  # how many
    digest: int


class Lineage(Struct, frozen=True, array_like=True):
    """Digests of a request: see episode/lineage.py. Each is 0 if it has no such part."""

    system: int = 0  # the leading system messages
    tools: int = 0
    opening: int = 0  # the first user message
    messages: int = 0  # how many follow the system prompt
    last: int = 0  # the last exchange; before there is one, all that follows the system prompt
    before_last: int = 0  # what `last` was one exchange earlier
    reply: int = 0  # the last assistant message, as `ReplyMarks.whole`
    reply_start: int = 0  # and as `ReplyMarks.start`


class Link(Struct, frozen=True, kw_only=True):
    """A call's place in the tree of its episode. Other calls are named by their position."""

    position: int  # among the episode's calls, in the order of the record, from 0
    parent: int | None = None  # the call that it builds on
    has_reply: bool = False  # its request holds the parent's reply
    kept: int = 0  # how many leading ids of the parent's prompt and reply its own prompt has
    repeats: int | None = None  # the first call with the same history
    thread: int | None = None  # the first call of its conversation; None if nothing tells
    setup: int = 0  # the first call with its system prompt and its tools


class Timing(Struct, frozen=True, kw_only=True):
    """Seconds. `total` ends where the record is handed to the store."""

    started_at: float = 0.0  # Unix time
    started: float | None = None  # on the machine's steady clock, which is never set back
    total: float = 0.0
    upstream: float = 0.0
    paused: float = 0.0
    overhead: float = 0.0  # total, less upstream and paused
    first_token: float | None = None  # streams only


class Call(Struct, frozen=True, kw_only=True):
    """One request from an agent. Written once and never changed.

    A dropped call is never a sample: its ids, if any, are a placeholder's or a fragment.
    """

    id: str
    rollout_id: str | None = None
    attempt_id: str | None = None
    mode: Mode = "train"
    api: str = "chat"
    stream: bool = False
    model: str | None = None
    model_requested: str | None = None  # the agent's name, with the note `model_replaced`
    base_model: str | None = None  # what the server loaded for `model`; of an adapter, its base
    is_adapter: bool = False
    weight_version: str | int | None = None  # in force when its reply was first asked for
    weight_version_at_end: str | int | None = None  # only with the note `spans_update`
    cache_salt: str | None = None  # the gateway's, without the agent's own
    sampling: dict[str, Any] | None = None  # the fields that were forwarded
    sampling_pinned: bool = False
    # What the server uses for a field that is left out, where that is not neutral. None: not known.
    default_sampling: dict[str, Any] | None = None
    retry_of: str | None = None
    response_id: str | None = None  # the `id` of the chat or completions reply
    upstream: str | None = None
    status: int = 200  # as sent to the agent; 499 if it left first

    outcome: Outcome = "passed"
    is_drop: bool = False
    drop_reason: DropReason | None = None
    message: str | None = None  # the cause of a drop
    placeholder: bool = False
    task_cut: bool = False
    cut: Cut | None = None
    notes: list[Note] = []

    window: int | None = None
    prompt_cap: int | None = None
    response_cap: int | None = None
    counted_by: CountedBy | None = None
    prompt_source: PromptSource | None = None  # of a chat that was sent under token-in
    rendered_because: RenderReason | None = None
    prompt_tokens_original: int | None = None
    prompt_tokens: int | None = None  # as forwarded; None if nothing was
    reply_tokens: int = 0
    wasted_tokens: int = 0  # of earlier replies, which were given up when it was sent again whole
    max_tokens_requested: int | None = None
    max_tokens: int | None = None
    # Characters of the prompt as asked, by source: a role, `tool:<name>`, or `tool schemas`.
    prompt_chars: dict[str, int] = {}
    media: Sequence[int] = []  # a digest of each image, sound or video that was forwarded, in order
    images: Sequence[Image] = []  # those of them that came as files, in order
    task: Task | None = None
    lineage: Lineage | None = None
    link: Link | None = None  # None for a judge, with no rollout id, and in older records

    prompt_token_ids: list[int] | None = None
    choices: list[Choice] = []
    timing: Timing = field(default_factory=Timing)
    request: dict[str, Any] | None = None  # as asked, with --store-text only
    discarded: bool = False  # with its rollout, by the time that it was read


class Opening(Struct, frozen=True, kw_only=True):
    """What the trainer decided about a rollout before its first call."""

    rollout_id: str
    run: str | None = None
    step: int | None = None
    group_id: str | None = None
    task_id: str | None = None
    mode: RolloutMode = "train"
    model: str | None = None
    sampling: dict[str, Any] | None = None
    max_calls: int | None = None
    max_sampled_tokens: int | None = None
    metadata: dict[str, Any] = {}
    # The gateway's own, as the rollout was opened:
    at: float = 0.0  # Unix time
    outages: int = 0  # that its store had seen
    pause_clock: float = 0.0  # the seconds for which the run had been paused in all


class Progress(Struct, frozen=True, kw_only=True):
    """How an opened rollout has fared so far, for whoever plays it."""

    paused_seconds: float = 0.0  # for which its run was paused, or its gateway was not ready
    has_called: bool = False  # a call of the policy has arrived, even if it has not ended
    has_trouble: bool = False  # a call was dropped, or it was finished across an outage


class Rollout(Struct, frozen=True, kw_only=True):
    """One finished attempt, with the calls that were recorded before it finished, oldest first."""

    rollout_id: str
    attempt_id: str | None = None
    group_id: str | None = None
    step: int | None = None
    reward: float | None = None
    finished_at: float = 0.0
    calls: list[Call] = []

    run: str | None = None
    task_id: str | None = None  # the same in every step that plays this task
    mode: RolloutMode | None = None  # as the trainer stated it; without that, its calls tell
    model: str | None = None  # as it was opened
    sampling: dict[str, Any] | None = None  # its own pin
    scores: dict[str, float] = {}
    turn_rewards: list[float | None] = []  # by the turn's place in the rollout
    metadata: dict[str, Any] = {}
    opened_at: float | None = None
    ending: RolloutEnding | None = None  # None: its agent returned, or died
    calls_before_outage: int | None = None  # the latest of the gateway's that it was open across
    discarded_at: float | None = None
    late_calls: int = 0  # for training, recorded after its finish, by the time that it was read
    # Set by whoever reads it, if its calls name files: its gateway's URL, or its store's path.
    files_at: str | None = None
    lost_files: list[str] = []  # the SHA-256 of each that the store then lacked
