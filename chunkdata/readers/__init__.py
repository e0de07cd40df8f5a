"""Readers: from files, tables and the classes of users to pieces of records."""
