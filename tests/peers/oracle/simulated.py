"""A model that writes each template's own form, and token-in's next prompt after its replies.

Every prompt that the model is given, and every text that it writes, comes from official vLLM.
"""

import json
import operator
import re
from itertools import takewhile
from types import SimpleNamespace

from rollfit.apis.chat import CHAT
from rollfit.core.profiles import PROFILES
from rollfit.core.reply import Generation, Passage, ToolCall
from rollfit.core.request import ModelRequest
from rollfit.core.wire import dumps
from rollfit.engines.base import Card
from rollfit.engines.vllm.engine import Vllm
from rollfit.engines.vllm.rendering import load_counter
from rollfit.fitting.budget import Budget
from rollfit.fitting.fit import fit_uncounted
from rollfit.gateway.stages import Arrival, Asked, Identity, Received
from rollfit.gateway.token_in import joining
from rollfit.gateway.token_in.extendable import Extendable
from rollfit.gateway.token_in.sampled import as_rendered, sampled
from rollfit.models.model import Model, Trust
from rollfit.models.vision import Vision
from tests.peers.oracle.compare import VERSION
from tests.peers.oracle.naive import reference_tokenizer

# The tokens on which these models stop, model-labelled from their templates. The first of them
# after a reply's last words ends it.
STOP = re.compile(
    r"<\|(im_end|eot_id|eot|end|endoftext|END_OF_TURN_TOKEN|call|return|content_model_end_sampling)"
    r"\|>|<｜end▁of▁sentence｜>|<end_of_turn>|<end_of_utterance>|<turn\|>|<\|tool_response>"
    r"|</assistant>|</s>"
)
BUDGET = Budget(window=None, min_reply=1)
IDENTITY = Identity("rollout")


class Simulation:
    def __init__(self, server, tokenizer, template):
        self.server, self.template = server, template
        self.tokenizer = reference_tokenizer(tokenizer)
        counter = load_counter(tokenizer, chat_template=template, server_version=VERSION)
        self.model = Model(
            name="model",
            label="model",
            card=Card(),
            budget=BUDGET,
            engine=Vllm(VERSION),
            loading=SimpleNamespace(counter=counter),
            trust=Trust(),
            vision=Vision(),
            image_background=None,
            all_replicas=None,
            look_again=None,
        )
        self._renders = {}

    def render(self, messages, fields):
        """The ids of official vLLM, or None if it refuses."""
        body = {"messages": messages, **fields}
        key = json.dumps(body)
        if key not in self._renders:
            self._renders[key] = self.server.ids(body | {"chat_template": self.template})
        return self._renders[key]

    def text(self, ids):
        return self.tokenizer.decode(ids)

    def write(self, messages, fields, reply, last_words, *, cut=False):
        """The generation for `reply`, or None if the template has no form for it."""
        prompt = self.render(messages, fields)
        whole = self.render([*messages, reply], fields | {"add_generation_prompt": False})
        if prompt is None or whole is None or last_words not in self.text(whole):
            return None
        cue = self.text(prompt)
        shared = list(takewhile(bool, map(operator.eq, prompt, whole)))
        written = self.text(whole[len(shared) :])
        end = written.index(last_words) + len(last_words)
        calls = reply.get("tool_calls", ())
        if cut:
            written = written[:end]
        elif stop := STOP.search(written, end):
            written = written[: stop.end()]
        else:  # GLM stops on the opener of the turn that it expects
            written += "<|observation|>" if calls else "<|user|>"
        if cue.rstrip().endswith("<think>") and "</think>" not in written:
            written = f"</think>{written}"
        texts = {"reasoning": reply.get("reasoning"), "text": reply["content"]}
        return Generation(
            passages=[Passage(kind, text) for kind, text in texts.items() if text],
            tool_calls=[ToolCall(each["id"], **each["function"]) for each in calls],
            token_ids=self.tokenizer.encode(written, add_special_tokens=False),
            finish_reason="length" if cut else "stop",
        )

    def begin(self, messages, fields, generation):
        """An episode with this first call: each turn's `Extendable`, and its prompt's ids."""
        chat = self._read(messages, fields)
        ids = dumps(self.render(messages, fields))
        fit = fit_uncounted(chat.asked.request.body, "chat", BUDGET)
        return [self._turn(chat, as_rendered(ids, fit, chat.history, None), ids, generation)]

    def extend(self, turns, messages, fields, *, keep_reasoning=False, then=None):
        """The next prompt's ids, or the reason for none. `then` is the reply to it."""
        chat = self._read(messages, fields)
        candidates = {at: turns[at][0] for at in reversed(range(len(turns)))}
        joined = joining.join(chat, self.model, candidates, keep_reasoning=keep_reasoning)
        if isinstance(joined, str):
            return joined
        ids = joined.ids(turns[joined.parent][1])
        if then:
            turns.append(self._turn(chat, joined.prompt, ids, then))
        return json.loads(ids)

    def _turn(self, chat, prompt, ids, generation):
        replies = (sampled(generation, ids, self.model),)
        return Extendable(chat.history.whole, prompt, replies, is_extension=False), ids

    def _read(self, messages, fields):
        body = {"messages": messages, **fields}
        arrival = Arrival(
            id="call",
            started_at=0,
            started=0,
            api=CHAT,
            profile=PROFILES["generic"],
            identity=IDENTITY,
            base_path="/v1",
            headers={},
        )
        asked = Asked(arrival, Received(body, True, 0, 0), ModelRequest("chat", body), "model")
        return joining.read(asked, self.model)
