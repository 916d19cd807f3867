"""The driver: checks a config, takes charge of its run, and supervises the workers on Ray."""
