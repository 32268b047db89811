"""One of two processes that train a tiny Qwen3-VL with EveryRowTrainer. It writes down its logs."""

import io
import json
import sys
from pathlib import Path

import PIL.Image
import torch
from datasets import Dataset, Features, Image, List, Value
from transformers import AutoModelForImageTextToText, AutoProcessor

from rollfit.core.errors import RollfitError
from rollfit.training import BatchOptions, Client
from rollfit.training.samples import samples
from rollfit.training.trl import EveryRowTrainer, RolloutFunc, recorded_reward
from tests.peers import seeing
from tests.peers.trainers import cpu, ranks, server
from tests.support.tiny_vision import IMAGE_PAD, picture


def dataset():
    """As TRL's own examples have it. The second task has no image of its own."""
    prompt = [{"role": "user", "content": "What is it?"}]
    image = PIL.Image.open(io.BytesIO(picture(0)))
    rows = [{"prompt": prompt, "image": each, "name": str(bool(each))} for each in (image, None)]
    text = Value("string")
    columns = {"prompt": List({"role": text, "content": text}), "image": Image(), "name": text}
    return Dataset.from_list(rows, Features(columns))


def trainer_for(run, processor, model, vllm_url, gateway_url):
    config = ranks.config(
        run,
        vllm_url,
        per_device_train_batch_size=2,
        gradient_accumulation_steps=2,
        temperature=1.0,
        learning_rate=0.001,
    )
    return EveryRowTrainer(
        model=model,
        args=config,
        processing_class=processor,
        train_dataset=dataset(),
        rollout_func=RolloutFunc(play=seeing.play, failure_reward=-1, gateways=gateway_url),
        reward_funcs=recorded_reward,
    )


def rows_of(rollouts):
    widths = {"max_prompt_tokens": server.WINDOW, "max_response_tokens": server.WINDOW}
    found = samples(rollouts, BatchOptions(media="images", **widths))
    return [row for rollout in found.rollouts for row in rollout.rows]


@torch.no_grad()
def gaps_of_step_1(processor, folder, gateway_url):
    """Between the recorded logprobs and those of transformers alone, one row at a time."""
    model = AutoModelForImageTextToText.from_pretrained(folder)
    with Client(gateway_url, run="images") as client:
        rows = rows_of(client.rollouts(step=1))
    for row in rows:
        ids = torch.tensor([[*row.prompt, *row.response]], dtype=torch.long)
        pixels = processor.image_processor(row.images, return_tensors="pt") if row.images else {}
        logits = model(ids, mm_token_type_ids=(ids == IMAGE_PAD).int(), **pixels).logits
        own = torch.distributions.Categorical(logits=logits[0, len(row.prompt) - 1 : -1])
        gaps = own.log_prob(ids[0, len(row.prompt) :]).numpy() - row.logprobs
        yield from abs(gaps[row.mask == 1]).tolist()


def main(rank, model, *urls):
    processor = AutoProcessor.from_pretrained(model, **seeing.PIXELS)
    trainer = trainer_for("images", processor, model, *urls)
    trainer.train()
    seen = {"logs": trainer.state.log_history}
    if rank == 0:
        seen["gaps"] = list(gaps_of_step_1(processor, model, urls[1]))
    try:
        trainer_for("other-sizes", None, model, *urls).train()
    except RollfitError as error:
        seen["error"] = str(error)
    Path(f"seen-{rank}.json").write_text(json.dumps(seen))


if __name__ == "__main__":
    with cpu.without_nccl(), ranks.joined() as rank:
        main(rank, *sys.argv[1:])
