# An upgrade would otherwise take back the 15 minutes that init.yaml allows for a start.
spec:
  containers:
    - name: kube-controller-manager
      startupProbe: {failureThreshold: 90}
