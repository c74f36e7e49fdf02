"""Training scripts that know nothing of Ray. Each saves what `main` returns, to the file that it is given."""
