"""Where a rollout's calls stand: whose they are, in which conversation, and how it all ended."""

from collections.abc import Sequence
from dataclasses import dataclass

from rollfit.core.wire import Json
from rollfit.training.options import BatchOptions, trainers_sampling
from rollfit.training.samples.conversations import Strand, strands_of
from rollfit.training.samples.episodes import Episode
from rollfit.training.samples.faults import refusal_of, server_fault_of
from rollfit.training.samples.policy import Policy
from rollfit.training.samples.turns import versions_of


@dataclass(frozen=True, eq=False)
class Standing:
    episode: Episode
    options: BatchOptions
    other_models: frozenset[int]  # the positions of calls to them
    strands: list[Strand]
    strand_at: dict[int, Strand]  # by position, for the calls that count as the policy's
    reward: float | None  # its own, or the one that an option gives it
    given_reward: str | None  # that option
    refusal: str | None
    server_fault: bool
    saw_cut_task: bool
    sampling: Json | None  # the trainer's, if it is known
    newest_version: int | None  # of its run, in the batch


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
    sampling = trainers_sampling(options)
    return [
        standing_of(episode, options, others[episode], sampling, newest.get(episode.rollout.run))
        for episode in episodes
    ]


def standing_of(
    episode: Episode,
    options: BatchOptions,
    others: frozenset[int],
    sampling: Json | None,
    newest_version: int | None,
) -> Standing:
    own = episode.live()
    if options.other_models == "mask":
        own = [position for position in own if position not in others]
    strands = strands_of(episode, own, options)
    strand_at = {position: strand for strand in strands for position in strand.positions}

    main = [at for at in own if strand_at[at].kind == "main"]
    fault = server_fault_of(episode, own, main)
    server_fault = fault is not None
    refusal: str | None
    if fault is not None:
        refusal = fault.drop_reason
    else:
        refusal = _refusal(episode, own, strand_at)

    reward = episode.rollout.reward
    given = None
    if reward is None and not server_fault:
        if refusal == "prompt_too_long" and options.overflow_reward is not None:
            reward, given = options.overflow_reward, "overflow_reward"
        elif options.failure_reward is not None:
            reward, given = options.failure_reward, "failure_reward"

    served = [episode.calls[at] for at in own if not episode.calls[at].is_drop]
    return Standing(
        episode=episode,
        options=options,
        other_models=others,
        strands=strands,
        strand_at=strand_at,
        reward=reward,
        given_reward=given,
        refusal=refusal,
        server_fault=server_fault,
        saw_cut_task=any(call.task_cut for call in served),
        sampling=sampling,
        newest_version=newest_version,
    )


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
