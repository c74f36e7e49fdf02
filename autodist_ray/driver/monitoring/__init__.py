"""What a run tells of itself: its closing line, its status and metrics on Ray, and its hosts' profiles."""
