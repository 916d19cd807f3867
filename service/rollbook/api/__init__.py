"""The REST API, the metrics and the viewer. They reach a run through its store alone.

app.py joins the routers of routes/ behind one guard. What is sent and answered is declared apart
from the routes, in the `*bodies` modules and records.py, because the client shares those models
and loads no database library. chat/ has the model APIs that agents speak. The other modules do the
routes' work: checking posted tasks, waiting for a sampler, paging lists and presenting stored rows.
The viewer is a static page over the read routes, whose files are in ../viewer.
"""
