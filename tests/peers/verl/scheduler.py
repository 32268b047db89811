"""A scheduler for the real vLLM, under which a chosen reply lasts for two weight updates.

A tiny model ends any reply within a step. This one stops scheduling a reply once it has the
present weights' share of tokens. The reply stays in the engine until verl aborts it.
"""

import time
from pathlib import Path

from vllm.v1.core.sched.scheduler import Scheduler

from tests.peers.verl.versions import SHARE, newest_version


class Lingering(Scheduler):
    def schedule(self, *arguments):
        held = [request for request in self.running if _has_its_share(request)]
        self.running = [request for request in self.running if request not in held]
        if held and not self.running and not self.waiting:
            time.sleep(0.02)  # or the engine would spin
        scheduled = super().schedule(*arguments)
        self.running += held
        return scheduled


def _has_its_share(request):
    folder = (request.sampling_params.extra_args or {}).get("lingers_in")
    if folder is None:
        return False
    updates_to_come = 2 - newest_version(Path(folder))
    return request.max_tokens - request.num_output_tokens <= SHARE * updates_to_come
