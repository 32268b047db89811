"""A folder with the test model's tokenizer, some of whose spare tokens mark tool calls."""

import json
from pathlib import Path

from tests.support import hub

OPEN, CLOSE = 3, 4  # the ids of <tool_call> and </tool_call>
_MARKERS = {"<repo_name>": "<tool_call>", "<reponame>": "</tool_call>"}
_GLMS = {"<file_sep>": "<arg_key>"}


def write(folder, *, is_glm=False, **generation_config):
    for file in map(Path, hub.download(*hub.TOKENIZER)):
        text = file.read_text()
        for spare, marker in (_MARKERS | _GLMS if is_glm else _MARKERS).items():
            text = text.replace(spare, marker)
        (folder / file.name).write_text(text)
    (folder / "generation_config.json").write_text(json.dumps(generation_config))
    return folder
