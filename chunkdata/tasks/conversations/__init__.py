"""What the tasks on conversations share, and the parts that they are made of."""
