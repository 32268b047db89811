"""One module or folder for each trainer. It may import that trainer, so none is imported here."""
