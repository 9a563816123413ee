"""What the program does to the world happens once, and what it learns from it is the same on all ranks."""
