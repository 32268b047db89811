"""The well-formed minimal reply that stands in for a refused call."""

from dataclasses import dataclass

from rollfit.core.record import DropReason, Profile
from rollfit.core.request import Form
from rollfit.core.wire import Json
from rollfit.fitting.budget import UNBOUNDED, Budget

# Never empty: empty text makes the OpenAI Agents SDK raise or loop.
TEXT = "[dropped by rollfit]"
ID_PREFIXES = {"chat": "chatcmpl-drop-", "completions": "cmpl-drop-"}
_MOST_CHOICES = 1024
_LONGER_THAN_ANY_CAP = 131_072


def ids(profile: Profile, budget: Budget, filler: int, end: int) -> tuple[list[int], list[int]]:
    """The prompt and reply ids that this trainer will not train on."""
    if profile == "agl-1":  # it skips a call that has no reply ids
        return [], []
    if profile == "agl-0":  # it drops an overlong prompt, but only after the advantages
        window = budget.window if budget.window < UNBOUNDED else _LONGER_THAN_ANY_CAP
        return [filler] * ((budget.prompt_cap or window) + 1), [end]
    return [filler], [end]


@dataclass(frozen=True, slots=True)
class Placeholder:
    endpoint: Form
    profile: Profile
    call_id: str
    created: int
    model: str
    choices: int
    prompt_ids: list[int]
    reply_ids: list[int]
    reason: DropReason
    message: str

    def reply(self) -> Json:
        choices = [self._choice(index, "message") for index in self._indices]
        reply = self._envelope(choices, stream=False) | {"usage": self._usage}
        if self.profile == "agl-0":
            reply["response_token_ids"] = [self.reply_ids] * len(choices)
        return reply

    def chunks(self) -> list[Json]:
        """One finished chunk per choice, then the usage."""
        chunks = [self._envelope([self._choice(i, "delta")], stream=True) for i in self._indices]
        return [*chunks, self._envelope([], stream=True) | {"usage": self._usage}]

    @property
    def _indices(self) -> range:
        return range(min(self.choices, _MOST_CHOICES))

    @property
    def _usage(self) -> Json:
        prompt, reply = len(self.prompt_ids), len(self.reply_ids) * len(self._indices)
        return {"prompt_tokens": prompt, "completion_tokens": reply, "total_tokens": prompt + reply}

    def _envelope(self, choices: list[Json], *, stream: bool) -> Json:
        chat = "chat.completion.chunk" if stream else "chat.completion"
        envelope = {
            "id": ID_PREFIXES[self.endpoint] + self.call_id,
            "object": chat if self.endpoint == "chat" else "text_completion",
            "created": self.created,
            "model": self.model,
            "choices": choices,
            "rollfit": {"is_drop": True, "drop_reason": self.reason, "message": self.message},
        }
        # Agent Lightning 0.x reads prompt ids at the top level on either endpoint.
        if choices and choices[0]["index"] == 0 and (self.endpoint == "chat" or not stream):
            envelope["prompt_token_ids"] = self.prompt_ids
        return envelope

    def _choice(self, index: int, field: str) -> Json:
        choice: Json = {"index": index, "finish_reason": "length", "token_ids": self.reply_ids}
        tokens = len(self.reply_ids)
        if self.endpoint == "chat":
            entry = {"token": TEXT, "logprob": 0.0, "bytes": [*TEXT.encode()], "top_logprobs": []}
            message = {"role": "assistant", "content": TEXT}
            return choice | {field: message, "logprobs": {"content": [entry] * tokens}}
        logprobs = {
            "tokens": [TEXT] * tokens,
            "token_logprobs": [0.0] * tokens,
            "text_offset": [0] * tokens,
            "top_logprobs": [{TEXT: 0.0}] * tokens,
        }
        return choice | {"text": TEXT, "logprobs": logprobs, "prompt_token_ids": self.prompt_ids}
