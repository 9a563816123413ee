"""The host: one clean, warm process from which ranks are forked."""
