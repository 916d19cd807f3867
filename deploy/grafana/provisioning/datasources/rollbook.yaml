apiVersion: 1

datasources:
  - name: Rollbook metrics
    uid: rollbook-prometheus
    type: prometheus
    access: proxy
    url: $PROMETHEUS_URL

  - name: Rollbook views
    uid: rollbook-sql
    type: grafana-postgresql-datasource
    url: $POSTGRES_ADDRESS
    user: rollbook_reader
    jsonData:
      database: $POSTGRES_DATABASE
      sslmode: disable
    secureJsonData:
      password: $ROLLBOOK_READER_PASSWORD
