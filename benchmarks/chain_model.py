"""A one-layer model that answers every chat with one tool call, and costs its engine little.

    python -m benchmarks.chain_model TOKENIZER FOLDER      in vLLM's environment

Its reply is a chain: no token comes twice, and each one's embedding selects the next. So both sides
of a comparison get the same replies, whatever their sampling.
"""

import sys
from itertools import pairwise

TEXT = (
    "Thanks! That output narrows things down, but it does not yet show where the bad value first "
    "enters. Before changing anything I will read how this module builds its cache key and "
    "who else calls that function"
)
# Its uneven spaces keep the punctuation from repeating.
_CALL = '{"name":"search","arguments": {"pattern" : "cache_key."}}'
WINDOW = 73_728
_WIDTH = 128  # one dimension for each token of the chain, and one for all others
_MARGIN = 40.0  # of the next token's logit over any other's


def chain(tokenizer) -> list[int]:
    """The prompt's last token, and then the reply in the longest tokens that are still unused."""
    unused = {tokenizer.decode([token]): token for token in range(len(tokenizer))}
    ids = [unused.pop("\n")]
    rest = f"{TEXT}<tool_call>{_CALL}</tool_call>{tokenizer.eos_token}"
    while rest:
        piece = max((each for each in unused if rest.startswith(each)), key=len)
        ids.append(unused.pop(piece))
        rest = rest.removeprefix(piece)
    return ids


def build(tokenizer_folder: str, folder: str) -> None:
    from transformers import AutoTokenizer, MistralConfig, MistralForCausalLM

    tokenizer = AutoTokenizer.from_pretrained(tokenizer_folder)
    tokenizer.add_tokens(["<tool_call>", "</tool_call>"])  # as Qwen's has them
    tokenizer.save_pretrained(folder)
    config = MistralConfig(
        vocab_size=len(tokenizer),
        hidden_size=_WIDTH,
        intermediate_size=32,
        num_hidden_layers=1,
        num_attention_heads=1,
        num_key_value_heads=1,
        head_dim=32,
        sliding_window=128,  # so that a long prompt is quick
        max_position_embeddings=WINDOW,
        eos_token_id=tokenizer.eos_token_id,
    )
    model = MistralForCausalLM(config).requires_grad_(False)
    for weights in model.parameters():
        weights.zero_()
    model.model.norm.weight.fill_(_WIDTH**-0.5)
    embeddings, head = model.model.embed_tokens.weight, model.lm_head.weight
    ids = chain(tokenizer)
    for place, (token, following) in enumerate(pairwise(ids)):
        embeddings[token, place] = 1
        head[following, place] = _MARGIN
    model.save_pretrained(folder)


if __name__ == "__main__":
    build(*sys.argv[1:])
