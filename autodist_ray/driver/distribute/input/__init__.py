"""How the data of a Keras call reaches the hosts."""
