"""Find a call's tokenizer, and turn its ids into text."""

import asyncio
import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from tokenizers import Tokenizer

from rollfit.core.errors import ConfigError, UncountableError
from rollfit.core.record import Call
from rollfit.prompts.pretrained import load_tokenizer
from rollfit.store.browser import Browser
from rollfit.store.replies import Replies

_FILE = "tokenizer.json"
_UNFINISHED = "\ufffd"  # what the first bytes of a character are decoded to
_MOST_IDS_IN_A_PIECE = 8
# Of the tokens that a model adds to its vocabulary, those with such a name begin a message: for
# example <|im_start|>, <|start_header_id|>, <start_of_turn>, <|user|> and [INST].
_BEGINS_MESSAGE = re.compile(
    r"^(<.(im_)?(start|turn|system|user|assistant|observation)|<start_of_turn|\[INST)", re.I
)
_REMEDY = "Give --tokenizer the model's hub id or folder."


class TokenText(NamedTuple):
    """The text of the ids from `start` to `stop`: one id, or the few that share a character."""

    text: str
    start: int
    stop: int


class Detokenizer:
    def __init__(
        self,
        decode: Callable[[Sequence[int]], str],
        vocabulary_size: int,
        added_tokens: Mapping[int, object],
    ) -> None:
        self.message_starts = {
            token for token, name in added_tokens.items() if _BEGINS_MESSAGE.match(str(name))
        }
        self._decode = decode
        self._size = vocabulary_size

    def text(self, ids: list[int]) -> str:
        """An id that the vocabulary lacks is shown by its number."""
        if not ids or (min(ids) >= 0 and max(ids) < self._size):
            return self._decode(ids)
        texts = []
        start = 0
        for position, token in enumerate(ids):
            if not 0 <= token < self._size:
                texts += [self._decode(ids[start:position]), f"<id {token}>"]
                start = position + 1
        return "".join([*texts, self._decode(ids[start:])])

    def pieces(self, ids: list[int]) -> Iterator[TokenText]:
        """Split a text into its tokens.

        Some tokenizers drop the space at the start of a text. So each piece is decoded together
        with the one before it, whose text is then taken off.
        """
        context = start = 0
        before = ""
        for stop in range(1, len(ids) + 1):
            text = self.text(ids[context:stop])
            may_go_on = stop < len(ids) and stop - start < _MOST_IDS_IN_A_PIECE
            if text.endswith(_UNFINISHED) and may_go_on:
                continue
            yield TokenText(text[len(before) :], start, stop)
            before = self.text(ids[start:stop])
            context, start = start, stop


class Detokenizers:
    """Loads each tokenizer once. The one that the user `named` must load, or this raises."""

    def __init__(self, named: str | None = None, trust_remote_code: bool = False) -> None:
        self._named = named
        self._trust_remote_code = trust_remote_code
        self._loaded: dict[str, Detokenizer | str] = {}
        if named and isinstance(problem := self.load(named), str):
            raise ConfigError(f"{problem}. {_REMEDY}")

    def name_for(self, browser: Browser, call: Call | Replies) -> str | None:
        return self._named or browser.tokenizer_of(call) or call.base_model or call.model

    async def fetch(self, name: str) -> Detokenizer | str:
        """`load`, without holding up the event loop, since it may have to download."""
        if name not in self._loaded:
            await asyncio.to_thread(self.load, name)
        return self._loaded[name]

    def load(self, name: str) -> Detokenizer | str:
        """Returns the detokenizer, or a text that says why it cannot be loaded."""
        if name not in self._loaded:
            # Code is trusted only for a name that the user gave. An agent can put any in a store.
            trusted = self._trust_remote_code and name == self._named
            try:
                self._loaded[name] = _load(name, trusted)
            except UncountableError as error:
                self._loaded[name] = str(error).rstrip(".")
        return self._loaded[name]


def no_tokenizer(problem: str) -> str:
    return (
        f"No tokenizer: {problem}. So prompts, removed text and single tokens are missing, and "
        f"replies are the server's text. {_REMEDY}"
    )


def _load(name: str, trust_remote_code: bool) -> Detokenizer:
    """transformers takes seconds to import, so it is left for models with no tokenizer.json."""
    try:
        file = _tokenizer_file(name)
        if file is not None:
            fast = Tokenizer.from_file(str(file))
            decode = partial(fast.decode, skip_special_tokens=False)
            size = max([fast.get_vocab_size(False) - 1, *fast.get_added_tokens_decoder()]) + 1
            return Detokenizer(decode, size, fast.get_added_tokens_decoder())
    except UncountableError:
        raise
    except Exception as error:  # tokenizers raises no narrower kind
        cause = " ".join(str(error).split())[:200]
        raise UncountableError(f"the tokenizer {name} cannot be loaded: {cause}") from error
    slow: Any = load_tokenizer(name, rebuilt=True, trust_remote_code=trust_remote_code)
    decode = partial(slow.decode, clean_up_tokenization_spaces=False)
    return Detokenizer(decode, len(slow), slow.added_tokens_decoder)


def _tokenizer_file(name: str) -> Path | None:
    """None if the model is there, but has no tokenizer.json."""
    folder = Path(name)
    if not folder.is_dir():
        if name.startswith(("/", ".", "~")):
            raise UncountableError(f"the tokenizer {name} is not a folder on this machine")
        return _cached(name) or _downloaded(name)
    if (folder / _FILE).is_file():
        return folder / _FILE
    return None


def _cached(repository: str) -> Path | None:
    """The newest file in the Hugging Face cache, of any revision, since a server may pin one.

    The hub's own lookup is slow to import.
    """
    from huggingface_hub.constants import HF_HUB_CACHE

    folder = Path(HF_HUB_CACHE, f"models--{repository.replace('/', '--')}")
    files = [file for file in folder.glob(f"snapshots/*/{_FILE}") if file.is_file()]
    return max(files, key=lambda file: file.lstat().st_mtime, default=None)


def _downloaded(repository: str) -> Path | None:
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    from huggingface_hub import file_exists, hf_hub_download, repo_exists

    # Unlike a download, these two do not try again for half a minute when there is no network.
    if file_exists(repository, _FILE):
        return Path(hf_hub_download(repository, _FILE))
    if repo_exists(repository):
        return None
    raise UncountableError(f"{repository} is neither a folder nor a model on the hub")
