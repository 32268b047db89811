"""The table that says of each sampled turn whether it carries loss, and if not, why.

A turn is tested against `VERDICTS` from the top. The first verdict that applies, and that the
options do not turn off, takes the turn's loss and gives the reason. Nothing else may take loss from
a turn. docs/training.md has the same table in words.

A new verdict is one entry here. Its metrics, its warning, its line in an `UntrainableError` and its
explanation in `show`, `view` and `report` all come from that entry.
"""

from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import NamedTuple

from rollfit.core.record import Note
from rollfit.training.options import ConversationKind
from rollfit.training.samples.experts import name_of
from rollfit.training.samples.facts import RolloutFacts
from rollfit.training.samples.turns import Turn, has_other_sampling, is_cut

TurnTest = Callable[[Turn, RolloutFacts], bool]


@dataclass(frozen=True)
class Verdict:
    """One reason for which sampled tokens carry no loss."""

    reason: str  # its name in metrics and errors
    _: KW_ONLY
    meaning: str  # completes "This reply carries no loss, because ..."
    remedy: str  # what the user can do about it
    # None for a verdict that is given later, when rows, groups or a trainer's layout are built.
    applies: TurnTest | None = None
    # The field of BatchOptions that turns the verdict off with "keep". While the user has not set
    # it, a batch that loses over half of its tokens to this verdict raises: see checks.py.
    option: str | None = None
    # Whether the options leave the verdict on, where that is more than `option != "keep"`.
    is_on: TurnTest | None = None
    in_row: bool = False  # the turn stays in its row as context; otherwise it is left out
    is_drop: bool = True  # a rollout that loses all its loss to it counts toward the drop rate
    at_stake: bool = True  # False for tokens that were never candidates for training

    @property
    def is_optional(self) -> bool:
        return self.option is not None or self.is_on is not None

    def masks(self, turn: Turn, facts: RolloutFacts) -> bool:
        """Whether the options let it take the loss from a turn to which it applies."""
        if self.is_on is not None:
            return self.is_on(turn, facts)
        return self.option is None or getattr(facts.options, self.option) != "keep"


def _has_note(note: Note) -> TurnTest:
    return lambda turn, _: note in turn.call.notes


def _is_in_conversation(kind: ConversationKind) -> TurnTest:
    def applies(turn: Turn, facts: RolloutFacts) -> bool:
        conversation = facts.conversation_at.get(turn.position)
        return conversation is not None and conversation.kind == kind

    return applies


def _is_not_selected(turn: Turn, facts: RolloutFacts) -> bool:
    conversation = facts.conversation_at.get(turn.position)
    return conversation is not None and not conversation.is_selected


def _has_unknown_token(turn: Turn, facts: RolloutFacts) -> bool:
    size = facts.options.vocab_size
    is_past_the_end = size is not None and turn.highest_id >= size
    return is_past_the_end or turn.lowest_id < 0 or "unknown_token" in turn.call.notes


def _has_other_media(turn: Turn, _: RolloutFacts) -> bool:
    """Anything but image files whose places in the prompt are known."""
    call = turn.call
    # A record places all of its images or none, so the last one tells.
    are_placed = bool(call.images) and call.images[-1].start is not None
    return "saw_media" in call.notes and not (are_placed and len(call.images) == len(call.media))


def _lacks_routes(turn: Turn, facts: RolloutFacts) -> bool:
    return facts.trajectory.asked_for_routes and name_of(turn) not in facts.trajectory.routes


def _saw_cut_task(turn: Turn, facts: RolloutFacts) -> bool:
    if facts.options.cut_tasks == "mask_rollout":
        return facts.saw_cut_task
    return turn.call.task_cut


def _is_stale(turn: Turn, facts: RolloutFacts) -> bool:
    allowed = facts.options.max_staleness or 0
    return turn.staleness(facts.weight_version) > allowed


