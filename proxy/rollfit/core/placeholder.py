"""The well-formed minimal reply that stands in for a refused call.

It is made as the chunks that an engine would have decoded, so it takes the path of a real reply.
"""

from dataclasses import dataclass

from rollfit.core.drop import Drop
from rollfit.core.profiles import Profile
from rollfit.core.reply import Chunk, Generation, Logprob, Passage, Usage
from rollfit.core.request import ModelRequest
from rollfit.core.wire import Json, dumps

# Never empty: empty text makes the OpenAI Agents SDK raise or loop.
TEXT = "[dropped by rollfit]"
ID_PREFIXES = {"chat": "chatcmpl-drop-", "completions": "cmpl-drop-"}
_MOST_CHOICES = 1024


@dataclass(frozen=True, slots=True, kw_only=True)
class Placeholder:
    request: ModelRequest
    profile: Profile
    drop: Drop
    call_id: str
    created: int
    model: str
    prompt_ids: list[int]
    reply_ids: list[int]

    def chunks(self) -> list[Chunk]:
        """A plain reply is one chunk. A stream is a finished one per choice, then the usage."""
        choices = range(min(self.request.choices, _MOST_CHOICES))
        usage = Usage(len(self.prompt_ids), len(self.reply_ids) * len(choices))
        prompt_ids = dumps(self.prompt_ids)
        if not self.request.stream:
            return [self._chunk(choices, usage, prompt_ids)]
        chunks = [self._chunk(range(index, index + 1), None, prompt_ids) for index in choices]
        return [*chunks, self._chunk(range(0), usage, prompt_ids)]

    @property
    def _id(self) -> str:
        return ID_PREFIXES[self.request.form] + self.call_id

    @property
    def _mark(self) -> Json:
        return {"is_drop": True, "drop_reason": self.drop.reason, "message": self.drop.cause}

    def _chunk(self, choices: range, usage: Usage | None, prompt_ids: bytes) -> Chunk:
        generations = [
            Generation(
                index=index,
                passages=[Passage("text", TEXT)],
                token_ids=self.reply_ids,
                logprobs=[Logprob(TEXT, 0.0)] * len(self.reply_ids),
                finish_reason="length",
                prompt_ids=prompt_ids,
            )
            for index in choices
        ]
        return Chunk(
            data=dumps(self._as_json(choices, usage)),
            generations=generations,
            id=self._id,
            model=self.model,
            created=self.created,
            usage=usage,
            prompt_ids=prompt_ids,
            mark=self._mark,
        )

    def _as_json(self, choices: range, usage: Usage | None) -> Json:
        is_chat = self.request.form == "chat"
        is_plain = not self.request.stream
        reply: Json = {"id": self._id, "created": self.created, "model": self.model}
        if not is_chat:
            reply["object"] = "text_completion"
            reply["choices"] = [self._text_choice(index) for index in choices]
        elif is_plain:
            reply["object"] = "chat.completion"
            reply["choices"] = [self._chat_choice(index, "message") for index in choices]
        else:
            reply["object"] = "chat.completion.chunk"
            reply["choices"] = [self._chat_choice(index, "delta") for index in choices]
        reply["rollfit"] = self._mark
        # Tracers read prompt ids at the top level, of a plain completion too.
        if 0 in choices and (is_chat or is_plain):
            reply["prompt_token_ids"] = self.prompt_ids
        if usage:
            reply["usage"] = {
                "prompt_tokens": usage.prompt_tokens,
                "completion_tokens": usage.reply_tokens,
                "total_tokens": len(self.prompt_ids) + (usage.reply_tokens or 0),
            }
        if is_plain and self.profile.reads_top_level_reply_ids:
            reply["response_token_ids"] = [self.reply_ids] * len(choices)
        return reply

    def _chat_choice(self, index: int, field: str) -> Json:
        logprob = {"token": TEXT, "logprob": 0.0, "bytes": [*TEXT.encode()], "top_logprobs": []}
        return {
            "index": index,
            "finish_reason": "length",
            "token_ids": self.reply_ids,
            field: {"role": "assistant", "content": TEXT},
            "logprobs": {"content": [logprob] * len(self.reply_ids)},
        }

    def _text_choice(self, index: int) -> Json:
        tokens = len(self.reply_ids)
        return {
            "index": index,
            "finish_reason": "length",
            "token_ids": self.reply_ids,
            "text": TEXT,
            "logprobs": {
                "tokens": [TEXT] * tokens,
                "token_logprobs": [0.0] * tokens,
                "text_offset": [0] * tokens,
                "top_logprobs": [{TEXT: 0.0}] * tokens,
            },
            "prompt_token_ids": self.prompt_ids,
        }
