# The operator puts the Store's name in place of the word in capitals. A name has only lower-case
# letters, digits, dots and hyphens, so it cannot break out of the quotes.
apiVersion: v1
kind: ConfigMap
metadata:
  name: "STORE-dashboard"
  labels:
    grafana_dashboard: "1"
data:
  dashboard.json: '{"title": "Store STORE", "panels": []}'
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: "STORE"
spec:
  selector:
    matchLabels:
      example.com/store: "STORE"
  podMetricsEndpoints:
    - portNumber: 7001
