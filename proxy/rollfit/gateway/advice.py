"""What the settings leave unprotected, said before it costs a run."""

from rollfit.core.record import Profile
from rollfit.settings import Settings


def at_start(settings: Settings) -> list[str]:
    advice = []
    if not settings.max_prompt_tokens:
        advice.append(
            "No --max-prompt-tokens: prompts are fitted to the window only, so one that is over "
            "the trainer's own prompt limit is not protected."
        )
    if not settings.max_response_tokens:
        advice.append(
            "No --max-response-tokens: a reply that is over the trainer's own response limit is "
            "not protected."
        )
    if settings.require_admin_key and not settings.admin_key:
        advice.append("The /rollfit/ routes are shut until --admin-key is set.")
    return advice + ([] if settings.trainer == "auto" else for_profile(settings, settings.trainer))


def for_profile(settings: Settings, profile: Profile) -> list[str]:
    """`profile` is the trainer that is calling, which under `auto` only its URLs tell."""
    if profile == "generic":
        return []
    cap, in_force = settings.max_prompt_tokens, settings.trainer
    errors = "error" in (settings.on_overflow, settings.on_bad_request)
    rules = {
        "Agent Lightning trains on a cut task unless rollfit's 0.x adapter is in use. "
        "--truncate history drops such calls instead.": settings.truncate == "all",
        f"Without rollfit's adapter, --max-prompt-tokens ({cap}) must equal the trainer's "
        "data.max_prompt_length: if it is lower, placeholders are trained on.": (
            profile == "agl-0" and cap
        ),
        "A 400 crashes Agent Lightning 0.x unless rollfit's adapter is in use. Leave --on-overflow "
        "and --on-bad-request at placeholder.": profile == "agl-0" and errors,
        f"Agent Lightning 0.x is calling under --trainer {in_force}, which is safe only with "
        "rollfit's adapter. Without it, use --trainer agl-0.": (
            profile == "agl-0" and in_force not in ("auto", "agl-0")
        ),
        "Agent Lightning 1.0 discards in silence any row whose prompt is over its own limit. Set "
        "--max-prompt-tokens to its trajectory_max_prompt_length.": profile == "agl-1" and not cap,
    }
    return [text for text, applies in rules.items() if applies]
