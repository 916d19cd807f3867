# The quickstart, on the stack's store. Its Ray nodes have both variables.
extends: quickstart

store:
  database_url: ${ROLLBOOK_DATABASE_URL}
  blob_url: ${ROLLBOOK_BLOB_URL}
