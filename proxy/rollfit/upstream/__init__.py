"""The servers behind rollfit: which one gets a request, and how it travels."""
