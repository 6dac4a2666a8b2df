# The kubelet takes over a minute to replace the store's pod. By then the usual liveness probe has
# ended the API server, whose start is so slow in the guest that kubeadm upgrade gives up.
spec:
  containers:
    - name: kube-apiserver
      livenessProbe: {failureThreshold: 90}
      startupProbe: {failureThreshold: 90}
