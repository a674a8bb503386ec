{{- range list "server" "proxy" }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ include "narrowcast.name" $ }}-{{ . }}
  labels: {{ include "narrowcast.labels" (list $ .) }}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {{ include "narrowcast.labels" (list $ .) }}
{{- end }}
