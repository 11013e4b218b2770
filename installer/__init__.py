"""What install.py is made of. Standard library only: it runs before torch exists, and where torch is broken."""
