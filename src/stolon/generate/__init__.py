"""Language models: from a folder and a prompt to a reply."""
