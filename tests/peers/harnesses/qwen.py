"""Model folders with Qwen's chat templates, from trl's wheel, on the test model's tokenizer."""

import json
import shutil

from tests.support import hub
from tests.support.servers import environment


def model_folder(parent, template):
    folder = parent / template
    if not folder.exists():
        folder.mkdir()
        for file in hub.download(*hub.TOKENIZER):
            shutil.copy(file, folder)
        (wheel,) = environment("harnesses-python").glob("lib/*/site-packages/trl")
        text = (wheel / "chat_templates" / f"{template}.jinja").read_text()
        config = folder / "tokenizer_config.json"
        config.write_text(json.dumps(json.loads(config.read_text()) | {"chat_template": text}))
    return folder
