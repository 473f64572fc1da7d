"""Output for people to read: drawings, plots, tables and HTML pages."""
