"""How runs are shown. A view only reads."""
