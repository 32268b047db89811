"""Have the gateways render prompts as the servers that a trainer starts do."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from rollfit.training.plugin.options import PluginOptions

# vLLM's arguments that change a prompt, and the gateway's flag for each.
_FLAGS = {
    "chat_template_content_format": "chat_template_content_format",
    "default_chat_template_kwargs": "chat_template_kwargs",
    "trust_remote_code": "trust_remote_code",
}


def rendering_as_vllm(options: PluginOptions, arguments: Mapping[str, Any]) -> PluginOptions:
    """With the flags that match vLLM's `arguments`, where the user has set no others."""
    if options.gateways is not None:
        return options
    flags = {flag: arguments[name] for name, flag in _FLAGS.items() if name in arguments}
    template = arguments.get("chat_template")
    # vLLM also takes the template itself. The gateway then finds that its counts differ, and has
    # the server count.
    if template and "{" not in template:
        flags["chat_template"] = str(Path(template).absolute())
    return replace(options, serve=flags | options.serve)
