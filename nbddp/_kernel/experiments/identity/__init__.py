"""What a resume knows a trial by: the content of its values, and of the code that it reaches."""
