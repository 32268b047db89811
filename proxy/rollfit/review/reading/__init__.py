"""Read stores into the values that the commands show.

stores        several stores as one, and the rollouts that an id names
summary       a finished rollout in a few numbers
as_trained    asks the trainer's own code, in `training.samples`, what a batch made of a rollout
steps         reads a step's rollouts into summaries, and adds those up to its figures
transcript    one rollout, turn by turn
requests      a stored request as the chat that the gateway fitted
changes       what a prompt kept, lost and added
images        tells the images among a prompt's ids apart
hits          finds a text in what a model wrote
search        looks for hits in whole stores, and counts the rollouts that have one
tasks         a run's rewards by task
detokenizing  finds a call's tokenizer, and turns ids into text
"""
