"""Images in conversations: packed as references, and made into pixels last."""
