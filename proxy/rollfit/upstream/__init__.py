"""The servers behind rollfit: which one gets a request, and how it travels.

client      the way in: sends a request, and notes what it shows about its replica
answers     what comes back, and the errors that say whose fault a failure was
transport   the connections, through aiohttp
replicas    what is known of each server, and which one gets a call
health      whether a server still generates
patience    how long to wait for a server, and when to try again
"""
