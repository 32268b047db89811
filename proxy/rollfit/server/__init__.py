"""The gateway's HTTP side. What happens to a call is decided in gateway/.

process.py is the server itself, and stalls.py lets go of clients that have stopped.
inference.py serves agents: paths.py says whose call it is, intake.py reads its body, and agent.py
carries the reply. Any other request goes on to app.py, which has the probes and control/.
access.py says who may call what.
"""
