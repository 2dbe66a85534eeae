"""Development tools. Nothing here is needed to run Gesso."""
