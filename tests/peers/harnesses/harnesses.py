"""How each harness is started, and what a model must write to make it read a file or finish."""

import json
from pathlib import Path

from tests.support.servers import environment

TASK = "Read the ferry's log page by page, and say in which port voyage 7341 ended."
SECOND_TASK = "Now read on, and say where voyage 9052 ended."
ANSWER = "It ended in Tromso."


def call(name, **arguments):
    return {"tool_calls": [{"name": name, "arguments": json.dumps(arguments)}]}


def installed(pattern):
    """A program of the suite's own copy. Each npm package brings a native one."""
    return next(environment("harnesses-node").glob(f"node_modules/{pattern}"))


class Harness:
    template = "qwen2_5"
    tasks = (TASK,)
    opening = 1  # the user messages of its first call
    notes = frozenset()  # of every call
    extends = True  # whether it sends its last prompt and the reply back unchanged

    def script(self, files):
        return [*map(self.read, files), *self.finish()]

    def finish(self):
        return [{"text": ANSWER}]


class PythonHarness(Harness):
    def launch(self, base_url, model, home):
        """The command, and its environment."""
        python = environment("harnesses-python") / "bin/python"
        program = Path(__file__).with_name("agents") / self.program
        env = {"LITELLM_LOCAL_MODEL_COST_MAP": "True", "HF_HUB_OFFLINE": "1"}
        return [python, program, base_url, model, *self.tasks], env


class MiniSweAgent(PythonHarness):
    program = "mini_swe.py"

    def read(self, file):
        return call("bash", command=f"cat {file}")

    def finish(self):
        return [call("bash", command=f"echo COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT; echo {ANSWER}")]


class OpenHands(PythonHarness):
    program = "openhands_sdk.py"

    def read(self, file):
        return call("terminal", command=f"cat {file}")

    def finish(self):
        return [call("finish", message=ANSWER)]


class Smolagents(PythonHarness):
    """Its `</code>` is a stop string, which the server leaves out and the agent puts back."""

    program = "smol.py"
    tasks = (TASK, SECOND_TASK)
    extends = False

    def script(self, files):
        return [*super().script(files[:1]), *super().script(files[1:])]

    def read(self, file):
        return {"text": f"Thought: Next page.\n<code>\nprint(read({file!r}))\n"}

    def finish(self):
        return [{"text": f"Thought: Done.\n<code>\nfinal_answer({ANSWER!r})\n"}]


class Dspy(PythonHarness):
    program = "dspy_react.py"
    opening = 2  # a demonstration comes first
    extends = False

    def read(self, file):
        return self._step("read", path=file)

    def finish(self):
        return [self._step("submit", answer=ANSWER)]

    def _step(self, tool, **arguments):
        calls = json.dumps({"tool_calls": [{"name": tool, "args": arguments}]})
        thought = "<next_thought>\nGo on.\n</next_thought>"
        return {"text": f"{thought}\n\n<tool_calls>\n{calls}\n</tool_calls>"}


class Codex(Harness):
    opening = 2  # it describes its environment first
    notes = frozenset({"tools_adapted", "tools_left_out"})

    def __init__(self, settings=""):
        self.settings = settings

    def launch(self, base_url, model, home):
        (home / ".codex").mkdir()
        (home / ".codex/config.toml").write_text(f"""
            model = "{model}"
            model_provider = "rollfit"
            check_for_update_on_startup = false
            analytics.enabled = false
            feedback.enabled = false
            {self.settings}

            [model_providers.rollfit]
            name = "rollfit"
            base_url = "{base_url}"
            wire_api = "responses"
        """)
        codex = installed("@openai/codex-*/vendor/*/bin/codex")
        return [codex, "exec", "--skip-git-repo-check", TASK], {}

    def read(self, file):
        return call("exec_command", cmd=f"cat {file}", login=False)


class ClaudeCode(Harness):
    def __init__(self, template="qwen2_5", *notes):
        self.template = template
        self.notes = frozenset({"tools_adapted", *notes})

    def launch(self, base_url, model, home):
        env = {
            "ANTHROPIC_MODEL": model,
            "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
            "DISABLE_AUTOUPDATER": "1",
            "DISABLE_ERROR_REPORTING": "1",
            "DISABLE_TELEMETRY": "1",
        }
        claude = installed("@anthropic-ai/claude-code-*/claude")
        return [claude, "-p", TASK, "--allowedTools", "Bash(cat:*)"], env

    def script(self, files):
        replies = super().script(files)
        if self.template == "qwen2_5":
            return replies
        return [{**reply, "reasoning": "One step at a time."} for reply in replies]

    def read(self, file):
        return call("Bash", command=f"cat {file}")


HARNESSES = {
    "mini-swe-agent": MiniSweAgent(),
    "openhands": OpenHands(),
    "smolagents": Smolagents(),
    "dspy": Dspy(),
    "codex": Codex(),
    "claude-code": ClaudeCode(),
    "claude-code-qwen3.5": ClaudeCode("qwen3_5_think", "system_folded"),
    "claude-code-qwen3.8": ClaudeCode("qwen3_8", "system_folded", "effort_left_out"),
}
