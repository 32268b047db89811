"""Plays, and the options of a player, for the tests in this folder."""

import openai

from rollfit.training.plugin import PluginOptions


def ask(base_url, text="Hello.", **fields):
    with openai.OpenAI(base_url=base_url, api_key="none", max_retries=0) as sdk:
        messages = [{"role": "user", "content": text}]
        return sdk.chat.completions.create(model="any", messages=messages, **fields)


def act(base_url, task):
    return task(base_url)


def earning(reward):
    return lambda base_url: ask(base_url) and reward


def raising(error, *, calls=True):
    def task(base_url):
        if calls:
            ask(base_url)
        raise error

    return task


def failed(base_url):
    ask(base_url, extra_body={"fake": {"status": 500, "body": "broken"}})


def options(play=act, **given):
    return PluginOptions.load({"play": play, "failure_reward": -1, **given})
