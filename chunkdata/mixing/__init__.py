"""Datasets made of several sources, and the schedule that draws from them."""
