"""What agents speak. Each API reads its own requests and writes its own replies."""

from rollfit.apis.base import Api
from rollfit.apis.chat import CHAT, COMPLETIONS
from rollfit.apis.messages import MESSAGES
from rollfit.apis.responses import RESPONSES

APIS: dict[str, Api] = {api.route: api for api in (CHAT, COMPLETIONS, RESPONSES, MESSAGES)}
