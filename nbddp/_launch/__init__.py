"""The kernel's side of a job: options, sending, supervising, and what comes back."""
