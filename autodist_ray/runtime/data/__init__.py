"""How a replica gets its batches, and where it is in them."""
