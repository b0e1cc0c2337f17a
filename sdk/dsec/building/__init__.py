"""Running a Dockerfile in the cluster's own sandboxes.

A *stage* runs from one FROM to the next. A *step* is an instruction that changes files, and makes one layer.
RUN is a command in a sandbox and a snapshot. COPY, ADD and WORKDIR are tars that the client writes, after
looking at the image through file calls, so they need no program in it.
"""
