import sys
from pathlib import Path

import dspy


def read(path: str) -> str:
    """Read a file."""
    return Path(path).read_text()


base_url, name, task = sys.argv[1:]
dspy.configure(lm=dspy.LM(f"openai/{name}", api_base=base_url, api_key="unused", cache=False))
agent = dspy.ReAct("question -> answer", tools=[read])
agent.react.demos = [
    dspy.Example(
        question="Which cheese does the recipe ask for?",
        next_thought="The recipe will say.",
        tool_calls={"tool_calls": [{"name": "read", "args": {"path": "recipe.txt"}}]},
    )
]
print(agent(question=task).answer)
