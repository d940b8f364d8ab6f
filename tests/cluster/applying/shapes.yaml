# The objects of the differential test. Each starts as `base`, and gets one choice from each slot.
#
# The first document is shared. Every kind gets its first slot, and every kind with a `template` gets
# its base and its other slots there.
apiVersion: v1
kind: PodTemplate
plural: podtemplates
base: {metadata: {labels: {app: web}}, spec: {containers: [{name: main, image: nginx}]}}
slots:
  - at: /metadata
    choices: [{}, {labels: {a: "1"}}, {labels: {a: "2", b: "1"}}]
  - at: /spec
    choices:
      - {}
      - volumes: [{name: files, emptyDir: {}}]
      - volumes: [{name: files, configMap: {name: files}}]
      - volumes: [{name: files, secret: {secretName: files}}, {name: logs, hostPath: {path: /logs}}]
  - at: /spec
    choices: [{}, {serviceAccountName: one}, {serviceAccountName: two}]
  - at: /spec
    choices: [{}, {nodeSelector: {disk: ssd}}, {nodeSelector: {zone: a}, tolerations: [{operator: Exists}]}]
  - at: /spec
    choices: [{}, {dnsPolicy: Default}, {dnsPolicy: None, dnsConfig: {nameservers: [192.0.2.1]}}]
  - at: /spec
    choices:
      - {}
      - securityContext: {seccompProfile: {type: RuntimeDefault}}
      - securityContext: {runAsUser: 1000, seccompProfile: {type: Localhost, localhostProfile: strict}}
  - at: /spec/containers/0
    choices:
      - {}
      - livenessProbe: {httpGet: {port: 80}}
      - livenessProbe: {httpGet: {port: 80, path: /health}, periodSeconds: 3}
      - livenessProbe: {tcpSocket: {port: 80}}
      - livenessProbe: {exec: {command: [check]}}
  - at: /spec/containers/0
    choices:
      - {}
      - env: [{name: MODE, value: safe}]
      - env: [{name: MODE, valueFrom: {fieldRef: {fieldPath: metadata.name}}}, {name: B, value: b}]
      - env: [{name: B, value: c}, {name: MODE, valueFrom: {secretKeyRef: {name: s, key: k}}}]
  - at: /spec/containers/0
    choices:
      - {}
      - ports: [{name: http, containerPort: 80}]
      - ports: [{name: http, containerPort: 8080}, {name: admin, containerPort: 81}]
  - at: /spec/containers/0
    choices:
      - {}
      - resources: {requests: {cpu: "2"}}
      - resources: {limits: {cpu: 500m, memory: 1Gi}}
      - resources: {requests: {cpu: "0.1"}, limits: {cpu: "1"}}
  - at: /spec/containers/0
    choices: [{}, {args: [a]}, {args: [b, a], command: [run]}]
---
apiVersion: apps/v1
kind: Deployment
plural: deployments
base: {spec: {template: {}}}
template: /spec/template
slots:
  - {at: /spec, choices: [{}, {replicas: 0}, {replicas: 5}]}
  - at: /spec
    choices:
      - {}
      - strategy: {}
      - strategy: {type: Recreate}
      - strategy: {type: RollingUpdate, rollingUpdate: {maxSurge: 2}}
  - at: /spec
    immutable: spec.selector
    choices:
      - selector: {matchLabels: {app: web}}
      - selector: {matchExpressions: [{key: app, operator: Exists}]}
---
apiVersion: apps/v1
kind: StatefulSet
plural: statefulsets
base: {spec: {selector: {matchLabels: {app: web}}, template: {}}}
template: /spec/template
slots:
  - {at: /spec, choices: [{}, {replicas: 3}]}
  - at: /spec
    choices: [{}, {updateStrategy: {type: OnDelete}}, {updateStrategy: {rollingUpdate: {partition: 1}}}]
  - {at: /spec, immutable: spec.serviceName, choices: [{}, {serviceName: one}, {serviceName: two}]}
---
apiVersion: apps/v1
kind: DaemonSet
plural: daemonsets
base: {spec: {selector: {matchLabels: {app: web}}, template: {}}}
template: /spec/template
slots:
  - at: /spec
    choices:
      - {}
      - updateStrategy: {type: OnDelete}
      - updateStrategy: {rollingUpdate: {maxSurge: 1, maxUnavailable: 0}}
      - updateStrategy: {rollingUpdate: {maxUnavailable: 2}}
---
apiVersion: batch/v1
kind: CronJob
plural: cronjobs
base: {spec: {schedule: "@daily", jobTemplate: {spec: {template: {spec: {restartPolicy: Never}}}}}}
template: /spec/jobTemplate/spec/template
slots:
  - {at: /spec, choices: [{}, {suspend: true}, {concurrencyPolicy: Forbid, timeZone: Etc/UTC}]}
---
apiVersion: batch/v1
kind: Job
plural: jobs
base: {spec: {template: {spec: {restartPolicy: Never}}}}
template: /spec/template
slots:
  - {at: /spec, choices: [{}, {backoffLimit: 0}, {activeDeadlineSeconds: 60}]}
