"""The count that a few lines of transformers give, to show beside rollfit's."""

import functools


@functools.cache
def reference_tokenizer(name):
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(name)


def naive_count(tokenizer, body, template):
    """apply_chat_template on the request as it came, with its options. None if that raises."""
    fields = ("tools", "documents", "add_generation_prompt", "continue_final_message")
    options = {"add_generation_prompt": True, **body.get("chat_template_kwargs", {})}
    options |= {name: body[name] for name in fields if name in body}
    try:
        ids = reference_tokenizer(tokenizer).apply_chat_template(
            body["messages"], chat_template=template, return_dict=False, **options
        )
    except Exception:
        return None
    return len(ids)
