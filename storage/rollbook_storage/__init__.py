"""The store: a database and a blob store, and the only channel between workers.

Samplers, rewarders and the learner never call each other. Each reads its work from rows and writes
its results to rows, so any of them can die and be replaced without losing finished work. The
database is SQLite or Postgres, and all SQL lives in this package. Files go to a folder or a bucket.

    store.py               `Store` opens both, and `Run` is the handle on one run. Start here.
    queues/                the way of a task from its data set to a training step
    runs/                  starting, stopping, recovering, rescoring and pruning a run
    weights/               policy versions and checkpoints
    queries/               what the command line, the API and the viewer read
    db/                    connections, tables and migrations
    blobs/                 files, stored under the hash of their content
    trajectory_format.py   a trajectory's tokens and log-probs as bytes
"""
