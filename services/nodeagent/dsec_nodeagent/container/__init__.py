"""The container backend, as a keeper uses it: what a container is made of, and how it is taken apart."""
