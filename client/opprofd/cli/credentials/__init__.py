"""What `opprofd credentials` makes."""
