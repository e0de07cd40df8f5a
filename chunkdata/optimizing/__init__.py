"""Doing costly work on samples once, ahead of training."""
