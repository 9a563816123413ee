"""What a rank is asked to run, a function or a cell, and what it sends back."""
