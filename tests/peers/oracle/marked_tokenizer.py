"""One tokenizer for all of trl's templates.

It is SmolLM2's, with every template's turn markers as added tokens, as in the models' own
tokenizers; without them rollfit would find nowhere to cut a prompt into pieces. Like Llama's, it
also puts BOS in front of a text.
"""

import json
import re
from pathlib import Path

from huggingface_hub import hf_hub_download

from tests.peers.oracle.official import trl_templates
from tests.support.servers import MODEL

MARKER = re.compile(
    r"<[|｜][\w▁]+[|｜]?>|<\w+\|>|</?\w+_\w+>|</?think>|</(?:s|assistant)>|\[/?[A-Z_]{4,}\]"
)


def write(folder, templates=None):
    templates = templates or trl_templates()
    names = ("config.json", "tokenizer.json", "tokenizer_config.json")
    files = {name: json.loads(Path(hf_hub_download(MODEL, name)).read_bytes()) for name in names}
    tokenizer, settings = files["tokenizer.json"], files["tokenizer_config.json"]
    vocabulary = tokenizer["model"]["vocab"]
    markers = set(MARKER.findall("\n".join(templates.values()))) - vocabulary.keys()
    for number, marker in enumerate(sorted(markers), len(vocabulary)):
        token = {**settings["added_tokens_decoder"]["1"], "content": marker}
        settings["added_tokens_decoder"][str(number)] = token
        tokenizer["added_tokens"].append({"id": number, **token})
    files["config.json"]["vocab_size"] += len(markers)

    bos = settings["bos_token"]
    single = [{"SpecialToken": {"id": bos, "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}]
    tokenizer["post_processor"] = {
        "type": "TemplateProcessing",
        "single": single,
        "pair": [*single, {"Sequence": {"id": "B", "type_id": 0}}],
        "special_tokens": {bos: {"id": bos, "ids": [vocabulary[bos]], "tokens": [bos]}},
    }
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content))
    return str(folder)
