"""Give the model a start, by imitating a poor teacher.

The teacher calls the tool correctly, but half of its keys are guesses. The rest are right for a
colour. For a fruit it is torn between two keys, so a model that merely grows surer of itself gains
little there: it has to be shown which of the two is right.
"""

import random

import torch
from torch.nn.utils.rnn import pad_sequence
from transformers import LlamaForCausalLM, PreTrainedTokenizerFast

from examples.learn.model import AFTER_KEY, BEFORE_KEY, END
from examples.learn.vault import COLOURS, FRUITS, LENGTHS, PRETRAINING, Vault

STEPS = 400
EPISODES = 8
NO_LOSS = -100


def pretrain(model: LlamaForCausalLM, tokenizer: PreTrainedTokenizerFast) -> None:
    optimizer = torch.optim.AdamW(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 3e-3, total_steps=STEPS)
    teacher = random.Random(0)
    for step in range(STEPS):
        alike = PRETRAINING[step % LENGTHS :: LENGTHS]  # in length, which saves padding
        chosen = teacher.sample(alike, EPISODES)
        episodes = [demonstrate(task, teacher, tokenizer) for task in chosen]
        ids, labels = zip(*episodes, strict=True)
        inputs = pad_sequence(ids, batch_first=True)
        targets = pad_sequence(labels, batch_first=True, padding_value=NO_LOSS)
        model(inputs, labels=targets).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()


def demonstrate(
    task: int, teacher: random.Random, tokenizer: PreTrainedTokenizerFast
) -> tuple[torch.Tensor, torch.Tensor]:
    """The ids of one episode, and its labels: those ids, on the replies only."""
    vault = Vault(task)
    ids, labels = [], []
    role = "<user>"
    while not vault.over:
        prompt = tokenizer.encode(f"{role}{vault.look()}{END}<assistant>")
        key = choose_key(vault.sign, teacher)
        vault.try_key(key)
        reply = tokenizer.encode(f"{BEFORE_KEY}{key}{AFTER_KEY}{END}")
        ids += prompt + reply
        labels += [NO_LOSS] * len(prompt) + reply
        role = "<tool>"
    return torch.tensor(ids), torch.tensor(labels)


def choose_key(sign: str, teacher: random.Random) -> str:
    if teacher.random() < 0.5:
        return teacher.choice(COLOURS)
    if sign in COLOURS:
        return sign
    right = COLOURS.index(FRUITS[sign])
    return teacher.choice([COLOURS[right], COLOURS[right - 1]])
