"""The values that all layers share. No I/O, no clock and no await.

request, messages   what an agent asks, and how a turn shares its messages with the last
images              the images in those messages, and what their files' headers say
request_text        a request as the store keeps it, with names in place of its images
reply               what a model answers, and how its chunks add up
sampling            how tokens are drawn
errors, drop        what can go wrong, and why a call ends with no sample
placeholder         the reply that stands in for a refused call
profiles            what each trainer needs from the gateway
record              what the store keeps of a call and of a rollout
media               a call's lists of images, as what it adds to an earlier call's
packed, step        how rollouts and steps travel between a gateway and the trainer
middleware          what the gateway and its middleware in vLLM say to each other
wire                JSON and server-sent events
address             a server's URL, which the flags, the routes and the client all read alike
abandoning          stops work in a thread once its client has left
"""
