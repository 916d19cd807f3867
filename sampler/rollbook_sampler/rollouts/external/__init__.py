"""Episodes that outside programs play, through chat requests that arrive in the store."""
