apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata: {name: gizmos.applying.example.com}
spec:
  group: applying.example.com
  scope: Namespaced
  names: {kind: Gizmo, plural: gizmos}
  versions:
    - name: v1
      served: true
      storage: true
      subresources:
        status: {}
        scale: {specReplicasPath: .spec.replicas, statusReplicasPath: .status.replicas}
      schema:
        openAPIV3Schema:
          type: object
          properties:
            status:
              type: object
              properties: {replicas: {type: integer}}
            spec:
              type: object
              x-kubernetes-validations:
                - {rule: "!(has(self.disk) && has(self.bucket))", message: choose one store}
              properties:
                replicas: {type: integer, default: 1}
                region:
                  type: string
                  default: north
                  x-kubernetes-validations: [{rule: self == oldSelf, message: a gizmo stays put}]
                disk:
                  type: object
                  properties: {size: {type: integer}, class: {type: string, default: slow}}
                bucket:
                  type: object
                  properties: {name: {type: string}, public: {type: boolean}}
                settings: {type: object, additionalProperties: {type: string}}
                tags: {type: array, maxItems: 3, x-kubernetes-list-type: set, items: {type: string}}
                users:
                  type: array
                  x-kubernetes-list-type: map
                  x-kubernetes-list-map-keys: [name]
                  items:
                    type: object
                    required: [name]
                    oneOf: [{required: [password]}, {required: [certificate]}]
                    properties:
                      name: {type: string}
                      role: {type: string, default: reader}
                      password: {type: string}
                      certificate: {type: string}
