"""Count a prompt and make it fit. The rules themselves are in rollfit/fitting.

fitter.py       gives the rules their counts
adapting.py     changes what a chat template would refuse
mismatches.py   compares the counts with the server's
"""
