"""How an overflow is put into words: for the record, and for an agent that compacts."""

from rollfit.core.drop import Drop, own_drop
from rollfit.core.errors import HttpError, PromptTooLongError
from rollfit.core.record import Mode
from rollfit.fitting.budget import Budget
from rollfit.fitting.counts import TooMany, at_least
from rollfit.fitting.fit import Unfit


def no_cut_fits(unfit: Unfit, budget: Budget, mode: Mode) -> Drop:
    if unfit.images and budget.max_images:
        return _too_many_images(unfit, unfit.images, budget.max_images, budget)
    message = f"The prompt has {_size(unfit)} tokens{_why_not_served(budget, mode)}"
    return own_drop("prompt_too_long", HttpError(400, message), is_refusal=True)


def _too_many_images(unfit: Unfit, images: int, most: int, budget: Budget) -> Drop:
    problem = f"The prompt has {images} images, at most {most} can be served"
    if not budget.compact:
        remedy = "Send fewer, or raise the server's limit and any --max-images."
        error = HttpError(400, f"{problem}, and too few of them may be cut. {remedy}")
        return own_drop("bad_request", error, is_refusal=True)
    # An agent compacts to a length, so it is told the share of its prompt that has few enough.
    tokens = max(filter(None, map(at_least, unfit.asked)), default=budget.window)
    limit = min(tokens * most // images, budget.high_mark or tokens) if tokens else None
    cause = f"{problem}, and under --on-overflow compact the agent leaves out the rest."
    error = _overflow(_in_known_words(tokens, limit) if tokens else "", cause, tokens, limit)
    return Drop("prompt_too_long", error, cause, is_refusal=True)


def _size(unfit: Unfit) -> str:
    sizes = [at_least(count) for count in unfit.asked]
    if None in sizes:
        return "too many"
    longest = max(filter(None, sizes), default=0)
    if any(isinstance(count, TooMany) for count in unfit.asked):
        return f"at least {longest}"
    return str(longest)


def _why_not_served(budget: Budget, mode: Mode) -> str:
    limit = budget.prompt_limit(1)
    if limit is None:
        return ". Set --max-model-len, so that it can be cut."
    if budget.compact:
        return f", and under --on-overflow compact the agent shortens any over {budget.high_mark}."
    bound = "--max-prompt-tokens" if limit == budget.prompt_cap else "the window"
    obstacle = "no cut that --truncate allows makes it fit"
    if mode == "judge":
        obstacle = "a judge's prompt is never cut"
    remedy = f"Raise {bound}, or shorten the prompt."
    return f", at most {limit} can be served, and {obstacle}. {remedy}"


def for_agent(drop: Drop, asked_tokens: int | None, budget: Budget, remedy: str) -> HttpError:
    if isinstance(drop.error, PromptTooLongError):  # of too many images
        return drop.error
    if budget.window is None:
        return _overflow(drop.error.message, remedy, None, None)
    tokens = asked_tokens or budget.window + 1
    limit = _limit_that_binds(tokens, budget.window, budget)
    return _overflow(_in_known_words(tokens, limit), remedy, tokens, limit)


def _in_known_words(tokens: int, limit: int | None) -> str:
    """The one wording that LangChain, LiteLLM, OpenHands and verifiers all recognise."""
    return (
        f"This model's maximum context length is {limit} tokens. However, your "
        f"messages resulted in {tokens} tokens. Please reduce the length of the messages."
    )


def _overflow(problem: str, more: str, tokens: int | None, limit: int | None) -> HttpError:
    message = f"{problem} (context_length_exceeded) {more}".strip()
    return PromptTooLongError(message, tokens=tokens, limit=limit)


def _limit_that_binds(tokens: int, window: int, budget: Budget) -> int:
    """An agent compacts to the length that it is told, so that must be below the prompt's."""
    if tokens >= window:
        return min(window, budget.longest_prompt or window)
    if budget.prompt_cap and tokens > budget.prompt_cap:
        return budget.prompt_cap
    if budget.compact and tokens > window - budget.min_reply:
        return budget.high_mark or window
    if budget.longest_prompt and tokens > budget.longest_prompt:
        return budget.longest_prompt
    return window
