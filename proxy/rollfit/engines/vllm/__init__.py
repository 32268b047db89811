"""vLLM from 0.8 on, and the gateways that pass its replies on, such as LiteLLM.

engine                    the way in
requests, replies         one call, out and back
rendering, conversation   a chat's prompt, made here as vLLM makes it
counting                  the same prompt, counted by the server
vision                    what it does with images
rules                     how versions differ in all that
"""
