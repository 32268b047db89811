"""What each trainer needs from the gateway. Nothing else in the gateway names a trainer."""

from typing import Literal, NamedTuple

ProfileName = Literal["generic", "agl-0", "agl-1"]

_LONGER_THAN_ANY_CAP = 131_072


class Setup(NamedTuple):
    """The flags that a profile may object to, or give advice on."""

    trainer: str
    window: int | None
    prompt_cap: int | None
    answers_with_errors: bool


class Profile:
    """The generic trainer: rollfit's own batches, and any code that honours a drop's flag."""

    name: ProfileName = "generic"
    title = "The trainer"

    # The paths of the base URLs that its agents are given, and other routes that they call.
    base_paths: tuple[str, ...] = (
        "/rollouts/{rollout}/v1",
        "/v1",
        "/rollouts/{rollout}/attempts/{attempt}/v1",
        "/rollouts/{rollout}/{purpose}/v1",
        "/rollouts/{rollout}/attempts/{attempt}/{purpose}/v1",
        "/{purpose}/v1",
    )
    relayed_paths: tuple[str, ...] = ()
    upstream_reads_path = False  # its own gateway is upstream, and gets the path unchanged

    survives_errors = True  # if not, a refusal always gets a placeholder
    loses_repeated_prompts = False  # it keeps only the last of the turns with one prompt
    traces_replies = False  # it reads ids from replies, so --lean-replies keeps them
    reads_top_level_reply_ids = False  # as `response_token_ids`
    trains_cut_tasks = False  # if so, no task is cut unless --truncate says so

    def placeholder_ids(
        self, longest_prompt: int | None, filler: int, end: int
    ) -> tuple[list[int], list[int]]:
        """The prompt ids and reply ids that this trainer will not train on."""
        return [filler], [end]

    def objection(self, setup: Setup) -> str | None:
        """Why the gateway must not start with these flags."""
        return None

    def advice(self, setup: Setup) -> list[str]:
        """What these flags leave unprotected."""
        return []


class _AgentLightning(Profile):
    upstream_reads_path = True
    traces_replies = True
    trains_cut_tasks = True


class _AgentLightning0(_AgentLightning):
    name = "agl-0"
    title = "Agent Lightning 0.x"
    base_paths = (
        "/rollout/{rollout}/attempt/{attempt}/v1",
        "/rollout/{rollout}/attempt/{attempt}",
    )
    survives_errors = False
    reads_top_level_reply_ids = True

    def placeholder_ids(
        self, longest_prompt: int | None, filler: int, end: int
    ) -> tuple[list[int], list[int]]:
        """This trainer drops a row whose prompt is too long, after it has computed advantages."""
        overlong = (longest_prompt or _LONGER_THAN_ANY_CAP) + 1
        return [filler] * overlong, [end]

    def objection(self, setup: Setup) -> str | None:
        if not setup.answers_with_errors:
            return None
        return (
            "--trainer agl-0 cannot answer with errors: a 400 becomes an empty row and crashes "
            "that trainer. Leave --on-overflow and --on-bad-request at placeholder, or use "
            "rollfit's adapter with --trainer generic"
        )

    def advice(self, setup: Setup) -> list[str]:
        advice = []
        if setup.answers_with_errors:
            advice.append(
                "A 400 crashes Agent Lightning 0.x unless rollfit's adapter is in use. Leave "
                "--on-overflow and --on-bad-request at placeholder."
            )
        if setup.trainer not in ("auto", self.name):
            advice.append(
                f"Agent Lightning 0.x is calling under --trainer {setup.trainer}, which is safe "
                "only with rollfit's adapter. Without it, use --trainer agl-0."
            )
        return advice


class _AgentLightning1(_AgentLightning):
    name = "agl-1"
    title = "Agent Lightning 1.0"
    base_paths = ("/proxy/rollout/{rollout}/attempt/{attempt}/mode/{mode}/openai/v1",)
    relayed_paths = ("/api/rollouts/{rollout}/attempt/{attempt}/events",)
    loses_repeated_prompts = True
    _DEFAULT_PROMPT_LIMIT = 2048  # its trajectory_max_prompt_length

    def placeholder_ids(
        self, longest_prompt: int | None, filler: int, end: int
    ) -> tuple[list[int], list[int]]:
        """It skips a call that has no reply ids."""
        return [], []

    def objection(self, setup: Setup) -> str | None:
        if setup.prompt_cap or (setup.window or 0) <= self._DEFAULT_PROMPT_LIMIT:
            return None
        return (
            f"--trainer agl-1 with a window of {setup.window} and no prompt cap loses rows in "
            f"silence: that trainer discards prompts over its limit ({self._DEFAULT_PROMPT_LIMIT} "
            "by default). Set --max-prompt-tokens to its trajectory_max_prompt_length"
        )

    def advice(self, setup: Setup) -> list[str]:
        if setup.prompt_cap:
            return []
        return [
            "Agent Lightning 1.0 discards in silence any row whose prompt is over its own limit. "
            "Set --max-prompt-tokens to its trajectory_max_prompt_length."
        ]


PROFILES: dict[str, Profile] = {
    profile.name: profile for profile in (Profile(), _AgentLightning0(), _AgentLightning1())
}
