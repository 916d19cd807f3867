"""The database, which is SQLite for one machine or Postgres for several.

`schema` has the tables, and `migrations` builds them and the public views. `connection` opens
transactions on either database, and `postgres` follows a primary through a failover. `columns`,
`bulk` and `notifications` hide the other differences between the two, so that the rest of the
package writes each query once. `read_role` makes a Postgres login that reads only the views.
"""
