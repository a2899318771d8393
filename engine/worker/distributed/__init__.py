"""How the processes of one runtime find each other and keep in step."""
