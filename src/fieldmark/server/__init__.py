"""The web server and its static pages."""
