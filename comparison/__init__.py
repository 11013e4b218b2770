"""One job on stock attention and on other settings. Python, `run`, the app and the Benchmark node all use it."""
