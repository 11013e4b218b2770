"""Loads diffusers pipelines for the commands and the app."""
