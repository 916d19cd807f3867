"""Reading a store a page at a time, for the API. Lines have the columns of the public views."""
