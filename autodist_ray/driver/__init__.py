"""What the driver does with its runners: start them, move their state, and replace them."""
