"""`gdsl studio`: a page on which to build, train and inspect a model. Nothing here is public.

The page edits a `project.Project`, which is plain data. `script` writes it as a standalone script,
and a child process (`jobs`) runs that very script, so an export gives what the page showed.
"""
