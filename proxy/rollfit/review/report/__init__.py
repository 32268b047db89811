"""`rollfit report`: a summary of whole stores.

calls     statistics of every call, computed in a temporary database
sections  those statistics and the steps' figures, as tables and charts
output    reads the stores, and lays the sections out as text or, with `page.html`, as a page
"""
