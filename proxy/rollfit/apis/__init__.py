"""What agents speak. Each API reads its own requests and writes its own replies. No I/O.

base                  what the gateway needs from an API
chat                  chat completions and completions, which are relayed as they are
messages, responses   each translates its `request` into a chat, and the `reply` back
translation           what those two share
"""

from rollfit.apis.base import Api
from rollfit.apis.chat import CHAT, COMPLETIONS
from rollfit.apis.messages import MESSAGES
from rollfit.apis.responses import RESPONSES

APIS: dict[str, Api] = {api.route: api for api in (CHAT, COMPLETIONS, RESPONSES, MESSAGES)}
