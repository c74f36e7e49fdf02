"""What runs inside a runner. An engine is imported only when it is used."""
