"""SGLang's own validation, templating and tokenising of a chat, in this process and with no model.

A server has one template for life, and takes half a minute to start. Only the manager that would
hold the model is a stand-in here, and test_fitting.py compares the result with a real server's.
"""

import copy
import tempfile
from pathlib import Path
from types import SimpleNamespace

from tests.peers.sglang.no_gpu import sitecustomize  # noqa: F401

# isort: split
from sglang.srt.entrypoints.openai.protocol import ChatCompletionRequest, TokenizeRequest
from sglang.srt.entrypoints.openai.serving_chat import OpenAIServingChat
from sglang.srt.hf_transformers.tokenizer import get_tokenizer
from sglang.srt.parser.template_manager import TemplateManager
from sglang.srt.runtime_context import get_context
from transformers import AutoConfig


class Official:
    def __init__(self, model):
        self._model = model
        self.tokenizer = get_tokenizer(model)
        config = SimpleNamespace(
            hf_config=AutoConfig.from_pretrained(model),
            is_multimodal=False,
            vocab_size=len(self.tokenizer),
            get_default_sampling_params=dict,
        )
        self._manager = SimpleNamespace(
            tokenizer=self.tokenizer,
            processor=None,
            model_config=config,
            model_path=model,
            served_model_name=model,
            server_args=None,
            config_value=lambda name: None,
        )

    def start(self, template, *, as_file=False, **flags):
        """As a server whose model has this template, or that got it as --chat-template."""
        get_context().override_server_args(**flags).install()
        templates = TemplateManager()
        self.tokenizer.chat_template = template
        with tempfile.TemporaryDirectory() as folder:
            file = Path(folder, "template.jinja")
            file.write_text(template)
            templates.load_chat_template(self._manager, str(file) if as_file else None, self._model)
        self._chat = OpenAIServingChat(self._manager, templates)

    def ids(self, body):
        """The prompt's token ids, or None if SGLang refuses the request."""
        return self._ids(lambda: ChatCompletionRequest(**copy.deepcopy(body)))

    def tokenize(self, body):
        """The same for a request to /tokenize."""
        return self._ids(TokenizeRequest(**copy.deepcopy(body)).to_chat_completion_request)

    def _ids(self, read):
        try:
            request = read()
            if self._chat._validate_request(request):
                return None
            return self._chat._convert_to_internal_request(request)[0].input_ids
        except Exception:  # a 400 or a 500
            return None
