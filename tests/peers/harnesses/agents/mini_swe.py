import sys

import yaml
from minisweagent import package_dir
from minisweagent.agents.default import DefaultAgent
from minisweagent.environments.local import LocalEnvironment
from minisweagent.models.litellm_model import LitellmModel

base_url, name, task = sys.argv[1:]
config = yaml.safe_load((package_dir / "config/mini.yaml").read_text())
config["model"]["model_kwargs"]["api_base"] = base_url
model = LitellmModel(
    model_name=f"hosted_vllm/{name}", cost_tracking="ignore_errors", **config["model"]
)
shell = LocalEnvironment(**config["environment"])
print(DefaultAgent(model, shell, **config["agent"]).run(task)["submission"])
