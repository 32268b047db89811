"""A LangChain agent that reads a logbook longer than its window. See README.md here."""

import os

from langchain.agents import create_agent
from langchain_openai import ChatOpenAI
from logbook import INSTRUCTIONS, TASK, read_page

MODEL = os.environ.get("MODEL", "HuggingFaceTB/SmolLM2-135M-Instruct")

agent = create_agent(
    ChatOpenAI(model=MODEL, temperature=0), tools=[read_page], system_prompt=INSTRUCTIONS
)

if __name__ == "__main__":
    state = agent.invoke({"messages": [("user", TASK)]}, {"recursion_limit": 40})
    print(state["messages"][-1].text)
