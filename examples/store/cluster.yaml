# What the story expects of its cluster: volumes that can grow, and a stand-in for the Prometheus
# operator's PodMonitor CRD.
apiVersion: storage.k8s.io/v1
kind: StorageClass
metadata:
  name: expandable
  annotations:
    storageclass.kubernetes.io/is-default-class: "true"
provisioner: example.com/none
allowVolumeExpansion: true
---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: podmonitors.monitoring.coreos.com
spec:
  group: monitoring.coreos.com
  scope: Namespaced
  names:
    kind: PodMonitor
    plural: podmonitors
  versions:
    - name: v1
      served: true
      storage: true
      schema:
        openAPIV3Schema:
          type: object
          x-kubernetes-preserve-unknown-fields: true
