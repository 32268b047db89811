import sys

from openhands.sdk import LLM, Conversation
from openhands.sdk.conversation import get_agent_final_response
from openhands.tools.preset.default import get_default_agent

base_url, name, task = sys.argv[1:]
llm = LLM(model=f"openai/{name}", base_url=base_url, api_key="unused")
conversation = Conversation(get_default_agent(llm, cli_mode=True), workspace=".", visualizer=None)
conversation.send_message(task)
conversation.run()
print(get_agent_final_response(conversation.state.events))
conversation.close()
