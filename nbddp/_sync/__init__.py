"""Who has which value of the notebook's variables: the record that each side keeps, and its only writers."""
