"""What is known of a job: its description, its status and its result. It knows no process."""
