"""SGLang from 0.5.12 on, through its OpenAI-compatible routes.

engine                    the way in
discovery                 the flags and limits that it publishes
requests, replies         one call, out and back
shapes                    moves a reply's ids to where agents look for them
rendering, conversation   a chat's prompt, made here as SGLang makes it
vision                    what it does with images
rules                     how releases differ in all that
"""
