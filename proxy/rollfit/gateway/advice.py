"""What the settings leave unprotected, said before it costs a run."""

from rollfit.core.profiles import PROFILES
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
    if settings.trainer != "auto":
        advice += PROFILES[settings.trainer].advice(settings.setup)
    return advice
