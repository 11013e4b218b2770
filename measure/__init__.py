"""What the command line, the app and the nodes share: comparing jobs, loading models and timing calls."""
