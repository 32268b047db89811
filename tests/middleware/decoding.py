"""Print how vLLM decodes awkward replies, without the shortcuts and with them. It needs vLLM.

The tokenizer is of SentencePiece's kind, where a token's text depends most on those before it: the
first loses its space, and a rare letter is spelt in bytes.
"""

import json
import random
from types import SimpleNamespace

import numpy as np
from tokenizers import Tokenizer, decoders, models
from transformers import PreTrainedTokenizerFast
from vllm.sampling_params import SamplingParams
from vllm.v1.engine.detokenizer import IncrementalDetokenizer
from vllm.v1.engine.logprobs import LogprobsProcessor

from rollfit.middleware import shortcuts

NAMES = ["<s>", "▁", "▁one", "two", *(f"<0x{byte:02X}>" for byte in range(256))]
# A special token, a space, two words, and two letters of three and four bytes
PIECES = [[0], [1], [2], [3], *([4 + byte for byte in letter.encode()] for letter in "語🙂")]


def tokenizer():
    model = models.BPE({name: at for at, name in enumerate(NAMES)}, [], byte_fallback=True)
    backend = Tokenizer(model)
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    backend.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1, 0)])
    return PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>")


def decoded(tokenizer):
    draws = random.Random(0)

    def runs(count, lengths):
        pieces = (draws.choice(PIECES) * draws.choice(lengths) for _ in range(count))
        return [token for piece in pieces for token in piece]

    for _ in range(500):
        params = SamplingParams(logprobs=0, skip_special_tokens=draws.random() < 0.8)
        prompt, reply = runs(4, [1, 5, 40]), runs(3, [1, 2])
        request = SimpleNamespace(
            request_id="r", sampling_params=params, prompt_token_ids=prompt, prompt_embeds=None
        )
        text = IncrementalDetokenizer.from_new_request(tokenizer, request)
        text.update(reply, False)
        spelling = LogprobsProcessor.from_new_request(tokenizer, request)
        ids = np.array(reply)[:, None]
        spelling._update_sample_logprobs((ids, np.zeros(ids.shape), np.ones(len(ids), int), None))
        tokens = [each.decoded_token for table in spelling.logprobs for each in table.values()]
        yield text.output_text, tokens, len(request.prompt_token_ids)


if __name__ == "__main__":
    stock = list(decoded(tokenizer()))
    shortcuts.install()
    print(json.dumps([stock, list(decoded(tokenizer()))]))