VERDICTS = (
    # The turn is not the policy's reply to its agent.
    Verdict(
        "judge",
        meaning="it is a judge's call, or validation in a training rollout",
        remedy="call the rollout's base URL for the turns that are to be trained on",
        applies=lambda turn, facts: not facts.trajectory.is_agents(turn.position),
        is_drop=False,
        at_stake=False,
    ),
    Verdict(
        "superseded",
        meaning="the agent's SDK sent the call again",
        remedy="raise the agent's own timeout, so that its SDK sends less again",
        applies=lambda turn, facts: turn.position in facts.trajectory.superseded,
        is_drop=False,
        at_stake=False,
    ),
    Verdict(
        "fragment",
        meaning="the call was dropped",
        remedy="see which calls were dropped in `rollfit report`",
        applies=lambda turn, _: turn.call.is_drop,
        is_drop=False,
        at_stake=False,
    ),
    Verdict(
        "other_model",
        meaning="it is not the policy's",
        remedy='name the policy with model=, or train on every model with other_models="keep"',
        applies=lambda turn, facts: turn.position in facts.other_models,
        option="other_models",
    ),
    # Its rollout is in no group.
    Verdict(
        "cancelled",
        meaning="the trainer cancelled the rollout",
        remedy="let more rollouts end before the rest are cancelled",
        applies=lambda _, facts: facts.is_cancelled,
        is_drop=False,
        at_stake=False,
    ),
    Verdict(
        "server_fault",
        meaning="a fault of the server ended the rollout",
        remedy='see the drops in `rollfit report`, or set server_faults="keep"',
        applies=lambda _, facts: facts.server_fault,
        is_on=lambda _, facts: facts.options.server_faults != "keep",
        is_drop=False,  # the rollout is counted under the fault's own reason, such as `aborted`
        at_stake=False,
    ),
    Verdict(
        "environment_fault",
        meaning="a fault of the environment ended the rollout",
        remedy="mend the environment, or whatever play does before its first call",
        applies=lambda _, facts: facts.environment_fault,
        at_stake=False,
    ),
    Verdict(
        "no_reward",
        meaning="the rollout has no reward",
        remedy="finish each rollout with a reward, or set failure_reward to a number",
        applies=lambda _, facts: facts.reward is None,
        at_stake=False,
    ),
    # No row can hold it. Even masked, an unknown id or a missing image breaks the forward pass.
    Verdict(
        "ids_missing",
        meaning="the ids of its prompt or its reply are missing",
        remedy="use vLLM 0.10.2 or SGLang 0.5.17, or later, with nothing in between that strips "
        "token ids",
        applies=lambda turn, _: turn.end is None,
    ),
    Verdict(
        "unknown_token",
        meaning="it has an id that the vocabulary lacks",
        remedy="check that the server, the gateway and the trainer have one vocabulary, or set "
        'unknown_tokens="keep"',
        applies=_has_unknown_token,
        option="unknown_tokens",
        # No vocabulary has a negative id, so "keep" does not cover one.
        is_on=lambda turn, facts: facts.options.unknown_tokens != "keep" or turn.lowest_id < 0,
    ),
    Verdict(
        "stray_pad",
        meaning="its prompt or its reply has the id of an image or a video, with nothing behind it",
        remedy="keep texts such as <|image_pad|> out of messages; if the model samples that id, "
        "check its weights",
        applies=_has_note("stray_pad"),
    ),
    Verdict(
        "linked_image",
        meaning="an image in its prompt was a link, which rollfit never fetches",
        remedy="let the agent send each image as a data URL",
        applies=_has_note("linked_image"),
    ),
    Verdict(
        "altered_image",
        meaning="the server may have decoded, resized or ordered its images unlike the trainer",
        remedy="give mm_processor_kwargs and the like to the server and the trainer, and not to a "
        "call; for rotated or transparent images, use vLLM 0.24 or later; on SGLang, send tool "
        "results in the order of their calls",
        applies=_has_note("altered_image"),
    ),
    Verdict(
        "other_media",
        meaning="its prompt had audio, video or an image that no row holds",
        remedy="send only images, and give the gateway a --tokenizer with the model's config.json; "
        'if the trainer supplies the media itself, set media="keep"',
        applies=_has_other_media,
        is_on=lambda _, facts: facts.options.media == "images",
    ),
    Verdict(
        "saw_media",
        meaning="its prompt had an image, audio or video",
        remedy='if the trainer gives the model row.images and any other media, set media="keep"',
        applies=_has_note("saw_media"),
        option="media",
        is_on=lambda _, facts: facts.options.media in (None, "mask"),
    ),
    Verdict(
        "image_lost",
        meaning="the store has lost an image of its prompt",
        remedy="check the disk of the gateway's store",
        applies=lambda turn, facts: turn.position in facts.trajectory.lacking_images,
    ),
    Verdict(
        "routes_missing",
        meaning="the routed experts of some of its tokens are missing",
        remedy="serve a mixture of experts on vLLM with --enable-return-routed-experts, or do "
        "without --routed-experts",
        applies=_lacks_routes,
    ),
    # The trainer did not ask for its conversation.
    Verdict(
        "simulated_user",
        meaning="it is one side of a dialogue that the policy held with itself",
        remedy="two conversations answer each other: call the simulated user at its rollout's "
        'judge_url, or train on both sides with conversations="all"',
        applies=lambda turn, facts: turn.position in facts.dialogue,
        option="conversations",
        is_on=lambda _, facts: facts.options.conversations is None,
    ),
    Verdict(
        "side_conversation",
        meaning="the trainer did not ask for side conversations",
        remedy='set conversations="all"',
        applies=_is_in_conversation("side"),
        is_on=_is_not_selected,
        is_drop=False,
    ),
    Verdict(
        "abandoned",
        meaning="the agent rejected it, and the trainer did not ask for such replies",
        remedy='set conversations="all"',
        applies=_is_in_conversation("abandoned"),
        is_on=_is_not_selected,
        is_drop=False,
    ),
    Verdict(
        "not_selected",
        meaning="the trainer's predicate refused its conversation",
        remedy="let the predicate in conversations= keep main conversations",
        applies=_is_not_selected,
        is_drop=False,
    ),
    # It stays in its row, but only as context for later turns.
    Verdict(
        "task_cut",
        meaning="the task was cut in its prompt",
        remedy="raise --max-prompt-tokens and the window, or filter out the longest tasks, or set "
        'cut_tasks="keep"',
        applies=_saw_cut_task,
        option="cut_tasks",
        in_row=True,
    ),
    Verdict(
        "reply_cut",
        meaning="it ran into a token limit",
        remedy='raise the reply\'s token limit, or set cut_replies="keep"',
        applies=lambda turn, _: is_cut(turn.choice),
        is_on=lambda _, facts: facts.options.cut_replies == "mask",
        in_row=True,
        is_drop=False,
    ),
    Verdict(
        "rollout_cut",
        meaning="its rollout ended on a token limit",
        remedy='raise the limits of prompts and replies, or set cut_rollouts="keep"',
        applies=lambda _, facts: facts.is_cut and facts.options.cut_rollouts == "mask",
        in_row=True,
        is_drop=False,
    ),
    Verdict(
        "logprobs_missing",  # made-up logprobs would become made-up importance weights
        meaning="it lacks a logprob for some token",
        remedy="let logprobs through from the server, or build the batch without logprobs "
        "(logprobs=False)",
        applies=lambda turn, _: turn.logprobs is None,
        is_on=lambda _, facts: facts.options.logprobs,
        in_row=True,
    ),
    Verdict(
        "impossible_logprobs",
        meaning="it has a logprob that no sampled token can have",
        remedy='check the weights, or set impossible_logprobs="keep"',
        applies=lambda turn, _: turn.has_impossible_logprob,
        option="impossible_logprobs",
        in_row=True,
    ),
    Verdict(
        "restarted_replica",
        meaning="its server had restarted, and lost the trainer's weights",
        remedy="give a server that restarts the trainer's weights, and resume; if it loads them by "
        'itself, set restarted_replicas="keep"',
        applies=_has_note("restarted_replica"),
        option="restarted_replicas",
        in_row=True,
    ),
    Verdict(
        "forced_tokens",
        meaning="a grammar or a budget chose some of its tokens",
        remedy='let the agent sample freely, or set forced_tokens="keep"',
        applies=_has_note("forced_tokens"),
        option="forced_tokens",
        in_row=True,
        is_drop=False,
    ),
    Verdict(
        "other_sampling",
        meaning="it was not sampled as the trainer assumes",
        remedy="pin the trainer's sampling on each rollout, or give the batch the agents' as "
        'sampling=, or set other_sampling="keep"',
        applies=lambda turn, facts: has_other_sampling(turn.call, facts.sampling),
        option="other_sampling",
        in_row=True,
        is_drop=False,
    ),
    Verdict(
        "raw_logprobs",
        meaning="its logprobs are from before its sampling was applied",
        remedy="start vLLM with --logprobs-mode processed_logprobs, or SGLang without "
        'SGLANG_RETURN_ORIGINAL_LOGPROB; if no loss reads the logprobs, set raw_logprobs="keep"',
        applies=lambda turn, facts: facts.options.logprobs and "raw_logprobs" in turn.call.notes,
        option="raw_logprobs",
        in_row=True,
        is_drop=False,
    ),
    Verdict(
        "stale_weights",
        meaning="its weights were too many versions behind",
        remedy="raise max_staleness (or verl's max_off_policy_threshold), or let fewer rollouts "
        "span a weight update",
        applies=_is_stale,
        is_on=lambda _, facts: facts.options.max_staleness is not None,
        in_row=True,
        is_drop=False,
    ),
    # These are given later: by scoring.py, rows.py, sample.py and a trainer's layout, in turn.
    Verdict(
        "resent",
        meaning="a pause aborted it, and its call was sent again whole",
        remedy="start vLLM with --middleware rollfit.middleware.Middleware, so that such a reply "
        "goes on, or have the server suspend its calls for an update",
        is_drop=False,
        at_stake=False,
    ),
    Verdict(
        "past_stop",
        meaning="the agent never got these tokens: they follow a stop string, or its one call",
        remedy="upgrade a server whose ids run on behind a stop string, or allow parallel calls",
        is_drop=False,
    ),
    Verdict(
        "too_wide",
        meaning="it is longer than the batch's rows",
        remedy="raise max_prompt_tokens and max_response_tokens to no less than the gateway's "
        "--max-prompt-tokens and --max-response-tokens",
    ),
    Verdict(
        "equal_rewards",
        meaning="all the rewards of its group are equal",
        remedy='use tasks that the policy solves only at times, or set equal_rewards="keep"',
        is_drop=False,
    ),
    Verdict(
        "row_left_out",
        meaning="its row did not reach the trainer",
        remedy="under TRL, which takes one row a rollout, use EveryRowTrainer or see "
        "rollfit/prefix_breaks/ for why there are more; under verl, these are the surplus groups "
        "of filter_groups",
        is_drop=False,
    ),
)
BY_REASON = {verdict.reason: verdict for verdict in VERDICTS}

