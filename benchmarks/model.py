"""The benchmark's model: a real tokenizer and chat template, and real text in place of weights."""

import functools
import json
import mmap
import random
import sysconfig
from collections.abc import Iterator
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

import fastokens
from transformers import AutoTokenizer

from tests.support.servers import MODEL, environment

NAME = "bench"
WINDOW = 131_072
REPLY_TOKENS = 256
CORPUS_BYTES = 64 << 20  # more than the largest load reads


class Reply(NamedTuple):
    message: dict[str, Any]
    token_ids: list[int]
    content_tokens: int  # the ids after these spell the tool call and the end of the turn


def _sources() -> Iterator[bytes]:
    """Python's standard library, then the installed packages, each in a fixed random order."""
    stdlib, packages = (Path(sysconfig.get_path(name)) for name in ("stdlib", "purelib"))
    for root in (stdlib, packages):
        files = sorted(
            file
            for file in root.rglob("*.py")
            if "site-packages" not in file.relative_to(root).parts
        )
        random.Random(0).shuffle(files)
        # Text that spells a special token would end the model's turn.
        yield from (text for file in files if b"<|" not in (text := file.read_bytes()))


def build(folder: Path) -> "Model":
    """Write a model folder, which rollfit then finds through the upstream's /v1/models."""
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    # SmolLM2's own template ignores tools, which would spare rollfit most of its rendering.
    (template,) = environment("bench").glob("lib/*/site-packages/trl/chat_templates/qwen2_5.jinja")
    tokenizer.chat_template = template.read_text()
    tokenizer.model_max_length = WINDOW
    tokenizer.save_pretrained(folder)
    with open(folder / "corpus.txt", "wb") as corpus:
        for text in _sources():
            corpus.write(text)
            if corpus.tell() > CORPUS_BYTES:
                break
    return Model(folder)


class Model:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.tokenizer = AutoTokenizer.from_pretrained(folder)
        self._fast = fastokens.Tokenizer.from_json_str(self.tokenizer.backend_tokenizer.to_str())
        with open(folder / "corpus.txt", "rb") as corpus:
            self._corpus = mmap.mmap(corpus.fileno(), 0, access=mmap.ACCESS_READ)

    def encode(self, text: str) -> list[int]:
        try:
            return self._fast.encode(text).ids
        except ValueError:  # a byte that the vocabulary lacks
            return self.tokenizer.encode(text, add_special_tokens=False)

    def decode(self, ids: list[int]) -> str:
        return self._fast.decode(ids, skip_special_tokens=False)

    def read(self, offset: int, tokens: int) -> list[int]:
        """So many tokens of the corpus from a byte offset, which wraps around."""
        start, size = offset % (len(self._corpus) - WINDOW), tokens * 5
        while len(ids := self.encode(self._text(start, size))) < tokens:
            size *= 2
        return ids[:tokens]

    def _text(self, start: int, size: int) -> str:
        return self._corpus[start : start + size].decode(errors="ignore")

    def reply(self, seed: int) -> Reply:
        """What the model says for a seed: the corpus from that offset, then a tool call."""
        arguments = {"path": f"lib/module_{seed % 997}.py", "line": seed % 2003}
        spelled = json.dumps({"name": "read_file", "arguments": arguments})
        ending = self.encode(f"\n<tool_call>\n{spelled}\n</tool_call><|im_end|>")
        # Ids that the next prompt spells alike, so that a rollout is one row of a batch.
        candidates = (self.read(seed + shift, REPLY_TOKENS - len(ending)) for shift in count(0, 7))
        content = next(ids for ids in candidates if self._is_spelt_alike(ids + ending))
        function = {"name": "read_file", "arguments": json.dumps(arguments)}
        call = {"id": f"call_{seed:x}", "type": "function", "function": function}
        message = {"role": "assistant", "content": self.decode(content), "tool_calls": [call]}
        return Reply(message, content + ending, len(content))

    def _is_spelt_alike(self, ids: list[int]) -> bool:
        cue = self.encode("<|im_start|>assistant\n")
        return self.encode(self.decode(cue + ids)) == cue + ids

    def render(self, messages: list[Any], tools: Any = None, *, prompt: bool = False) -> str:
        """The chat template's text, with tool arguments parsed first as vLLM does."""
        return self.tokenizer.apply_chat_template(
            [_parsed(message) for message in messages],
            tools=tools,
            add_generation_prompt=prompt,
            tokenize=False,
        )

    @functools.cache  # noqa: B019 (one model lives as long as its process)
    def spelling(self, token: int) -> str:
        return self.decode([token])


def _parsed(message: dict[str, Any]) -> dict[str, Any]:
    calls = [
        {**call, "function": {**function, "arguments": json.loads(function["arguments"])}}
        for call in message.get("tool_calls") or ()
        for function in [call["function"]]
    ]
    return {**message, "content": message.get("content") or "", "tool_calls": calls}
