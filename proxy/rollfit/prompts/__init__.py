"""Render and count prompts in this process. What an engine does its own way is in its folder.

local                           the way in: one model's counter
template                        runs a chat template
pieces                          counts only what is new in a prompt
tokenizers                      the fastest library that gives the right ids
suffix                          the ids that follow a reply, for token-in
pretrained                      loads a model's files
"""
