apiVersion: 1

providers:
  - name: Rollbook
    folder: Rollbook
    type: file
    options:
      path: $ROLLBOOK_DASHBOARDS
