"""What the server does behind its routes."""
