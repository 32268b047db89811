"""A tokenizer and a Llama, made from nothing and small enough to train on one core."""

from tokenizers import ByteLevelBPETokenizer
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

from examples.learn.vault import COLOURS, FILLER, FRUITS

WINDOW = 320  # holds the longest episode whole
END = "<end>"
ROLES = ["<user>", "<assistant>", "<tool>"]
# A tool call in Hermes form. Each half is one token, so that a whole reply takes only four.
BEFORE_KEY = '<tool_call>{"name": "open", "arguments": {"key": "'
AFTER_KEY = '"}}</tool_call>'
TEMPLATE = """
{%- for message in messages -%}
    <{{ message.role }}>{{ message.content or "" }}
    {%- for call in message.tool_calls or [] -%}
        <tool_call>{"name": "open", "arguments": {{ call.function.arguments | tojson }}}</tool_call>
    {%- endfor -%}
    <end>
{%- endfor -%}
{%- if add_generation_prompt -%}<assistant>{%- endif -%}
"""


def new_tokenizer() -> PreTrainedTokenizerFast:
    """Each of the task's words is a token, and other text is spelt in bytes."""
    bpe = ByteLevelBPETokenizer()
    text = [" ".join(["You see", *FILLER, *COLOURS, *FRUITS]), *COLOURS]
    bpe.train_from_iterator(text, min_frequency=1, show_progress=False)
    bpe.add_special_tokens([END, *ROLES])
    bpe.add_tokens([BEFORE_KEY, AFTER_KEY])
    return PreTrainedTokenizerFast(tokenizer_object=bpe, eos_token=END, chat_template=TEMPLATE)


def new_model(tokenizer: PreTrainedTokenizerFast) -> LlamaForCausalLM:
    config = LlamaConfig(
        vocab_size=len(tokenizer),
        hidden_size=64,
        intermediate_size=128,
        num_hidden_layers=2,
        num_attention_heads=2,
        max_position_embeddings=WINDOW,
        bos_token_id=None,
        eos_token_id=tokenizer.eos_token_id,
    )
    return LlamaForCausalLM(config)
