"""An OpenAI Agents SDK agent that reads a logbook longer than its window. See README.md here."""

import os

from agents import (
    Agent,
    ModelSettings,
    OpenAIResponsesModel,
    Runner,
    function_tool,
    set_tracing_disabled,
)
from logbook import INSTRUCTIONS, TASK, read_page
from openai import AsyncOpenAI

MODEL = os.environ.get("MODEL", "HuggingFaceTB/SmolLM2-135M-Instruct")

set_tracing_disabled(True)  # the SDK would upload each run to OpenAI

agent = Agent(
    name="reader",
    instructions=INSTRUCTIONS,
    tools=[function_tool(read_page)],
    # Given as a plain string, the name's first part would be taken for a provider.
    model=OpenAIResponsesModel(MODEL, AsyncOpenAI()),
    model_settings=ModelSettings(temperature=0),
)

if __name__ == "__main__":
    print(Runner.run_sync(agent, TASK, max_turns=20).final_output)
