"""What the Responses and Messages APIs both need in order to travel as chat completions.

fields    reads the agent's JSON, and refuses what it does not know
prompt    the pieces of a chat request, such as its tools
history   builds the chat's messages, and reuses those of the turn before
reply     writes a reply, whole or as a stream of blocks
"""