# A rollout's reason can also be what ended it, which is no verdict on any turn: the `drop_reason`
# of one of its calls, an outage, or that it made no call.
_CHECK_UPSTREAM = "check the upstream's health and log"
ENDING_REMEDIES = {
    "prompt_too_long": "raise --max-prompt-tokens and the window, or shorten the system prompt "
    "and tool schemas",
    "bad_request": "fix the agent's request; each call's record holds the server's message",
    "over_limit": "end the agent sooner, or raise max_calls or max_sampled_tokens",
    "misconfigured": "start the server with the flag that the gateway's log names",
    "upstream_error": _CHECK_UPSTREAM,
    "bad_output": _CHECK_UPSTREAM,
    "aborted": "pause the gateway before updating weights or stopping it, so that the calls in "
    "flight can end",
    "gateway_full": "raise --max-in-flight or --max-body-bytes, as the call's record says, or add "
    "a sidecar",
    "gateway_fault": "rollfit itself failed; see the cause in the gateway's log",
    "timeout": "raise --timeout, or lower the load",
    "disconnected": "raise the agent's own timeout, lower the load, or pause for less time",
    "outage": "the gateway stopped, stood still or could not write its store, or a server hung; "
    "see the gateway's log",
    "no_calls": "give each agent its rollout's base URL, and finish it under the same ids",
}
# The reasons of a rollout that count toward the drop rate. What the user chose does not.
DROP_REASONS = (
    *(reason for reason in ENDING_REMEDIES if reason != "over_limit"),
    *(verdict.reason for verdict in VERDICTS if verdict.is_drop),
)


def remedy_for(reason: str) -> str:
    """What the user can do about a verdict, or about what ended a rollout."""
    if reason in BY_REASON:
        return BY_REASON[reason].remedy
    return ENDING_REMEDIES.get(reason, "see `rollfit report`")


class Ruling(NamedTuple):
    verdict: Verdict | None  # the one that takes the turn's loss; None if it carries loss
    found: list[Verdict]  # all that apply, including those that the options turn off


def rule_on(turn: Turn, facts: RolloutFacts, table: Sequence[Verdict] = VERDICTS) -> Ruling:
    found = [verdict for verdict in table if verdict.applies and verdict.applies(turn, facts)]
    first = next((verdict for verdict in found if verdict.masks(turn, facts)), None)
    return Ruling(first, found)
