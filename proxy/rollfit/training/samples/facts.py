"""The facts about a rollout that its verdicts rest on: whose its calls are, and how it ended."""

from collections.abc import Sequence
from dataclasses import dataclass

from rollfit.core.wire import Json
from rollfit.training.options import LOWEST, BatchOptions, trainers_sampling
from rollfit.training.samples.conversations import ConversationFacts, conversations_of
from rollfit.training.samples.faults import (
    ended_in_outage,
    judges_fault_of,
    refusal_of,
    server_fault_of,
)
from rollfit.training.samples.policy import Policy, dialogue_in, grades_in
from rollfit.training.samples.trajectory import Trajectory
from rollfit.training.samples.turns import is_cut, versions_of


@dataclass(frozen=True, eq=False)
class RolloutFacts:
    trajectory: Trajectory
    options: BatchOptions
    other_models: frozenset[int]  # the positions of calls to another model than the policy
    dialogue: frozenset[int]  # the positions of calls in which the policy talks to itself
    conversations: list[ConversationFacts]
    conversation_at: dict[int, ConversationFacts]  # by position, for the policy's calls
    reward: float | None  # its own, or the one that an option gives it
    given_reward: str | None  # the name of that option
    refusal: str | None  # what ended it, if not its agent: a drop reason, an outage or its `ending`
    server_fault: bool  # that ending was nothing that the policy could have caused
    saw_cut_task: bool
    is_cut: bool  # its main conversation ended on a cut reply, or a prompt did not fit
    sampling: Json | None  # the trainer's, if it is known
    weight_version: int | None  # the trainer's, else its run's newest in the batch

    @property
    def is_cancelled(self) -> bool:
        return self.trajectory.rollout.ending == "cancelled"

    @property
    def environment_fault(self) -> bool:
        return self.trajectory.rollout.ending == "environment_fault"


def facts_of_batch(trajectories: Sequence[Trajectory], options: BatchOptions) -> list[RolloutFacts]:
    """The facts of each rollout. The policy and the newest weights are found across them all."""
    policy = Policy(trajectories, options.model)
    others = {trajectory: policy.others_in(trajectory) for trajectory in trajectories}
    newest: dict[str | None, int] = {}
    for trajectory in trajectories:
        run = trajectory.rollout.run
        for position in trajectory.live():
            for version in versions_of(trajectory.calls[position]):
                if version is not None:
                    newest[run] = max(newest.get(run, 0), version)
    return [
        facts_of(trajectory, options, others[trajectory], newest.get(trajectory.rollout.run))
        for trajectory in trajectories
    ]


def facts_of(
    trajectory: Trajectory,
    options: BatchOptions,
    others: frozenset[int],
    newest_version: int | None,
) -> RolloutFacts:
    """The facts of one rollout. `others` are the positions of its calls to other models."""
    others |= grades_in(trajectory)
    own = trajectory.live()
    if options.other_models != "keep":
        own = [position for position in own if position not in others]
    conversations = conversations_of(trajectory, own, options)
    conversation_at = {
        position: conversation
        for conversation in conversations
        for position in conversation.positions
    }

    main = [at for at in own if conversation_at[at].kind == "main"]
    fault = server_fault_of(trajectory, own, main) or judges_fault_of(trajectory)
    in_outage = ended_in_outage(trajectory, own)
    ending = trajectory.rollout.ending
    is_cancelled = ending == "cancelled"
    server_fault = not is_cancelled and (in_outage or fault is not None)
    refusal: str | None
    if is_cancelled:
        refusal = "cancelled"
    elif in_outage:
        refusal = "outage"
    elif fault is not None:
        refusal = fault.drop_reason
    else:
        refusal = ending or _refusal(trajectory, own, conversation_at)

    reward = trajectory.rollout.reward
    given = None
    if ending is not None:
        reward = None
    elif reward is None and not server_fault:
        reward, given = _for_a_death(refusal, options)

    served = [trajectory.calls[at] for at in own if not trajectory.calls[at].is_drop]
    return RolloutFacts(
        trajectory=trajectory,
        options=options,
        other_models=others,
        dialogue=dialogue_in(trajectory, own),
        conversations=conversations,
        conversation_at=conversation_at,
        reward=reward,
        given_reward=given,
        refusal=refusal,
        server_fault=server_fault,
        saw_cut_task=any(call.task_cut for call in served),
        is_cut=refusal == "prompt_too_long" or _ends_on_a_cut_reply(trajectory, main),
        sampling=trainers_sampling(options),
        weight_version=newest_version if options.weight_version is None else options.weight_version,
    )


def _ends_on_a_cut_reply(trajectory: Trajectory, main: Sequence[int]) -> bool:
    served = [trajectory.calls[at] for at in main if not trajectory.calls[at].is_drop]
    return bool(served) and any(map(is_cut, served[-1].choices))


def _for_a_death(refusal: str | None, options: BatchOptions) -> tuple[float | None, str | None]:
    """The reward of an agent that died without one, and the option that gives it."""
    if refusal == "prompt_too_long" and options.overflow_reward is not None:
        return options.overflow_reward, "overflow_reward"
    if options.failure_reward is None:
        return None, None
    if options.failure_reward == LOWEST:
        return 0.0, "failure_reward"  # until the whole step is known: see `with_lowest_rewards`
    return float(options.failure_reward), "failure_reward"


def _refusal(
    trajectory: Trajectory, own: Sequence[int], conversation_at: dict[int, ConversationFacts]
) -> str | None:
    """The drop reason of the call that ended the rollout, if one did."""
    if not own:
        return refusal_of([trajectory.calls[at] for at in trajectory.live()])
    calls = []
    for position in own:
        call = trajectory.calls[position]
        is_side_error = (
            conversation_at[position].kind == "side" and call.is_drop and not call.placeholder
        )
        # An agent that went on to earn a reward has got over such an error.
        if not is_side_error or trajectory.rollout.reward is None:
            calls.append(call)
    return refusal_of(calls)
