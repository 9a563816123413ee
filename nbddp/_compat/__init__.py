"""What differs between the releases of torch and IPython that nbddp supports."""
