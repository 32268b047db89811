"""Say what probably differs when the server counts a prompt otherwise than rollfit did."""

from rollfit.core.wire import Json

_SAME_TOKENIZER = "give --tokenizer the server's tokenizer, and use its release of transformers"
_SAME_TEMPLATE = "give --chat-template the file that the server was started with"
# An empty <think></think> block, or the like, is at most this long.
_SWITCH_TOKENS = 6


def probable_cause(body: Json, ours: int, theirs: int) -> str:
    """One sentence, chosen by the request's shape. It holds none of the request's text."""
    if not isinstance(body.get("messages"), list):
        return f"The tokenizers probably differ: {_SAME_TOKENIZER}."
    messages = [message for message in body["messages"] if isinstance(message, dict)]
    gap = abs(ours - theirs)
    if body.get("tools") and body.get("tool_choice") == "none" and theirs < ours:
        return (
            "The server probably runs with --exclude-tools-when-tool-choice-none: "
            "remove that flag, or send no tools with tool_choice none."
        )
    if body.get("tools") and gap > _SWITCH_TOKENS:
        return f"The server's template probably prints tools in another way: {_SAME_TEMPLATE}."
    if any(isinstance(message.get("content"), list) for message in messages):
        return (
            "The server probably passes content parts to its template in another form: "
            "give --chat-template-content-format the server's value."
        )
    if gap > _SWITCH_TOKENS:
        return (
            f"The server probably has another chat template or tokenizer: {_SAME_TEMPLATE}, "
            "or --tokenizer its tokenizer."
        )
    return (
        "The server probably has --default-chat-template-kwargs, such as enable_thinking: "
        f"give --chat-template-kwargs the same JSON, or else {_SAME_TOKENIZER}."
    )
