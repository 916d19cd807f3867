"""What is learnt from a group: advantages, which records count, and the losses."""
