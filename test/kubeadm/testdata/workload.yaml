# A web server that answers only if its pod was scheduled, started, and given its ConfigMap.
kind: ConfigMap
apiVersion: v1
metadata: {name: pages}
data: {index.html: open for business}
---
kind: Secret
apiVersion: v1
metadata: {name: token}
stringData: {token: not to be lost}
---
kind: Service
apiVersion: v1
metadata: {name: web}
spec:
  selector: {app: web}
  ports: [{port: 80}]
---
kind: Deployment
apiVersion: apps/v1
metadata: {name: web}
spec:
  selector:
    matchLabels: {app: web}
  template:
    metadata:
      labels: {app: web}
    spec:
      terminationGracePeriodSeconds: 1
      containers:
        - name: web
          image: localhost/httpd:1
          volumeMounts: [{name: pages, mountPath: /www}]
      volumes:
        - name: pages
          configMap: {name: pages}
