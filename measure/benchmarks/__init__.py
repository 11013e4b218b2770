"""The named workloads of `attnswitch bench`, and their targets."""
