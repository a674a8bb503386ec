{{- $name := include "narrowcast.name" . }}
{{- $labels := include "narrowcast.labels" (list . "server") }}
{{- $resources := deepCopy .Values.resources }}
{{- if .Values.gpu }}
{{- $resources = merge $resources (dict "limits" (dict "nvidia.com/gpu" 1)) }}
{{- end }}
{{- $defaultEnv := dict
  "NARROWCAST_LISTEN" "0.0.0.0:50051"
  "NARROWCAST_HEALTH" "0.0.0.0:50052"
  "NARROWCAST_METRICS" "0.0.0.0:9464"
  "NARROWCAST_DEVICE" (ternary "cuda" "cpu" .Values.gpu)
  "NARROWCAST_TLS_CERT" "/etc/narrowcast/tls.crt"
  "NARROWCAST_TLS_KEY" "/etc/narrowcast/tls.key"
  "NARROWCAST_TOKEN_FILE" "/etc/narrowcast/token"
  "NARROWCAST_NO_SHARED_MEMORY" "true"
  "NARROWCAST_LOG_FORMAT" "json"
  "NARROWCAST_DRAIN_DELAY" .Values.drain.delaySeconds
  "NARROWCAST_DRAIN_TIME" .Values.drain.seconds }}
{{- range .Values.env }}
{{- $_ := unset $defaultEnv .name }}
{{- end }}
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: {{ $name }}
  labels: {{ $labels }}
spec:
  serviceName: {{ $name }}-replicas
  {{- if not .Values.autoscaling.enabled }}
  replicas: {{ .Values.replicas }}
  {{- end }}
  podManagementPolicy: Parallel
  # The proxies must resolve a new pod before the next one is replaced, and CoreDNS may cache a
  # failed lookup for 30 seconds.
  minReadySeconds: 35
  selector:
    matchLabels: {{ $labels }}
  template:
    metadata:
      labels: {{ $labels }}
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "9464"
    spec:
      {{- include "narrowcast.pod" (list . "server") | nindent 6 }}
      {{- with .Values.runtimeClassName }}
      runtimeClassName: {{ quote . }}
      {{- end }}
      nodeSelector: {{ toJson .Values.nodeSelector }}
      tolerations: {{ toJson .Values.tolerations }}
      containers:
        - name: narrowcast
          image: {{ required "image is required; pass --set image=NAME:TAG with an image built from the Dockerfile" .Values.image | quote }}
          args: {{ prepend .Values.args "serve" | toJson }}
          # These are environment variables so that flags in `args` override them.
          env:
            {{- range $variable, $value := $defaultEnv }}
            - { name: {{ $variable }}, value: {{ quote $value }} }
            {{- end }}
            {{- range .Values.env }}
            - {{ toJson . }}
            {{- end }}
          ports:
            - { name: grpc, containerPort: 50051 }
            - { name: health, containerPort: 50052 }
            - { name: metrics, containerPort: 9464 }
          # Kubelet gRPC probes do not support TLS, so they use a separate plaintext port.
          # A replica with --preload is live, but not ready, while it loads its weights.
          startupProbe: { grpc: { port: 50052, service: liveness }, periodSeconds: 2, failureThreshold: 150 }
          readinessProbe: { grpc: { port: 50052 }, periodSeconds: 5, timeoutSeconds: 3 }
          livenessProbe: { grpc: { port: 50052, service: liveness }, periodSeconds: 10, timeoutSeconds: 5, failureThreshold: 6 }
          resources: {{ toJson $resources }}
          securityContext: {{ include "narrowcast.securityContext" . }}
          volumeMounts:
            - { name: credentials, mountPath: /etc/narrowcast, readOnly: true }
            - { name: tmp, mountPath: /tmp }
            {{- range .Values.volumeMounts }}
            - {{ toJson . }}
            {{- end }}
      volumes:
        - name: credentials
          secret: { secretName: {{ include "narrowcast.secret" . | quote }}, defaultMode: 288 } # 0440
        - { name: tmp, emptyDir: {} }
        {{- range .Values.volumes }}
        - {{ toJson . }}
        {{- end }}
---
# A headless Service, which creates a DNS record for each ready pod.
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}-replicas
  labels: {{ $labels }}
spec:
  clusterIP: None
  selector: {{ $labels }}
  ports:
    - { name: grpc, port: 50051 }
    - { name: metrics, port: 9464 }
