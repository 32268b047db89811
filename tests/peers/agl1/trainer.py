"""As much of the trainer as runs without verl: its configuration, and its loading of the hooks."""

import ast
from pathlib import Path

import agentlightning
from agentlightning import hooks
from omegaconf import OmegaConf

TEMPERATURE = 0.7
FOLDER = Path(agentlightning.__file__).with_name("verl")


def hooks_of_a_trainer(file, *overrides):
    verls = ["data.train_batch_size=32", "actor_rollout_ref.rollout={n: 1, top_p: 1, top_k: -1}"]
    own = [f"agentlightning.hooks={file}", f"actor_rollout_ref.rollout.temperature={TEMPERATURE}"]
    given = OmegaConf.from_dotlist([*verls, *own, *overrides])

    class Trainer:
        config = OmegaConf.merge(OmegaConf.load(FOLDER / "config.yaml"), given)
        _hooks = None
        _ensure_hooks = _own_method("_ensure_hooks")

    return Trainer()._ensure_hooks()


def _own_method(name):
    """From the trainer's source, since its module imports verl."""
    nodes = ast.walk(ast.parse((FOLDER / "trainer.py").read_text()))
    (method,) = [node for node in nodes if isinstance(node, ast.FunctionDef) and node.name == name]
    scope = dict(vars(hooks))
    exec(ast.unparse(method), scope)
    return scope[name]