---
apiVersion: v1
kind: Service
plural: services
base: {spec: {}}
slots:
  - at: /spec
    choices:
      - {}
      - {type: ClusterIP}
      - {type: NodePort, externalTrafficPolicy: Local}
      - {type: LoadBalancer, loadBalancerSourceRanges: [192.0.2.0/24]}
      - {type: LoadBalancer, externalTrafficPolicy: Local, allocateLoadBalancerNodePorts: false}
      - {type: ExternalName, externalName: example.com}
  - at: /spec
    choices:
      - ports: [{port: 80}]
      - ports: [{name: http, port: 80, targetPort: 8080}]
      - ports: [{name: http, port: 83}, {name: dns, port: 53, protocol: UDP}]
  - at: /spec
    choices:
      - {}
      - {sessionAffinity: ClientIP}
      - {sessionAffinity: ClientIP, sessionAffinityConfig: {clientIP: {timeoutSeconds: 60}}}
  - {at: /spec, choices: [{}, {selector: {app: web}}, {selector: {app: web, tier: front}}]}
---
apiVersion: v1
kind: ConfigMap
plural: configmaps
base: {}
slots:
  - at: ""
    choices: [{}, {data: {a: "1"}}, {data: {a: "2", b: "1"}}, {binaryData: {a: MQ==, c: MQ==}}]
---
apiVersion: v1
kind: Secret
plural: secrets
base: {}
slots:
  - at: ""
    choices:
      - {}
      - {stringData: {a: "1"}}
      - {stringData: {a: "2", b: ""}, data: {c: MQ==}}
      - {stringData: {a: "2"}, data: {a: Mw==, d: MQ==}}
      - {data: {a: Mw==}}
  - {at: "", immutable: type, choices: [{}, {type: example.com/token}]}
  - {at: "", choices: [{}, {immutable: false}]}
---
apiVersion: v1
kind: PersistentVolumeClaim
plural: persistentvolumeclaims
base: {spec: {resources: {requests: {storage: 1Gi}}}}
slots:
  - at: /spec
    immutable: spec.accessModes
    choices: [{accessModes: [ReadWriteOnce]}, {accessModes: [ReadWriteMany]}]
---
apiVersion: v1
kind: ServiceAccount
plural: serviceaccounts
base: {}
slots:
  - {at: "", choices: [{}, {automountServiceAccountToken: false}, {imagePullSecrets: [{name: a}]}]}
---
apiVersion: networking.k8s.io/v1
kind: Ingress
plural: ingresses
base: {spec: {}}
slots:
  - at: /spec
    choices:
      - defaultBackend: {service: {name: web, port: {number: 80}}}
      - defaultBackend: {service: {name: web, port: {name: http}}}
      - defaultBackend: {resource: {apiGroup: example.com, kind: Bucket, name: web}}
      - rules: [{host: example.com}]
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
plural: networkpolicies
base: {spec: {podSelector: {}}}
slots:
  - {at: /spec, choices: [{}, {ingress: []}, {ingress: [{ports: [{port: 80}]}]}]}
  - {at: /spec, choices: [{}, {policyTypes: [Ingress, Egress], egress: [{}]}]}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
plural: poddisruptionbudgets
base: {spec: {selector: {matchLabels: {app: web}}}}
slots:
  - {at: /spec, choices: [{minAvailable: 1}, {maxUnavailable: 1}, {maxUnavailable: 50%}]}
---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
plural: horizontalpodautoscalers
base: {spec: {scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: web}}}
slots:
  - {at: /spec, choices: [{maxReplicas: 2}, {minReplicas: 4, maxReplicas: 9}]}
  - at: /spec
    choices:
      - {}
      - metrics: [{type: Resource, resource: {name: memory, target: {type: AverageValue, averageValue: 1Gi}}}]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
plural: rolebindings
base: {}
slots:
  - {at: "", choices: [{}, {subjects: []}, {subjects: [{kind: User, name: ann}]}]}
  - at: ""
    immutable: roleRef
    choices: [{roleRef: {kind: Role, name: one}}, {roleRef: {kind: Role, name: two}}]
---
apiVersion: applying.example.com/v1
kind: Gizmo
plural: gizmos
base: {spec: {settings: {fixed: "1"}}}
slots:
  - {at: /spec, choices: [{}, {replicas: 4}]}
  - {at: /spec, immutable: spec.region, choices: [{}, {region: south}]}
  - {at: /spec, choices: [{}, {disk: {size: 1}}, {disk: {class: fast}}, {bucket: {name: b, public: true}}]}
  - {at: /spec/settings, choices: [{}, {a: "1"}, {a: "2", b: "1"}]}
  - {at: /spec, choices: [{}, {tags: [a]}, {tags: [b, c]}]}
  - at: /spec
    choices:
      - {}
      - users: [{name: ann, password: p}]
      - users: [{name: ann, certificate: c, role: writer}, {name: bob, password: p}]
