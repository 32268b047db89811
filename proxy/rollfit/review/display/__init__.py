"""How values are shown. Each thing here serves the terminal and the pages alike.

words           numbers, names and reasons as text, and the escaping of other people's text
prompt_text     a prompt's changes as text, shortened for a reader
table           a table, and its layout in the terminal
chart           where the lines and bars of a chart go
step_summary    the columns and the charts that show a step's figures
search_summary  the same for what a search has found
parting         the first text in which two rollouts differ
html            sets Jinja up. `parts.html` draws tables and charts, and `style.css` styles pages.
"""
