"""What only the notebook's own process can do: read its objects, and update them."""
