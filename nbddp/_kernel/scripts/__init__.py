"""What a job reaches, as the source of a script. `export` writes that to a folder, and every run keeps it."""
