"""What install.py is made of. Standard library only: it must run where torch is absent or broken."""
