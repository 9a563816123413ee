"""`python -m nbddp doctor`: what this machine has, and whether a launch really works on it."""
