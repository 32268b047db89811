"""The servers behind rollfit: which one gets a call, how it is sent, and what they serve."""
