"""One kernel a file, each beside the function that launches it."""
