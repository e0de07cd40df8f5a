"""Buckets and web servers, through obstore."""
