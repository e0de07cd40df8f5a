"""Datasets: a sampler, the chunks that it deals, and mixtures of several sources."""
