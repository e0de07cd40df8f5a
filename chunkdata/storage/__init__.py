"""From paths to files, and from files to bytes.

`listing.list_files` gives each `File`. A remote one (`remote.py`) reads through a `Store`
(`stores.py`): a bucket or web server in `buckets/`, or a repository in `hub.py`.
"""
