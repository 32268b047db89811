import sys
from pathlib import Path

from smolagents import CodeAgent, OpenAIModel, tool


@tool
def read(path: str) -> str:
    """Read a file.

    Args:
        path: The file's name.
    """
    return Path(path).read_text()


base_url, name, *tasks = sys.argv[1:]
model = OpenAIModel(name, api_base=base_url, api_key="unused")
agent = CodeAgent([read], model, verbosity_level=-1)
for task in tasks:
    print(agent.run(task, reset=False))
