"""Where a rollout's calls stand: whose they are, in which conversation, and how it all ended."""

from collections.abc import Sequence
from dataclasses import dataclass

from rollfit.core.wire import Json
from rollfit.training.options import LOWEST, BatchOptions, trainers_sampling
from rollfit.training.samples.conversations import Strand, strands_of
from rollfit.training.samples.episodes import Episode
from rollfit.training.samples.faults import ended_in_outage, refusal_of, server_fault_of
from rollfit.training.samples.policy import Policy
from rollfit.training.samples.roles import dialogue_in, grades_in
from rollfit.training.samples.turns import versions_of


@dataclass(frozen=True, eq=False)
class Standing:
    episode: Episode
    options: BatchOptions
    other_models: frozenset[int]  # the positions of calls to them
    dialogue: frozenset[int]  # and of those in which the policy talks to itself
    strands: list[Strand]
    strand_at: dict[int, Strand]  # by position, for the calls that count as the policy's
    reward: float | None  # its own, or the one that an option gives it
    given_reward: str | None  # that option
    refusal: str | None
    server_fault: bool
    saw_cut_task: bool
    sampling: Json | None  # the trainer's, if it is known
    weight_version: int | None  # the trainer's, else its run's newest in the batch

    @property
    def is_cancelled(self) -> bool:
        return self.episode.rollout.ending == "cancelled"


def standings_of(episodes: Sequence[Episode], options: BatchOptions) -> list[Standing]:
    """Of all rollouts at once, since the policy and the newest weights are the whole batch's."""
    policy = Policy(episodes, options.model)
    others = {episode: policy.others_in(episode) for episode in episodes}
    newest: dict[str | None, int] = {}
    for episode in episodes:
        run = episode.rollout.run
        for position in episode.live():
            for version in versions_of(episode.calls[position]):
                if version is not None:
                    newest[run] = max(newest.get(run, 0), version)
    return [
        standing_of(episode, options, others[episode], newest.get(episode.rollout.run))
        for episode in episodes
    ]


def standing_of(
    episode: Episode,
    options: BatchOptions,
    others: frozenset[int],
    newest_version: int | None,
) -> Standing:
    others |= grades_in(episode)
    own = episode.live()
    if options.other_models != "keep":
        own = [position for position in own if position not in others]
    strands = strands_of(episode, own, options)
    strand_at = {position: strand for strand in strands for position in strand.positions}

    main = [at for at in own if strand_at[at].kind == "main"]
    fault = server_fault_of(episode, own, main)
    in_outage = ended_in_outage(episode, own)
    is_cancelled = episode.rollout.ending == "cancelled"
    server_fault = not is_cancelled and (in_outage or fault is not None)
    refusal: str | None
    if is_cancelled:
        refusal = "cancelled"
    elif in_outage:
        refusal = "outage"
    elif fault is not None:
        refusal = fault.drop_reason
    else:
        refusal = _refusal(episode, own, strand_at)

    reward = episode.rollout.reward
    given = None
    if is_cancelled:
        reward = None
    elif reward is None and not server_fault:
        reward, given = _for_a_death(refusal, options)

    served = [episode.calls[at] for at in own if not episode.calls[at].is_drop]
    return Standing(
        episode=episode,
        options=options,
        other_models=others,
        dialogue=dialogue_in(episode, own),
        strands=strands,
        strand_at=strand_at,
        reward=reward,
        given_reward=given,
        refusal=refusal,
        server_fault=server_fault,
        saw_cut_task=any(call.task_cut for call in served),
        sampling=trainers_sampling(options),
        weight_version=newest_version if options.weight_version is None else options.weight_version,
    )


def _for_a_death(refusal: str | None, options: BatchOptions) -> tuple[float | None, str | None]:
    """The reward of an agent that died without one, and the option that gives it."""
    if refusal == "prompt_too_long" and options.overflow_reward is not None:
        return options.overflow_reward, "overflow_reward"
    if options.failure_reward is None:
        return None, None
    if options.failure_reward == LOWEST:
        return 0.0, "failure_reward"  # until the whole step is known: see `with_lowest_rewards`
    return float(options.failure_reward), "failure_reward"


def _refusal(episode: Episode, own: Sequence[int], strand_at: dict[int, Strand]) -> str | None:
    if not own:
        return refusal_of([episode.calls[at] for at in episode.live()])
    calls = []
    for position in own:
        call = episode.calls[position]
        is_side_error = strand_at[position].kind == "side" and call.is_drop and not call.placeholder
        # An agent that went on to earn a reward has got over such an error.
        if not is_side_error or episode.rollout.reward is None:
            calls.append(call)
    return refusal_of(calls)
