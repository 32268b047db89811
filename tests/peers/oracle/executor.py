"""Runs the model for official vLLM, whose wheel has no kernels for a CPU.

It samples greedily with transformers, and keeps no cache. The routes, the parsers, the scheduler
and the detokenizer are vLLM's own.
"""

from concurrent.futures import Future

import numpy as np
import torch
from transformers import AutoModelForCausalLM
from vllm.v1.executor.abstract import Executor
from vllm.v1.kv_cache_layout import KVCacheLayout
from vllm.v1.outputs import LogprobsLists, ModelRunnerOutput

_ALTERNATIVES = 5
# What the one worker would answer. To all else it answers None.
_ANSWERS = {
    "get_supported_tasks": ("generate",),
    "get_kv_cache_layer_configs": {},
    "get_supported_kv_cache_layouts": [layout.name for layout in KVCacheLayout],
}


class OnTransformers(Executor):
    def _init_executor(self):
        self._model = AutoModelForCausalLM.from_pretrained(self.model_config.model)
        self._ids = {}  # by request

    def collective_rpc(self, method, timeout=None, args=(), kwargs=None, non_block=False):
        return [_ANSWERS.get(method)]

    def compile_or_warm_up_model(self):
        return []

    def check_health(self):
        pass

    def execute_model(self, scheduler_output, non_block=False):
        for request in scheduler_output.finished_req_ids:
            self._ids.pop(request, None)
        for new in scheduler_output.scheduled_new_reqs:
            self._ids[new.req_id] = list(new.prompt_token_ids)
        requests = list(scheduler_output.num_scheduled_tokens)
        output = ModelRunnerOutput(req_ids=requests)
        if requests:
            best = torch.stack([self._logprobs(each) for each in requests]).topk(_ALTERNATIVES)
            columns = [0, *range(_ALTERNATIVES)]  # the sampled token, and then the likeliest
            ids, logprobs = best.indices[:, columns].numpy(), best.values[:, columns].numpy()
            output.logprobs = LogprobsLists(ids, logprobs, np.ones(len(requests), dtype=int))
            output.sampled_token_ids = ids[:, :1].tolist()
            for request, sampled in zip(requests, output.sampled_token_ids, strict=True):
                self._ids[request] += sampled
        done = Future()
        done.set_result(output)
        return done

    @torch.no_grad()
    def _logprobs(self, request):
        ids = torch.tensor([self._ids[request]])
        return self._model(ids, logits_to_keep=1).logits[0, 0].log_softmax(-1)
