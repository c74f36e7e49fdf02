"""Recovery from failures: the retry policy, snapshots, and the replay of what followed one."""
