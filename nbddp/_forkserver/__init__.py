"""The fork server: one clean, warm process from which ranks are forked."""
